"""Many cells at once, as Arrow arrays.

Arrays are made from buffers and read as buffers. Given a list or a NumPy array, or asked for one,
pyarrow first imports pandas if that is installed, which takes longer than reading most tables.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Indices

TEXT = pa.large_string()
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


class Cells(Sequence[str]):
    """One column's cells in some rows. Work on them is done once for each distinct text."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    @classmethod
    def of(cls, cells: Sequence[str]) -> "Cells":
        return cells if isinstance(cells, Cells) else cls(text_array(cells))

    @property
    def distinct(self) -> pa.Array:
        """Each text once, in order of first appearance."""
        return self._encoded.dictionary

    @cached_property
    def places(self) -> Indices:
        """Each cell's place in `distinct`."""
        return as_numpy(self._encoded.indices, np.int32).astype(np.int64)

    def test(self, holds: Callable[[str], bool]) -> Array:
        """Return which cells something holds for."""
        texts = self.distinct.to_pylist()
        return np.fromiter(map(holds, texts), bool, len(texts))[self.places]

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[str]:
        texts: list[str] = np.array(self.distinct.to_pylist(), object)[self.places].tolist()
        return iter(texts)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> "Cells": ...

    def __getitem__(self, index: int | slice) -> "str | Cells":
        return Cells(self.array[index]) if isinstance(index, slice) else self.array[index].as_py()

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.array.dictionary_encode()


def text_array(texts: Iterable[str]) -> pa.Array:
    encoded = [*map(str.encode, texts)]
    return cut_at(b"".join(encoded), np.cumsum([0, *map(len, encoded)], dtype=np.int64))


def cut_at(text: bytes, offsets: Indices) -> pa.Array:
    """Return the stretches of some UTF-8 from each offset to the next, without copying them."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)


def take(array: pa.Array, places: Indices) -> pa.Array:
    """Return the entries at these places."""
    buffer = pa.py_buffer(np.ascontiguousarray(places, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), len(places), [None, buffer]))


def select(array: pa.Array, wanted: Array) -> pa.Array:
    """Return the entries for which `wanted` is true."""
    return take(array, np.flatnonzero(wanted))


def replace(array: pa.Array, unwanted: Array, others: pa.Array) -> pa.Array:
    """Return the array with `others`, in order, in the places for which `unwanted` is true."""
    places = np.arange(len(array))
    places[unwanted] = len(array) + np.arange(len(others))
    return take(pa.concat_arrays([array, others]), places)


def as_numpy(array: pa.Array, kind: type[np.generic]) -> Array:
    """Return a copy of an array of numbers or booleans of this kind, which has no nulls."""
    if kind is np.bool_:  # Arrow stores those as bits.
        array = array.cast(pa.uint8())
    stored = np.frombuffer(array.buffers()[1] or b"", kind, array.offset + len(array))
    return stored[array.offset :].copy()


def stripped(texts: pa.Array) -> pa.Array:
    """Return each text as `str.strip` leaves it."""
    return pc.utf8_trim(texts, _WHITE_SPACE)


def are_among(texts: pa.Array, listed: Iterable[str]) -> Array:
    return as_numpy(pc.is_in(texts, text_array(listed)), np.bool_)


def matching(texts: pa.Array, pattern: str) -> Array:
    """Return which texts match a pattern as a whole. It is RE2's, which takes linear time."""
    return as_numpy(pc.match_substring_regex(texts, f"^(?:{pattern})$"), np.bool_)
