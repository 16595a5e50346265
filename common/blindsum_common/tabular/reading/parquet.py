"""Reading Parquet files as tables of text cells."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from blindsum_common.arrays import Indices
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.arrow import TEXT, Cells, take, text_array
from blindsum_common.tabular.reading.cells import Rounded
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.numerals import AMBIGUOUS
from blindsum_common.tabular.reading.row_table import Block, RowTable, block_rows
from blindsum_common.tabular.reading.table import Batch, batch_rows

_PADDED = re.compile(f"{AMBIGUOUS}0")
# By a float's width in bits: from here on, two whole numbers can be stored as one.
_ROUNDED_FROM = {16: 2**11, 32: 2**24, 64: 2**53}


class ParquetTable(RowTable):
    """A table in a Parquet file. Unless the form leaves rows out, only wanted columns are read."""

    def __init__(self, path: Path, form: Form) -> None:
        self._path = path
        with self._open() as file:
            self._stored_rows = file.metadata.num_rows
            limits.check_rows(path, self._stored_rows)
            super().__init__(form, file.schema_arrow.names)
            self._types = file.schema_arrow.types

    def columns(self, positions: Sequence[int]) -> Iterator[Batch]:
        if self.form.whole_rows:
            return super().columns(positions)
        return ([*map(Cells, arrays)] for arrays in self._arrays(positions))

    def check_size(self, path: Path, columns: int) -> None:
        limits.check_shape(path, self._stored_rows, columns, limits.MAX_VALUES)

    def as_stored(self, position: int, cells: Sequence[str]) -> Sequence[str]:
        kind = self._types[position]
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return [_as_id(cell, kind) for cell in cells] if _is_fractional(kind) else cells

    def line_of(self, position: int, text: str) -> int | None:
        return None

    def _batch_rows(self, positions: Sequence[int]) -> int:
        return batch_rows(len(self.header if self.form.whole_rows else positions))

    def _blocks(self) -> Iterator[Block]:
        line = 1
        for arrays in self._arrays(range(len(self.header))):
            yield _Columns(line, arrays)
            line += len(arrays[0])

    def _arrays(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.header[position] for position in positions]
        with self._open() as file:
            for batch in file.iter_batches(block_rows(len(names)), columns=[*dict.fromkeys(names)]):
                found = batch.schema.names
                yield [_texts(batch.column(found.index(name))) for name in names]

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._path.open("rb") as source:
            try:
                yield pq.ParquetFile(source)
            except (pa.ArrowException, OSError, UnicodeError):
                raise InputError(
                    f"{self._path} is a damaged or encrypted Parquet file. Export it again."
                ) from None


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


def _texts(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.UuidType):
        cells = column.storage.to_pylist()
        return text_array(str(uuid.UUID(bytes=cell)) if cell else "" for cell in cells)
    if column.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(
        column.type
    ):
        return text_array(_bytes_text(cell) if cell else "" for cell in column.to_pylist())
    if _is_fractional(column.type):
        # A stored number gets a fourth decimal, if with three it could be read as thousands.
        column = pc.replace_substring_regex(column.cast(pa.string()), f"^{AMBIGUOUS}$", r"\00")
    # By way of bytes, so that one cell of invalid UTF-8 is an unknown value and not an error.
    for steps in ([pa.large_binary()], [pa.large_string(), pa.large_binary()]):
        try:
            converted = column
            for step in steps:
                converted = converted.cast(step)
        except pa.ArrowNotImplementedError:
            continue
        return _decoded(converted)
    valid = column.is_valid().to_pylist()
    return text_array(f"<{column.type}>" if is_valid else "" for is_valid in valid)


def _decoded(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(TEXT).fill_null(text_array([""])[0])
    except pa.ArrowInvalid:
        return text_array((cell or b"").decode(errors="replace") for cell in cells.to_pylist())


def _is_fractional(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _bytes_text(cell: bytes) -> str:
    """Return a binary cell as text if it is printable, else as a UUID or in hexadecimal."""
    text = cell.decode(errors="replace")
    letters = "".join(text.rstrip("\0").split())
    if "\ufffd" not in text and letters.isprintable() and text[0] != "\0":
        return text
    return str(uuid.UUID(bytes=cell)) if len(cell) == 16 else cell.hex()


def _as_id(text: str, kind: pa.DataType) -> str:
    """Spell a stored float or decimal as an ID, marking it `Rounded` if digits may be lost."""
    if not text or not (number := Decimal(text)).is_finite():
        return text
    is_float = pa.types.is_floating(kind)
    if number != int(number):
        return text[:-1] if _PADDED.fullmatch(text) and (is_float or kind.scale == 3) else text
    rounded = is_float and abs(number) >= _ROUNDED_FROM[kind.bit_width]
    return Rounded(int(number)) if rounded else str(int(number))
