"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from blindsum.errors import InputError
from blindsum_client.tables import limits
from blindsum_client.tables.table import NATIVE, Batch, Table, batch_rows


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            super().__init__(file.schema_arrow.names)

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        names = [self.header[position] for position in positions]
        distinct = list(dict.fromkeys(names))
        with self._open() as file:
            limits.check_shape(self._path, file.metadata.num_rows, len(names))
            # Only the chosen columns count. They are measured as they are read, because asking for
            # a damaged column's metadata makes pyarrow abort the process.
            large, size = _stored_size(file.metadata) > limits.MAX_BYTES, 0
            for batch in file.iter_batches(batch_rows(len(names)), columns=distinct):
                if large:
                    size += batch.nbytes
                    limits.check_bytes(self._path, size)
                yield Batch(NATIVE, [_texts(batch.column(name)) for name in names])

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._path.open("rb") as source:
            try:
                yield pq.ParquetFile(source)
            except (pa.ArrowException, OSError, UnicodeError):
                raise InputError(
                    f"{self._path} is a damaged or encrypted Parquet file. Export it again."
                ) from None


def _stored_size(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(group.total_byte_size for group in groups)


def _texts(column: pa.Array) -> list[str]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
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
