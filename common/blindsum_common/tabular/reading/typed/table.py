"""What all tables with typed columns share."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from blindsum_common.arrays import Array, Indices
from blindsum_common.tabular.reading.arrow import TEXT, Cells, replace, take, text_array
from blindsum_common.tabular.reading.cells import Rounded
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.numerals import AMBIGUOUS
from blindsum_common.tabular.reading.row_table import Block, RowTable
from blindsum_common.tabular.reading.table import Batch, batch_rows

_PADDED = re.compile(f"{AMBIGUOUS}0")
_STORED_NUMBER = re.compile(r"-?[0-9]{1,400}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?")
# By a float's width in bits: from here on, two whole numbers can be stored as one.
_ROUNDED_FROM = {16: 2**11, 32: 2**24, 64: 2**53}


class TypedTable(RowTable):
    """A table with typed columns. Unless the form leaves rows out, only wanted ones are read."""

    def __init__(self, form: Form, header: Sequence[str], fractional: dict[int, pa.DataType]):
        """`fractional` has the type of each column of floats or decimals, by position."""
        super().__init__(form, header)
        self.fractional = fractional

    @abstractmethod
    def _arrays(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        """The texts of the columns at `positions`, in up to `block_rows` rows at a time."""

    def columns(self, positions: Sequence[int]) -> Iterator[Batch]:
        if self.form.whole_rows:
            return super().columns(positions)
        return ([*map(Cells, arrays)] for arrays in self._arrays(positions))

    def as_stored(self, position: int, cells: Sequence[str]) -> Sequence[str]:
        kind = self.fractional.get(position)
        return cells if kind is None else [_as_id(cell, kind) for cell in cells]

    def line_of(self, position: int, text: str) -> int | None:
        return None

    def _batch_rows(self, positions: Sequence[int]) -> int:
        return batch_rows(len(self.header if self.form.whole_rows else positions))

    def _blocks(self) -> Iterator[Block]:
        line = 1
        for arrays in self._arrays(range(len(self.header))):
            yield _Columns(line, arrays)
            line += len(arrays[0])


class _Columns(Block):
    """Rows that are held as an array for each column."""

    def __init__(self, first_line: int, arrays: list[pa.Array]) -> None:
        count = len(arrays[0])
        widths = np.full(count, len(arrays))
        super().__init__(first_line + np.arange(count), widths, np.ones(count, bool))
        self._arrays = arrays

    def columns(self, positions: Iterable[int], rows: Indices) -> Iterator[pa.Array]:
        return (take(self._arrays[position], rows) for position in positions)

    def rows(self, rows: Indices) -> list[list[str]]:
        columns = (take(array, rows).to_pylist() for array in self._arrays)
        return [*map(list, zip(*columns, strict=True))]


def float_texts(numbers: Array) -> pa.Array:
    """Return the shortest text of each float: "" for NaN, and plain digits for a whole number."""
    is_whole = (np.abs(numbers) < _ROUNDED_FROM[64]) & (np.floor(numbers) == numbers)
    texts = replace(_cast(numbers), is_whole, _cast(numbers[is_whole].astype(np.int64)))
    is_absent = np.isnan(numbers)
    return replace(texts, is_absent, repeated("", int(is_absent.sum())))


def repeated(text: str, count: int) -> pa.Array:
    return take(text_array([text]), np.zeros(count, np.int64))


def _cast(numbers: Array) -> pa.Array:
    kind, buffers = pa.from_numpy_dtype(numbers.dtype), [None, pa.py_buffer(numbers)]
    return pa.Array.from_buffers(kind, len(numbers), buffers).cast(TEXT)


def _as_id(text: str, kind: pa.DataType) -> str:
    """Spell a stored float or decimal as an ID, marking it `Rounded` if digits may be lost."""
    if not _STORED_NUMBER.fullmatch(text):
        return text
    number, is_float = Decimal(text), pa.types.is_floating(kind)
    if number != int(number):
        return text[:-1] if _PADDED.fullmatch(text) and (is_float or kind.scale == 3) else text
    rounded = is_float and abs(number) >= _ROUNDED_FROM[kind.bit_width]
    return Rounded(int(number)) if rounded else str(int(number))
