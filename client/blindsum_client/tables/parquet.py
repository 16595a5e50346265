"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from blindsum.errors import InputError
from blindsum_client.tables import limits
from blindsum_client.tables.form import Form
from blindsum_client.tables.numerals import AMBIGUOUS
from blindsum_client.tables.table import Batch, Table, batch_rows


class ParquetTable(Table):
    def __init__(self, path: Path, form: Form) -> None:
        self._path = path
        with self._open() as file:
            limits.check_rows(path, file.metadata.num_rows)
            super().__init__(form, file.schema_arrow.names)

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        names = [self.header[position] for position in positions]
        with self._open() as file:
            for batch in file.iter_batches(batch_rows(len(names)), columns=[*dict.fromkeys(names)]):
                yield [_texts(batch.column(batch.schema.names.index(name))) for name in names]

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._path.open("rb") as source:
            try:
                yield pq.ParquetFile(source)
            except (pa.ArrowException, OSError, UnicodeError):
                raise InputError(
                    f"{self._path} is a damaged or encrypted Parquet file. Export it again."
                ) from None


def _texts(column: pa.Array) -> list[str]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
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
        return [cell.decode(errors="replace") if cell else "" for cell in converted.to_pylist()]
    return [f"<{column.type}>"] * len(column)
