"""Converting one column's cells as the job describes it, and counting how well they fit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from typing import Final

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.settings.columns import Column, match_key, prefix_key
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.numerals import read_number

_EXAMPLES = 3
_EXAMPLE_LENGTH = 30
_MAX_CACHED_TEXTS = 5_000
_TRUTH: Final = {"true": "1", "false": "0", "1": "true", "0": "false"}


@dataclass(frozen=True)
class ColumnFit:
    """How one column fits the job. These are exact counts: they must stay at the site.

    `usable`, `missing` and `unknown` add up to the number of rows. `unknown` cells are those
    that are not a number, or not one of the categories. `below`, `above` and `censored` count
    among the usable ones.
    """

    usable: int
    missing: int
    unknown: int
    unknown_examples: tuple[str, ...]
    below: int
    above: int
    censored: int
    censored_example: str
    unseen: tuple[str, ...]


class _CellKind(Enum):
    USABLE = auto()
    MISSING = auto()
    UNKNOWN = auto()
    CENSORED = auto()


class ColumnReader:
    """Converts one column's cells, batch by batch, into numbers or category indices."""

    def __init__(self, column: Column, decimal: Mark) -> None:
        self._decimal = decimal
        self._labels = list(column.groups)
        self._bounds = (-math.inf, math.inf) if self._labels else column.bounds
        self._indices = {
            key(value): float(index)
            for key in (cell_key, match_key)
            for index, values in enumerate(column.groups.values())
            for value in values
        }
        self._prefixes = column.prefixes
        self._prefix_lengths = sorted({*map(len, self._prefixes)})
        self._missing = {cell_key(value) for value in column.missing}
        numbers = filter(None, map(read_number, self._missing))
        self._missing_numbers = {(number.value, number.censored) for number in numbers}
        self._known: dict[str, tuple[float, _CellKind]] = {}
        self._parts: list[Floats] = [np.empty(0)]
        self._unknown_parts: list[Array] = [np.empty(0, bool)]
        self._censored = 0
        self._unknown_examples: dict[str, None] = {}
        self._censored_example = ""

    def add(self, cells: Sequence[str], kept: Array | None = None) -> None:
        """Convert a batch of cells. Those that are not `kept` take as long, and are left out."""
        # A column of measurements repeats few texts, and remembering them all would cost memory.
        if len(known := self._known) > _MAX_CACHED_TEXTS:
            known.clear()
        convert = self._category if self._labels else self._number
        values = {}
        unknown = set()
        counts = Counter(cells)
        for text in counts.keys() - known.keys():
            known[text] = convert(text)
        if kept is not None:
            cells = list(compress(cells, kept.tolist()))
            counts = Counter(cells)
        for text, count in counts.items():
            values[text], found = known[text]
            if found is _CellKind.UNKNOWN:
                unknown.add(text)
                if len(self._unknown_examples) < _EXAMPLES:
                    self._unknown_examples[shorten(text)] = None
            elif found is _CellKind.CENSORED:
                self._censored += count
                self._censored_example = self._censored_example or shorten(text)
        self._parts.append(np.fromiter(map(values.__getitem__, cells), np.float64, len(cells)))
        self._unknown_parts.append(np.fromiter(map(unknown.__contains__, cells), bool, len(cells)))

    def add_derived(self, values: Floats, unknown: Array, example: str) -> None:
        """Add a batch that is converted already. `example` is one of its unknown values."""
        self._parts.append(values)
        self._unknown_parts.append(unknown)
        if unknown.any() and len(self._unknown_examples) < _EXAMPLES:
            self._unknown_examples[shorten(example)] = None

    def is_missing(self, text: str) -> bool:
        """Whether a cell is one of the `missing` codes, or a marker that is no category."""
        convert = self._category if self._labels else self._number
        return convert(text)[1] is _CellKind.MISSING

    def number_of(self, text: str) -> tuple[float, bool]:
        """A cell as a number, or NaN, and whether it is only a limit, as in <0.5."""
        value, kind = self._number(text)
        return value, kind is _CellKind.CENSORED

    def finish(self) -> tuple[Floats, Array, ColumnFit]:
        """Return the values, a mask of the unknown cells, and how well the column fits.

        A value is NaN where its cell is missing or unknown.
        """
        values = np.concatenate(self._parts)
        self._parts.clear()
        unknown = np.concatenate(self._unknown_parts)
        usable = values[~np.isnan(values)]
        low, high = self._bounds
        seen = set(np.unique(usable).tolist()) if self._labels else set()
        fit = ColumnFit(
            usable=len(usable),
            missing=len(values) - len(usable) - int(unknown.sum()),
            unknown=int(unknown.sum()),
            unknown_examples=tuple(self._unknown_examples),
            below=int((usable < low).sum()),
            above=int((usable > high).sum()),
            censored=self._censored,
            censored_example=self._censored_example,
            unseen=tuple(label for index, label in enumerate(self._labels) if index not in seen),
        )
        return values, unknown, fit

    def _number(self, text: str) -> tuple[float, _CellKind]:
        number = read_number(text, self._decimal)
        if number is None:
            key = cell_key(text)
            if key in self._missing or key in MISSING_MARKERS:
                return math.nan, _CellKind.MISSING
            if key in ("true", "false"):
                return self._number(_TRUTH[key])
            return math.nan, _CellKind.UNKNOWN
        if (number.value, number.censored) in self._missing_numbers:
            return math.nan, _CellKind.MISSING
        # The job's bounds decide for the whole column whether 12% is 12 or 0.12.
        as_fraction = number.percent and max(map(abs, self._bounds)) <= 1
        value = number.value / 100 if as_fraction else number.value
        return value, _CellKind.CENSORED if number.censored else _CellKind.USABLE

    def _category(self, text: str) -> tuple[float, _CellKind]:
        key, number = cell_key(text), read_number(text, self._decimal)
        by_prefix = self._by_prefix(text) if self._prefixes else math.nan
        forms = [match_key(text), key, _TRUTH.get(key, key)]
        if number and not number.censored and abs(number.value) < 2**53:
            forms.insert(0 if number.ambiguous else 2, match_key(number.value))
        for form in forms:
            if form in self._missing:
                return math.nan, _CellKind.MISSING
            if form in self._indices:
                return self._indices[form], _CellKind.USABLE
        if key in MISSING_MARKERS:
            return math.nan, _CellKind.MISSING
        return by_prefix, _CellKind.UNKNOWN if math.isnan(by_prefix) else _CellKind.USABLE

    def _by_prefix(self, text: str) -> float:
        """Return the category of the longest prefix that fits, or NaN.

        Every text gets one look-up for each length that the job lists, whatever it matches.
        """
        key, found = prefix_key(bare(text)), math.nan
        for length in self._prefix_lengths:
            found = self._prefixes.get(key[:length], found)
        return found


class PersonReader:
    """Numbers people from 0 in order of first appearance; a row that names nobody gets -1."""

    def __init__(self, loose: bool) -> None:
        """With `loose`, IDs that differ only in case or leading zeros are one person's."""
        self._loose = loose
        self._numbers: dict[str, int] = {}
        self._spellings: dict[str, str] = {}
        self.alike: tuple[str, str] | None = (
            None  # Two IDs counted apart, that may be one person's.
        )
        self._parts: list[Indices] = [np.empty(0, np.int64)]

    def add(self, cells: Sequence[str]) -> None:
        numbers = {text: self._number(text) for text in dict.fromkeys(cells)}
        self._parts.append(np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells)))

    def finish(self) -> Indices:
        return np.concatenate(self._parts)

    @property
    def ids(self) -> list[str]:
        """Each person's ID, by number."""
        return [*self._numbers]

    def _number(self, text: str) -> int:
        if (loose := cell_key(text)) in MISSING_MARKERS:
            return -1
        key = loose if self._loose else bare(text)
        if (other := self._spellings.setdefault(loose, key)) != key:
            self.alike = self.alike or (shorten(other), shorten(key))
        return self._numbers.setdefault(key, len(self._numbers))


def shorten(text: str) -> str:
    """Cut a cell's text to a length that suits a message."""
    text = text.strip()
    return text if len(text) <= _EXAMPLE_LENGTH else text[: _EXAMPLE_LENGTH - 3] + "..."
