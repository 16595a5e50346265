"""Reading a Parquet file, or a folder of Parquet parts, as a table of text cells."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.arrow import TEXT, as_numpy, text_array
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.numerals import AMBIGUOUS
from blindsum_common.tabular.reading.row_table import block_rows
from blindsum_common.tabular.reading.typed.parts import Part, parts_of
from blindsum_common.tabular.reading.typed.table import TypedTable, float_texts, repeated


class ParquetTable(TypedTable):
    """The rows of each part in turn. Columns match by name, and each part has its own types."""

    def __init__(self, path: Path, form: Form) -> None:
        self._is_folder = path.is_dir()
        self._parts = parts_of(path) if self._is_folder else [Part(path, {})]
        self._stored_rows = 0
        header: list[str] | None = None
        fractional: dict[int, pa.DataType] = {}
        for part in self._parts:
            with _open(part.path) as file:
                self._stored_rows += file.metadata.num_rows
                schema = file.schema_arrow
                names = [*schema.names, *(key for key in part.keys if key not in schema.names)]
            limits.check_rows(path, self._stored_rows)
            header = names if header is None else header
            if odd := sorted({*names} ^ {*header}):
                raise InputError(
                    f"Only one of {self._parts[0].path} and {part.path} has the column "
                    f"{quoted(odd[0])}. Give all parts the same columns, or name one file."
                )
            for name, kind in zip(names, schema.types, strict=False):
                kind = kind.value_type if pa.types.is_dictionary(kind) else kind
                if _is_fractional(kind):  # The narrowest type is the first to lose an ID's digits.
                    at = header.index(name)
                    fractional[at] = min(fractional.get(at, kind), kind, key=_float_bits)
        super().__init__(form, header or [], fractional)

    def check_size(self, path: Path, columns: int) -> None:
        limits.check_shape(path, self._stored_rows, columns, limits.MAX_VALUES)

    def _arrays(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.header[position] for position in positions]
        for part in self._parts:
            with _open(part.path) as file:
                stored = {*file.schema_arrow.names}
                wanted = [name for name in dict.fromkeys(names) if name in stored]
                for batch in file.iter_batches(block_rows(len(names)), columns=wanted):
                    found = batch.schema.names
                    yield [
                        _texts(batch.column(found.index(name)), self._is_folder)
                        if name in stored
                        else repeated(part.keys[name], batch.num_rows)
                        for name in names
                    ]


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as source:
        try:
            yield pq.ParquetFile(source)
        except (pa.ArrowException, OSError, UnicodeError):
            raise InputError(
                f"{path} is a damaged or encrypted Parquet file. Export it again."
            ) from None


def _float_bits(kind: pa.DataType) -> float:
    return kind.bit_width if pa.types.is_floating(kind) else float("inf")


def _texts(column: pa.Array, in_parts: bool) -> pa.Array:
    """Return a column's cells. `in_parts`, an ID reads the same as a double and as an integer."""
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
        if in_parts and column.type == pa.float64():
            is_valid = as_numpy(column.is_valid(), np.bool_)
            column = float_texts(np.where(is_valid, as_numpy(column, np.float64), np.nan))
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
