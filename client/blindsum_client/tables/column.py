"""Converting one column's cells as the job describes it, and counting how well they fit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

import numpy as np

from blindsum.arrays import Floats, Indices
from blindsum.job.table import Column, match_key
from blindsum_client.tables.cells import MISSING_MARKERS, cell_key
from blindsum_client.tables.numerals import readings, settle

_EXAMPLES = 3
_EXAMPLE_LENGTH = 30
_REMEMBERED = 5_000
_TRUTH: Final = {"true": "1", "false": "0", "1": "true", "0": "false"}


@dataclass(frozen=True)
class ColumnFit:
    """How one column fits the job. These are exact counts: they must stay at the site.

    `usable`, `missing` and `unknown` add up to the number of rows. `unknown` cells are those
    that are not a number, or not one of the categories. `below`, `above` and `ambiguous` count
    among the usable ones.
    """

    usable: int
    missing: int
    unknown: int
    unknown_examples: tuple[str, ...]
    below: int
    above: int
    ambiguous: int
    ambiguous_example: tuple[str, float] | None
    unseen: tuple[str, ...]


class _Found(Enum):
    USABLE = auto()
    MISSING = auto()
    UNKNOWN = auto()
    AMBIGUOUS = auto()


class ColumnReader:
    def __init__(self, column: Column) -> None:
        self._labels = list(column.groups)
        self._bounds = None if self._labels else column.bounds
        self._indices = {
            key(value): float(index)
            for key in (cell_key, match_key)
            for index, values in enumerate(column.groups.values())
            for value in values
        }
        self._missing = {cell_key(value) for value in column.missing}
        self._missing_numbers = {n for key in self._missing for n in readings(key, ",")[:1]}
        self._known: dict[str, dict[str, tuple[float, _Found]]] = {}
        self._parts: list[Floats] = [np.empty(0)]
        self._unknown = self._ambiguous = 0
        self._unknown_examples: dict[str, None] = {}
        self._ambiguous_example: tuple[str, float] | None = None

    def add(self, cells: Sequence[str], separator: str) -> None:
        known = self._known.setdefault(separator, {})
        # A column of measurements repeats few texts, and remembering them all would cost memory.
        if len(known) > _REMEMBERED:
            known.clear()
        convert = self._category if self._labels else self._number
        values = {}
        for text, count in Counter(cells).items():
            if text not in known:
                known[text] = convert(text, separator)
            values[text], found = known[text]
            if found is _Found.UNKNOWN:
                self._unknown += count
                if len(self._unknown_examples) < _EXAMPLES:
                    self._unknown_examples[shorten(text)] = None
            elif found is _Found.AMBIGUOUS:
                self._ambiguous += count
                self._ambiguous_example = self._ambiguous_example or (shorten(text), values[text])
        self._parts.append(np.fromiter(map(values.__getitem__, cells), np.float64, len(cells)))

    def finish(self) -> tuple[Floats, ColumnFit]:
        values = np.concatenate(self._parts)
        self._parts.clear()
        usable = values[~np.isnan(values)]
        low, high = self._bounds or (-math.inf, math.inf)
        seen = set(np.unique(usable).tolist()) if self._labels else set()
        return values, ColumnFit(
            usable=len(usable),
            missing=len(values) - len(usable) - self._unknown,
            unknown=self._unknown,
            unknown_examples=tuple(self._unknown_examples),
            below=int((usable < low).sum()),
            above=int((usable > high).sum()),
            ambiguous=self._ambiguous,
            ambiguous_example=self._ambiguous_example,
            unseen=tuple(label for index, label in enumerate(self._labels) if index not in seen),
        )

    def _number(self, text: str, separator: str) -> tuple[float, _Found]:
        options = readings(text, separator)
        if not options:
            key = cell_key(text)
            if key in self._missing or key in MISSING_MARKERS:
                return math.nan, _Found.MISSING
            if key in ("true", "false"):
                return self._number(_TRUTH[key], separator)
            return math.nan, _Found.UNKNOWN
        if not self._missing_numbers.isdisjoint(options):
            return math.nan, _Found.MISSING
        if len(options) == 1 or self._bounds is None:
            return options[0], _Found.USABLE
        number, ambiguous = settle(options, *self._bounds)
        return number, _Found.AMBIGUOUS if ambiguous else _Found.USABLE

    def _category(self, text: str, separator: str) -> tuple[float, _Found]:
        key = cell_key(text)
        numbers = [match_key(number) for number in readings(text, separator) if abs(number) < 2**53]
        for form in (match_key(text), key, *numbers, _TRUTH.get(key, key)):
            if form in self._missing:
                return math.nan, _Found.MISSING
            if form in self._indices:
                return self._indices[form], _Found.USABLE
        return math.nan, _Found.MISSING if key in MISSING_MARKERS else _Found.UNKNOWN


class PersonReader:
    """Numbers people from 0 in order of first appearance; a row that names nobody gets -1."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._parts: list[Indices] = [np.empty(0, np.int64)]

    def add(self, cells: Sequence[str]) -> None:
        numbers = {text: self._number(cell_key(text)) for text in dict.fromkeys(cells)}
        self._parts.append(np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells)))

    def finish(self) -> Indices:
        return np.concatenate(self._parts)

    def _number(self, key: str) -> int:
        return -1 if key in MISSING_MARKERS else self._numbers.setdefault(key, len(self._numbers))


def shorten(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _EXAMPLE_LENGTH else text[: _EXAMPLE_LENGTH - 3] + "..."
