"""Converting one column's cells as the job describes it, and counting how well they fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.settings.columns import Column, match_key, prefix_key
from blindsum_common.tabular.reading.arrow import Cells, as_numpy, matching, select, take
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key, shorten
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.labels import spellings
from blindsum_common.tabular.reading.numerals import read_number

_EXAMPLES = 3
_MAX_CACHED_TEXTS = 5_000
_NUMERAL = r" *-?[0-9]+(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9][0-9]?)? *"
# Within this length and two digits of exponent, no number overflows.
_NUMERAL_LENGTH = 40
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


class _CellKind(IntEnum):
    USABLE = auto()
    MISSING = auto()
    UNKNOWN = auto()
    CENSORED = auto()


class ColumnReader:
    """Converts one column's cells, batch by batch, into numbers or category indices."""

    def __init__(
        self, column: Column, decimal: Mark, value_labels: Mapping[str, str] | None = None
    ) -> None:
        """The job may name a cell by its entry in `value_labels`."""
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
        self._spellings = spellings(value_labels or {}, [*self._indices])
        if not self._labels:  # A number is missing if the job lists its label.
            listed = self._missing.intersection
            labelled = self._spellings.items()
            self._missing |= {
                cell_key(it) for it, texts in labelled if listed(map(cell_key, texts))
            }
        numbers = filter(None, map(read_number, self._missing))
        self._missing_numbers = {(number.value, number.censored) for number in numbers}
        self._known: dict[str, tuple[float, _CellKind]] = {}
        self._usable = self._absent = self._unknown = self._below = self._above = self._censored = 0
        self._seen = np.zeros(len(self._labels), bool)
        self._unknown_examples: dict[str, None] = {}
        self._censored_example = ""

    def read(self, batch: Sequence[str], kept: Array | None = None) -> tuple[Floats, Array]:
        """Convert a batch of cells. Those that are not `kept` take as long, and are left out.

        Returns the values, with NaN for a missing or unknown cell, and which cells are unknown.
        """
        cells = Cells.of(batch)
        values, kinds = self._convert(cells.distinct)
        is_unknown, is_censored = kinds == _CellKind.UNKNOWN, kinds == _CellKind.CENSORED
        places = cells.places if kept is None else cells.places[kept]
        counts = np.bincount(places, minlength=len(values))
        self._count(values, is_unknown, counts)
        self._censored += int(counts[is_censored].sum())
        unknown = is_unknown[places]
        if len(self._unknown_examples) < _EXAMPLES:
            self._add_examples(_texts_at(cells, places[unknown]))
        if self._censored and not self._censored_example:
            self._censored_example = shorten(next(_texts_at(cells, places[is_censored[places]])))
        return values[places], unknown

    def count_derived(self, values: Floats, unknown: Array, examples: Sequence[str]) -> None:
        """Count a batch that is converted already. `examples` are some of its unknown values."""
        self._count(values, unknown, np.ones(len(values), np.int64))
        if unknown.any():
            self._add_examples(iter(examples))

    def usable_numbers(self, texts: pa.Array) -> Floats:
        """The usable numbers that are plainly written. NaN marks a text to be read by itself."""
        if self._labels:
            return np.full(len(texts), np.nan)
        numbers = _plain_numbers(texts, self._decimal)
        numbers[np.isin(numbers, [value for value, _ in self._missing_numbers])] = np.nan
        return numbers

    def is_missing(self, text: str) -> bool:
        """Whether a cell is one of the `missing` codes, or a marker that is no category."""
        convert = self._category if self._labels else self._number
        return convert(text)[1] is _CellKind.MISSING

    def number_of(self, text: str) -> tuple[float, bool]:
        """A cell as a number, or NaN, and whether it is only a limit, as in <0.5."""
        value, kind = self._number(text)
        return value, kind is _CellKind.CENSORED

    def fit(self) -> ColumnFit:
        """Return how well the cells so far fit the job."""
        return ColumnFit(
            usable=self._usable,
            missing=self._absent - self._unknown,
            unknown=self._unknown,
            unknown_examples=tuple(self._unknown_examples),
            below=self._below,
            above=self._above,
            censored=self._censored,
            censored_example=self._censored_example,
            unseen=tuple(it for it, seen in zip(self._labels, self._seen, strict=True) if not seen),
        )

    def _convert(self, texts: pa.Array) -> tuple[Floats, Array]:
        """Return the value and the `_CellKind` of each of some distinct texts."""
        values = self.usable_numbers(texts)
        kinds = np.full(len(texts), _CellKind.USABLE)
        others = np.flatnonzero(np.isnan(values))
        # Some columns repeat few texts, and remembering them all would cost memory.
        if len(known := self._known) > _MAX_CACHED_TEXTS:
            known.clear()
        convert = self._category if self._labels else self._number
        listed = take(texts, others).to_pylist()
        known.update({text: convert(text) for text in listed if text not in known})
        values[others] = [known[text][0] for text in listed]
        kinds[others] = [known[text][1] for text in listed]
        return values, kinds

    def _count(self, values: Floats, is_unknown: Array, counts: Indices) -> None:
        """Add to the fit some values that each stand for so many cells."""
        is_absent = np.isnan(values)
        low, high = self._bounds
        self._usable += int(counts @ ~is_absent)
        self._absent += int(counts @ is_absent)
        self._unknown += int(counts @ is_unknown)
        self._below += int(counts @ (values < low))
        self._above += int(counts @ (values > high))
        if self._labels:
            self._seen[values[~is_absent & (counts > 0)].astype(np.int64)] = True

    def _add_examples(self, texts: Iterator[str]) -> None:
        while len(self._unknown_examples) < _EXAMPLES and (text := next(texts, None)) is not None:
            self._unknown_examples[shorten(text)] = None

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
        texts = self._spellings.get(text, [text])
        by_prefix = [self._by_prefix(it) for it in texts] if self._prefixes else []
        if found := next(filter(None, map(self._listed, texts)), None):
            return found
        if any(cell_key(it) in MISSING_MARKERS for it in texts):
            return math.nan, _CellKind.MISSING
        index = next((it for it in by_prefix if not math.isnan(it)), math.nan)
        return index, _CellKind.UNKNOWN if math.isnan(index) else _CellKind.USABLE

    def _listed(self, text: str) -> tuple[float, _CellKind] | None:
        """Return what a text is, if the job lists it as a category or as missing."""
        key, number = cell_key(text), read_number(text, self._decimal)
        forms = [match_key(text), key, _TRUTH.get(key, key)]
        if number and not number.censored and abs(number.value) < 2**53:
            forms.insert(0 if number.ambiguous else 2, match_key(number.value))
        for form in forms:
            if form in self._missing:
                return math.nan, _CellKind.MISSING
            if form in self._indices:
                return self._indices[form], _CellKind.USABLE
        return None

    def _by_prefix(self, text: str) -> float:
        """Return the category of the longest prefix that fits, or NaN.

        Every text gets one look-up for each length that the job lists, whatever it matches.
        """
        key, found = prefix_key(bare(text)), math.nan
        for length in self._prefix_lengths:
            found = self._prefixes.get(key[:length], found)
        return found


def _plain_numbers(texts: pa.Array, decimal: Mark) -> Floats:
    """Return what `read_number` would for numerals such as -12.5 or 1e-3, and NaN for the rest."""
    is_plain = matching(texts, _NUMERAL.format(mark=decimal))
    is_plain &= as_numpy(pc.binary_length(texts), np.int64) <= _NUMERAL_LENGTH
    numerals = pc.ascii_trim(select(texts, is_plain), " ")
    if decimal == ",":
        numerals = pc.replace_substring(numerals, ",", ".")
    numbers = np.full(len(texts), np.nan)
    numbers[is_plain] = as_numpy(numerals.cast(pa.float64()), np.float64)
    # The zero of a SAS transport file, about 5.4e-79, is left to `read_number`.
    numbers[(numbers != 0) & (np.abs(numbers) < 1e-70)] = np.nan
    return numbers


def _texts_at(cells: Cells, places: Indices) -> Iterator[str]:
    """Yield the texts at some places in `cells.distinct`, each once and in the order given."""
    for text in take(cells.distinct, places).unique():
        yield text.as_py()
