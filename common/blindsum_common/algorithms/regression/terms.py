"""The terms of a regression: each number, and each category but its column's reference."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.settings.columns import Column, Value, match_key
from blindsum_common.text import listing, nearest

MOST_TERMS = 100


@dataclass(frozen=True)
class Term:
    """One covariate, which lies between -1 and 1. Its column's value is `origin + unit * it`."""

    name: str
    place: int  # Of its column, in a batch's values.
    category: int | None = None
    origin: float = 0.0
    unit: float = 1.0


class Terms:
    """The covariates that some columns give. Raises ValueError if the references do not fit."""

    def __init__(self, columns: Mapping[str, Column], reference: Mapping[str, Value]) -> None:
        self.columns = columns
        self.references = _references(columns, reference)
        self.list: list[Term] = []
        for place, (name, column) in enumerate(columns.items()):
            if column.categories is None:
                low, high = column.bounds
                self.list.append(Term(name, place, None, (low + high) / 2, (high - low) / 2))
            for index, label in enumerate(column.groups):
                if index != self.references[name]:
                    self.list.append(Term(f"{name}={label}", place, index))
        if len(self.list) > MOST_TERMS:
            raise ValueError(
                f"the columns give {len(self.list):,} terms, over the limit of {MOST_TERMS}. "
                "Leave some out, or merge categories"
            )
        self.is_number = np.array([term.category is None for term in self.list], bool)
        self.origins = np.array([term.origin for term in self.list])
        self.units = np.array([term.unit for term in self.list])
        self._places = np.array([term.place for term in self.list], np.int64)
        self._categories = np.array([term.category or 0 for term in self.list])

    def __len__(self) -> int:
        return len(self.list)

    def complete(self, values: Floats) -> Array:
        """Which rows have a value in every column. The others are left out."""
        return np.asarray(~np.isnan(values[:, : len(self.columns)]).any(axis=1))

    def covariates(self, values: Floats) -> Floats:
        """Each row's terms, with numbers clipped to their bounds. A missing value gives zero."""
        cells = values[:, self._places]
        numbers = np.nan_to_num(((cells - self.origins) / self.units).clip(-1, 1))
        covariates: Floats = np.where(self.is_number, numbers, cells == self._categories)
        return covariates

    def outside_bounds(self, values: Floats) -> Array:
        """Which rows have a number that `covariates` clips."""
        scaled = (values[:, self._places] - self.origins) / self.units
        outside: Array = (self.is_number & (np.abs(scaled) > 1 + 1e-12)).any(axis=1)
        return outside


def _references(columns: Mapping[str, Column], given: Mapping[str, Value]) -> dict[str, int]:
    """The index of each categorical column's reference, which by default is its first category."""
    found = {name: 0 for name, column in columns.items() if column.categories}
    names = {match_key(name): name for name in found}
    for key, label in given.items():
        if (name := names.get(match_key(key))) is None:
            guess = nearest(key, found)
            hint = f"Is it {guess!r}?" if guess else "Remove it"
            raise ValueError(f"reference names {key!r}, which is no categorical column. {hint}")
        labels = [*map(match_key, columns[name].groups)]
        if match_key(label) not in labels:
            known = listing([*map(repr, columns[name].groups)], 10)
            raise ValueError(f"the reference of {name!r} is {label!r}. Use one of {known}")
        found[name] = labels.index(match_key(label))
    return found
