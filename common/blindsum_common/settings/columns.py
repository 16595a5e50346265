"""How a job describes a table's columns: numbers between public bounds, or public categories."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal, Protocol, Self

import numpy as np
from pydantic import AfterValidator, Discriminator, Field, PlainValidator, Tag, model_validator

from blindsum_common.arrays import Floats
from blindsum_common.settings.toml import AnyCase, Section, is_unset

MAX_ROWS = 20_000_000
MAX_COLUMNS = 2_000
MAX_CATEGORIES = 20_000
MAX_PREFIX_LENGTH = 20
_MAX_BOUND = 1e30


def _check_value(value: object) -> str | int | float | bool:
    if isinstance(value, int) and abs(value) > _MAX_BOUND:
        raise ValueError("is too large for a number; put it in quotes")
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("should be a number, or text in quotes")


Value = Annotated[str | int | float | bool, PlainValidator(_check_value)]


def match_key(value: object) -> str:
    """The form in which names and categories are compared.

    Letter case and stray spaces do not count, and `1`, `01` and `1.0` are one value.
    """
    text = prefix_key(str(value))
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if not number.is_finite() or abs(number.adjusted()) > 100:
        return text
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def prefix_key(text: str) -> str:
    """The form in which the beginnings of codes are compared. Leading zeros count."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def labelled(groups: list[Value] | dict[str, list[Value]]) -> dict[str, list[Value]]:
    """Each label with the values that it stands for. In a plain list a value is its own label."""
    return groups if isinstance(groups, dict) else {str(value): [value] for value in groups}


def _check_groups(
    groups: list[Value] | dict[str, list[Value]],
) -> list[Value] | dict[str, list[Value]]:
    members = list(groups.values()) if isinstance(groups, dict) else [[v] for v in groups]
    if not members or not all(members):
        raise ValueError("an empty list matches nothing; list the values")
    seen: set[str] = set()
    for value in (value for group in members for value in group):
        if match_key(value) in seen:
            raise ValueError(
                f"{value!r} is listed twice (case, spaces and 1 against 1.0 do not count); "
                "remove one"
            )
        seen.add(match_key(value))
    return groups


Groups = Annotated[
    Annotated[list[Value], Tag("<list>")] | Annotated[dict[str, list[Value]], Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, dict) else "<list>"),
    AfterValidator(_check_groups),
]
Bound = Annotated[float, Field(ge=-_MAX_BOUND, le=_MAX_BOUND)]


def check_either(groups: object, key: str, low: float | None, high: float | None) -> None:
    """Raise ValueError unless there are either categories, under `key`, or two bounds."""
    if groups is not None:
        if low is not None or high is not None:
            raise ValueError(f"give either {key}, or min and max, not both")
    elif low is None or high is None:
        raise ValueError(f"give {key} = [...], or both min and max for a number")
    elif not high - low > 1 / _MAX_BOUND:
        raise ValueError(f"min ({low:g}) must be below max ({high:g})")


class Column(Section):
    """A number between public bounds, or one of some public categories."""

    min: Bound | None = None
    max: Bound | None = None
    categories: Groups | None = None
    missing: list[Value] = Field(default_factory=list)
    scale: Annotated[Literal["log"] | None, AnyCase] = Field(None, exclude_if=is_unset)
    wildcards: bool = Field(False, exclude_if=is_unset)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_either(self.categories, "categories", self.min, self.max)
        if self.scale and self.categories is not None:
            raise ValueError("scale is for a number with min and max; remove it")
        if self.scale and not np.ptp(self.scaled(np.array(self.bounds))):
            raise ValueError("min and max are too close for a logarithm; remove scale")
        if self.wildcards and not self.prefixes:
            raise ValueError('wildcards needs a category that ends in *, such as "E11*"')
        if any(len(prefix) > MAX_PREFIX_LENGTH for prefix in self.prefixes):
            raise ValueError(f"at most {MAX_PREFIX_LENGTH} characters may come before a *")
        return self

    def scaled(self, values: Floats) -> Floats:
        """Clip numbers to the bounds, and then apply the column's scale. NaN stays NaN."""
        clipped: Floats = np.clip(values, *self.bounds)
        if self.scale is None:
            return clipped
        return np.copysign(np.log1p(np.abs(clipped)), clipped)

    @property
    def prefixes(self) -> dict[str, int]:
        """What stands before each wildcard, with the index of its category."""
        if not self.wildcards:
            return {}
        return {
            prefix_key(value).removesuffix("*"): index
            for index, values in enumerate(self.groups.values())
            for value in values
            if isinstance(value, str) and prefix_key(value).endswith("*")
        }

    @property
    def groups(self) -> dict[str, list[Value]]:
        """Each category's label and values; empty for a number."""
        return labelled(self.categories or [])

    @property
    def bounds(self) -> tuple[float, float]:
        if self.min is None or self.max is None:
            raise TypeError("a categorical column has no bounds")
        return self.min, self.max


class Schema(Protocol):
    """The columns that a job reads from a table. A row without its target is of little use."""

    @property
    def columns(self) -> Mapping[str, Column]: ...

    @property
    def target(self) -> str | None: ...

    @property
    def described(self) -> Mapping[str, Column]:
        """The columns, and then the target if there is one."""


@dataclass(frozen=True)
class PlainSchema:
    """A schema with no target."""

    columns: Mapping[str, Column]
    target: None = None

    @property
    def described(self) -> Mapping[str, Column]:
        return self.columns
