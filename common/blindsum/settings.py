"""TOML files that people write (jobs, policies, settings), and errors that name key and fix."""

import tomllib
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from blindsum.errors import InputError
from blindsum.text import NAME_RULE, decode, is_name, nearest

MAX_FILE_BYTES = 1 << 20
_MAX_PROBLEMS = 10


class Section(BaseModel):
    """A table of a TOML file. Unknown keys and wrong types are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)


def _check_name(text: str) -> str:
    if not is_name(text):
        raise ValueError(f"use {NAME_RULE}")
    return text


def fold(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_check_name)]
AnyCase = BeforeValidator(fold)


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a TOML file. Is it the right one?")
    try:
        return tomllib.loads(decode(data, path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. "
            'Each line reads key = value, with text in straight "quotes" and numbers like 0.5.'
        ) from None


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
    parts = [str(p) for p in error["loc"] if not str(p).startswith("<")]
    key = ".".join(parts)
    match error["type"]:
        case "missing":
            return f"{key} is missing. Add it."
        case "extra_forbidden":
            return f"{key} is not a known key. {_suggest(model, parts)}"
        case "value_error":
            problem = error["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            problem = f"should be a table, such as [{key}]"
        case _:
            problem = error["msg"].removeprefix("Input ")
    if isinstance(error["input"], str | int | float):
        key += f" = {error['input']!r:.60}"
    return f"{key}: {problem}." if key else f"{problem}."


def _suggest(model: type[BaseModel], parts: list[str]) -> str:
    known = list(_keys(model, ()))
    table = tuple(parts[:-1])
    siblings = [
        key[-1]
        for key in known
        if len(key) == len(parts) and all(k in (p, "*") for k, p in zip(key, table, strict=False))
    ]
    elsewhere = [".".join(k) for k in known if k[-1] == parts[-1] and k[:-1] != table]
    if elsewhere:
        return f"It belongs at {elsewhere[0]}."
    if guess := nearest(parts[-1], set(siblings) - {parts[-1]}):
        return f"Did you mean {guess}?"
    return f"Remove it, or use one of: {', '.join(sorted(set(siblings) - {parts[-1]}))}."


def _keys(annotation: object, prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Every key that a type allows, with "*" where the user chooses the name."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is dict:
        yield from _keys(arguments[1], (*prefix, "*"))
    elif origin in (Annotated, typing.Union, types.UnionType):
        for argument in arguments:
            yield from _keys(argument, prefix)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _keys(field.annotation, (*prefix, name))
