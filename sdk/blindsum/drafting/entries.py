"""What a draft has to say about a column, wherever it learned it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.cells import bare

Code: TypeAlias = str | int | float


@dataclass(frozen=True)
class Described:
    """A number between `bounds`, or one of `categories`."""

    name: str
    bounds: tuple[float, float] | None = None
    categories: list[Code] | dict[str, list[Code]] = field(default_factory=list)
    missing: list[Code] = field(default_factory=list)
    note: str = ""
    # Of a target, as a table job has them.
    rarest_share: float | None = None
    max_unknown: float | None = None


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: str


@dataclass(frozen=True)
class Draft:
    target: Described
    features: list[Described | LeftOut]
    # Where the description came from and what to check, a paragraph each.
    remarks: list[str]


def as_code(text: str) -> Code:
    """A category as a job file should spell it: a number, unless that would change its look."""
    text = " ".join(bare(text).split())
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,8})(\.[0-9]{1,6})?", text):
        return tidy(float(text))
    return text


def wording(code: Code) -> str:
    """What a value says, without the number before it, as in `9. Refused` or `1 = Yes`."""
    key = match_key(code).replace("_", " ")
    return re.sub(r"^[(\[]?-?[0-9]+(?: ?[-=:.,)\]] ?| )(?=[^\W\d])", "", key)


def tidy(number: float) -> int | float:
    return int(number) if float(number).is_integer() and abs(number) < 1e15 else number


def distinct(codes: Iterable[Code]) -> list[Code]:
    first: dict[str, Code] = {}
    for code in codes:
        first.setdefault(match_key(code), code)
    return list(first.values())
