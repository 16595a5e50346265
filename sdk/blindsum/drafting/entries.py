"""A draft's description of each column, whether from a sample or from a data dictionary."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from blindsum_common.settings.columns import Column, match_key
from blindsum_common.tabular.reading.cells import bare

Code: TypeAlias = str | int | float


@dataclass(frozen=True)
class ColumnDescription:
    """A column that the job uses: a number between `bounds`, or one of `categories`."""

    name: str
    bounds: tuple[float, float] | None = None
    categories: list[Code] | dict[str, list[Code]] = field(default_factory=list)
    missing: list[Code] = field(default_factory=list)
    note: str = ""
    # Only for a target: the table task's settings of the same names.
    rarest_share: float | None = None
    max_unknown: float | None = None
    # Only for a feature: the column's keys of the same names.
    scale: Literal["log"] | None = None
    wildcards: bool = False

    @property
    def column(self) -> Column:
        """The column as the drafted job will have it."""
        low, high = self.bounds or (None, None)
        return Column.model_construct(
            min=low,
            max=high,
            categories=self.categories or None,
            missing=[*self.missing],
            scale=self.scale,
            wildcards=self.wildcards,
        )


@dataclass(frozen=True)
class ExcludedColumn:
    """A column that the job does not use, and why."""

    name: str
    reason: str


@dataclass(frozen=True)
class ModelChoice:
    """The model that a draft names, and a sentence with the scores behind it, if there are any."""

    model: Literal["linear", "mlp"] = "linear"
    scores: str = ""


@dataclass(frozen=True)
class Draft:
    """All that a drafted job file says about the data, before it is written as TOML."""

    target: ColumnDescription
    features: list[ColumnDescription | ExcludedColumn]
    # Where the description came from and what to check, a paragraph each.
    remarks: list[str]
    model: ModelChoice = field(default_factory=ModelChoice)


@dataclass(frozen=True)
class Setting:
    """A key under `[task]`, with a comment to stand above it. Without a key, it is the comment."""

    key: str = ""
    value: object = None
    comment: str = ""


@dataclass(frozen=True)
class StudyDraft:
    """All that the file of a job that trains nothing says, before it is written as TOML."""

    kind: str
    subject: str  # For the job's name.
    settings: list[Setting]
    remarks: list[str]
    columns: list[ColumnDescription | ExcludedColumn] = field(default_factory=list)
    advice: str = ""  # On the columns.
    derived: dict[str, str] = field(default_factory=dict)
    references: dict[str, Code] = field(default_factory=dict)


def as_code(text: str) -> Code:
    """Return a category as a job file should spell it: as a number, if it is plainly one."""
    text = " ".join(bare(text).split())
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,8})(\.[0-9]{1,6})?", text):
        return tidy(float(text))
    return text


def wording(code: Code) -> str:
    """Return a value's words without any number before them, as in `9. Refused` or `1 = Yes`."""
    key = match_key(code).replace("_", " ")
    return re.sub(r"^[(\[]?-?[0-9]+(?: ?[-=:.,)\]] ?| )(?=[^\W\d])", "", key)


def tidy(number: float) -> int | float:
    """Return a whole number as an int, so that it is written without a decimal point."""
    return int(number) if float(number).is_integer() and abs(number) < 1e15 else number


def distinct(codes: Iterable[Code]) -> list[Code]:
    """Drop the codes that would match the same cells as an earlier one."""
    first: dict[str, Code] = {}
    for code in codes:
        first.setdefault(match_key(code), code)
    return list(first.values())
