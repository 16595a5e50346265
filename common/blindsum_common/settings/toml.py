"""Reading the TOML files that people write, with errors that name the key and the remedy."""

import re
import tomllib
import types
import typing
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from blindsum_common.errors import InputError
from blindsum_common.text import NAME_RULE, decode, is_name, nearest

MAX_FILE_BYTES = 1 << 20
_MAX_PROBLEMS = 10
_REMEDIES = {
    "twice|overwrite|Duplicate": "Each key and each [table] may appear only once: merge the two.",
    "Expected '='": 'Write key = value, with a key that has spaces or accents in "quotes".',
    "inline table|initial character": "Keep each { ... } on one line, with no comma before the }.",
}
_TYPES = {
    "int_type": "should be a whole number, without quotes",
    "float_type": "should be a number, without quotes",
    "bool_type": "should be true or false, without quotes",
    "string_type": "should be text, in quotes",
    "list_type": "should be a list, in [square brackets]",
}


class Section(BaseModel):
    """A table of a TOML file. Unknown keys and wrong types are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)


def _check_name(text: str) -> str:
    if not is_name(text):
        raise ValueError(f"use {NAME_RULE}")
    return text


def is_unset(value: object) -> bool:
    """Whether a key is None or false. As `exclude_if`, it keeps an unused key out of JSON."""
    return value is None or value is False


def fold(value: object) -> object:
    """Strip and lower-case a string, and leave any other value as it is."""
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_check_name)]
AnyCase = BeforeValidator(fold)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file in any usual encoding. Raises InputError, with a remedy, if it cannot."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a TOML file. Is it the right one?")
    text = re.sub(r"\r\n?", "\n", decode(data, path))
    try:
        return parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_remedy(text, error)}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML text. Raises ValueError or RecursionError if it is not valid."""
    parsed = tomllib.loads(text)
    # Hexadecimal lets in integers too long for Python to print. Fail here, not in some message.
    repr(parsed)
    return parsed


def _remedy(text: str, error: Exception) -> str:
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        # A word processor's quotes, spaces and dashes look like the plain ones that TOML needs.
        if not character.isascii() and not character.isalnum():
            name = unicodedata.name(character, "special character").lower()
            return f"Retype the {name} there as a plain quote, space or minus sign."
    for symptom, remedy in _REMEDIES.items():
        if re.search(symptom, str(error)):
            return remedy
    return 'Each line reads key = value, with text in straight "quotes" and numbers like 0.5.'


def validate(model: type[S], raw: object, source: object) -> S:
    """Check `raw` against `model`, reporting all its problems at once."""
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        problems = list(dict.fromkeys(_explain(model, e) for e in error.errors()))
    lines = problems[:_MAX_PROBLEMS]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    raise InputError(f"{source}: " + ("\n  " if lines[1:] else "") + "\n  ".join(lines))


def _explain(model: type[BaseModel], error: ErrorDetails) -> str:
    # Pydantic's location also names the branch of a union that it tried, as "<branch>".
    parts = [str(p) for p in error["loc"] if not re.fullmatch(r"<\w+>", str(p))]
    key = ".".join(parts)
    match error["type"]:
        case "missing":
            return f"{key} is missing. Add it."
        case "extra_forbidden":
            if parts[-1:] != [name := str(error["loc"][-1])]:  # It only looks like a branch.
                parts.append(name)
            return f"{'.'.join(parts)} is not a known key. {_suggest(model, parts, error['input'])}"
        case "value_error":
            problem = error["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            problem = f"should be a table, such as [{key}]"
            if keys := _keys_of(model, parts):
                problem += f", whose keys are {', '.join(keys)}"
            if parts and (home := _where_it_belongs(model, parts)):
                problem += f". Or is it a setting? {home[:-1]}"
        case "int_type" | "float_type" | "bool_type" | "string_type" | "list_type":
            problem = _TYPES[error["type"]]
        case "too_short" | "string_too_short":
            problem = "should not be empty"
        case _:
            problem = error["msg"].removeprefix("Input ")
    if isinstance(error["input"], str | int | float):
        key += f" = {error['input']!r:.60}"
    return f"{key}: {problem}." if key else f"{problem}."


def _suggest(model: type[BaseModel], parts: list[str], value: object) -> str:
    *table, name = parts
    siblings = _keys_of(model, table)
    if name in siblings:
        return f"It goes with another kind: check {'.'.join(table)}.kind."
    if home := _where_it_belongs(model, parts):
        return home
    if guess := nearest(name, siblings):
        return f"Did you mean {guess}?"
    if len(table) > 1 and isinstance(value, dict):
        return f'A name with a dot in it goes in quotes, as in "{table[-1]}.{name}".'
    return f"Remove it, or use one of: {', '.join(siblings)}."


def _where_it_belongs(model: type[BaseModel], parts: list[str]) -> str | None:
    """Return a sentence that says where a misplaced key belongs, if another table has it."""
    for key in _keys(model, ()):
        if key[-1] == parts[-1] and not _matches(key, parts):
            place = ".".join(key) if key[1:] else "the top of the file, above every [table]"
            return f"It belongs at {place}."
    return None


def _keys_of(model: type[BaseModel], table: list[str]) -> list[str]:
    return sorted({key[-1] for key in _keys(model, ()) if _matches(key[:-1], table)})


def _matches(key: tuple[str, ...], parts: list[str]) -> bool:
    return len(key) == len(parts) and all(k in (p, "*") for k, p in zip(key, parts, strict=True))


def _keys(annotation: object, prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Every key that a type allows, with "*" where the user chooses the name."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is dict:
        yield from _keys(arguments[1], (*prefix, "*"))
    elif origin in (Annotated, typing.Union, types.UnionType):
        for argument in arguments:
            yield from _keys(argument, prefix)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            if field.repr:  # The others are filled in by the program.
                yield (*prefix, name)
                yield from _keys(field.annotation, (*prefix, name))
