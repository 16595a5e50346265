"""Many cells at once, as Arrow arrays.

Each kernel here handles the common spellings, and gives for them what the function for one cell
would. Any other cell is left to that function, so it costs time for itself alone.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.tabular.reading.cells import bare, cell_key
from blindsum_common.tabular.reading.form import Mark

TEXT = pa.large_string()

# Within this length and two digits of exponent, no number overflows.
MAX_NUMERAL_LENGTH = 40
_NUMERAL = r" *-?[0-9]+(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9][0-9]?)? *"
# Printable ASCII with no space, and with something in it that no number has.
_CODE = r"[A-Za-z][!-~]*|[0-9][!-~]*[A-DF-Za-df-z][!-~]*|(?:[0-9][!-~]*)?[0-9]-[!-~]*"
_DIGITS = r"[0-9]{1,40}"


class Cells(Sequence[str]):
    """One column's cells in some rows. Work on them is done once for each distinct text."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Cells":
        return cells if isinstance(cells, Cells) else cls(pa.array(cells, TEXT))

    @property
    def distinct(self) -> pa.Array:
        """Each text once, in order of first appearance."""
        return self._encoded.dictionary

    @cached_property
    def places(self) -> Indices:
        """Each cell's place in `distinct`."""
        return np.asarray(self._encoded.indices, np.int64)

    def test(self, holds: Callable[[str], bool]) -> Array:
        """Return which cells something holds for."""
        texts = self.distinct.to_pylist()
        return np.fromiter(map(holds, texts), bool, len(texts))[self.places]

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[str]:
        return iter(np.asarray(self.distinct)[self.places].tolist())

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> "Cells": ...

    def __getitem__(self, index: int | slice) -> "str | Cells":
        return Cells(self.array[index]) if isinstance(index, slice) else self.array[index].as_py()

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.array.dictionary_encode()


def matching(texts: pa.Array, pattern: str) -> Array:
    """Return which texts match a pattern as a whole. It is RE2's, which takes linear time."""
    return np.array(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def plain_numbers(texts: pa.Array, decimal: Mark) -> Floats:
    """Return what `read_number` would for numerals such as -12.5 or 1e-3, and NaN for the rest."""
    is_plain = matching(texts, _NUMERAL.format(mark=decimal))
    is_plain &= np.asarray(pc.binary_length(texts)) <= MAX_NUMERAL_LENGTH
    numerals = pc.ascii_trim(texts.filter(is_plain), " ")
    if decimal == ",":
        numerals = pc.replace_substring(numerals, ",", ".")
    numbers = np.full(len(texts), np.nan)
    numbers[is_plain] = numerals.cast(pa.float64())
    # The zero of a SAS transport file is about 5.4e-79.
    numbers[(numbers != 0) & (np.abs(numbers) < 1e-70)] = np.nan
    return numbers


def bare_texts_and_keys(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return `bare` and `cell_key` of each text. It is quick for IDs such as 0042 or AB-17."""
    is_number = matching(texts, _DIGITS)
    without_zeros = pc.ascii_lpad(pc.ascii_ltrim(texts, "0"), 1, "0")
    keys = pc.if_else(is_number, without_zeros, pc.ascii_lower(texts))
    is_other = ~(is_number | matching(texts, _CODE))
    others = texts.filter(is_other).to_pylist()
    return (
        pc.replace_with_mask(texts, is_other, pa.array([*map(bare, others)], TEXT)),
        pc.replace_with_mask(keys, is_other, pa.array([*map(cell_key, others)], TEXT)),
    )


def spelt_rows(columns: Sequence[Cells]) -> list[bytes]:
    """Return the `repr` of each row as a tuple, in UTF-8. Held-out rows are chosen by its hash."""
    spelt = [[*map(repr, cells.distinct.to_pylist())] for cells in columns]
    closing = ")" if len(columns) > 1 else ",)"
    spelt[0] = [f"({text}" for text in spelt[0]]
    spelt[-1] = [text + closing for text in spelt[-1]]
    parts = (
        pa.array(it, TEXT).take(cells.places) for it, cells in zip(spelt, columns, strict=True)
    )
    rows = pc.binary_join_element_wise(*parts, pa.scalar(", ", TEXT))
    encoded: list[bytes] = rows.view(pa.large_binary()).to_pylist()
    return encoded
