"""The values that expressions work on: one for each row, each of a fixed size."""

import math
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.cells import bare
from blindsum_common.tabular.reading.expressions.dates import iso_day
from blindsum_common.tabular.reading.expressions.steps import Constant

# Larger numbers are NULL and far smaller ones zero, so none is infinite or slow to compute with.
LARGEST = 1e100
# Of a longer text, only so many characters and a checksum are kept.
TEXT_LENGTH = 40
WIDTH = TEXT_LENGTH + 8
TEXT = np.dtype(f"U{WIDTH}")
EXACT = 2**53


def plain(text: str) -> str:
    """The text without letter case and stray spaces. Unlike `cell_key`, it keeps 007 as it is."""
    return " ".join(unicodedata.normalize("NFKC", bare(text)).split()).casefold()


def fitted(text: str) -> str:
    """A plain text, cut to the fixed width in such a way that unequal texts stay unequal."""
    if len(text) <= TEXT_LENGTH:
        return text
    return f"{text[:TEXT_LENGTH]}{zlib.crc32(text.encode(errors='replace')):08x}"


def bounded(numbers: Floats) -> Floats:
    size = np.abs(numbers)
    return np.where(size <= LARGEST, np.where(size < 1 / LARGEST, 0.0, numbers), np.nan)


@dataclass(frozen=True, eq=False)
class Values:
    """A value for each row, or one for all. As in a table's cell, 12 is a number and a text."""

    known: Array  # False for NULL.
    # NaN if there is none. True is 1, false is 0, and a date is its days since 1970.
    number: Floats
    # The number again, where that alone says which text it is: for 01 and 1.0, and not for <5.
    code: Floats
    # Empty for a computed number. A NULL keeps the marker that it was read from, such as "none".
    text: Array | None = None

    @classmethod
    def of_numbers(cls, numbers: Floats) -> Self:
        numbers = bounded(numbers)
        return cls(~np.isnan(numbers), numbers, numbers)

    @classmethod
    def of_truths(cls, true: Array, known: Array) -> Self:
        return cls.of_numbers(np.where(known, true, np.nan))

    @classmethod
    def of_constant(cls, constant: Constant) -> Self:
        if not isinstance(constant, str):
            return cls.of_numbers(np.array([math.nan if constant is None else constant], float))
        number = bounded(np.array([number_in(constant)]))
        code = np.where(np.abs(number) < EXACT, number, np.nan)
        return cls(np.ones(1, bool), number, code, np.array([fitted(plain(constant))], TEXT))

    @property
    def texts(self) -> Array:
        return np.zeros(1, TEXT) if self.text is None else self.text

    @property
    def is_true(self) -> Array:
        return np.abs(self.number) > 0

    @property
    def is_false(self) -> Array:
        return np.equal(self.number, 0)

    @property
    def is_computed(self) -> Array:
        """Where the value is a number that has no text."""
        computed: Array = (self.texts == "") & ~np.isnan(self.number)
        return computed

    def where(self, chosen: Array, other: "Values") -> "Values":
        """These values in the chosen rows, and the other's elsewhere."""
        has_text = self.text is not None or other.text is not None
        return Values(
            np.where(chosen, self.known, other.known),
            np.where(chosen, self.number, other.number),
            np.where(chosen, self.code, other.code),
            np.where(chosen, self.texts, other.texts) if has_text else None,
        )


NULL = Values.of_constant(None)


def number_in(text: str) -> float:
    """The number or the date that a job's own text stands for, or NaN."""
    key = match_key(text)
    if (day := iso_day(key)) is not None:
        return day
    try:
        number = float({"true": "1", "false": "0"}.get(key, key))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


class Lookup:
    """Finds values among some constants, as a cell is found among a column's categories."""

    def __init__(self, constants: Sequence[Constant]) -> None:
        numbers: dict[float, int] = {}
        codes: dict[float, int] = {}
        texts: dict[str, int] = {}
        for index, constant in enumerate(constants):
            if constant is None:
                continue
            if isinstance(constant, int) and abs(constant) >= EXACT:
                constant = str(constant)  # It is a code, whose last digits a float would lose.
            if not isinstance(constant, str):
                numbers[constant] = index
                continue
            texts[fitted(plain(constant))] = index
            if abs(code := number_in(constant)) < EXACT:
                codes[code] = index
        self.only_numbers = not texts
        self._numbers = _Sorted([*numbers], [*numbers.values()], np.dtype(float))
        self._codes = _Sorted([*codes], [*codes.values()], np.dtype(float))
        self._texts = _Sorted([*texts], [*texts.values()], TEXT)

    def find(self, values: Values) -> Indices:
        """For each value, the index of the constant that it equals, or -1."""
        found = np.maximum(self._numbers.find(values.number), self._codes.find(values.code))
        if self.only_numbers:
            return found
        by_text = np.where(values.is_computed, -1, self._texts.find(values.texts))
        return np.where(by_text >= 0, by_text, found)


class _Sorted:
    """A binary search. `np.isin` would choose its method by the values that it is given."""

    def __init__(self, keys: Sequence[object], indices: Sequence[int], kind: np.dtype) -> None:
        unsorted = np.array(keys, kind)
        order = np.argsort(unsorted)
        self._keys = unsorted[order]
        self._indices = np.array(indices, np.int64)[order]

    def find(self, wanted: Array) -> Indices:
        if not len(self._keys):
            return np.full(len(wanted), -1)
        places = np.minimum(np.searchsorted(self._keys, wanted), len(self._keys) - 1)
        return np.where(self._keys[places] == wanted, self._indices[places], -1)
