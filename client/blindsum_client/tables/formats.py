"""Opening a table in whichever format its first bytes show."""

import gzip
import zlib
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path

from blindsum.errors import InputError
from blindsum.text import decode
from blindsum_client.tables import limits
from blindsum_client.tables.cells import cell_key
from blindsum_client.tables.delimited import open_delimited
from blindsum_client.tables.header import Wanted
from blindsum_client.tables.table import Table
from blindsum_client.tables.workbook import open_workbook

_GZIP, _ZIP, _PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"PAR1"
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old (xls) or password-protected Excel file",
    b"%PDF-": "a PDF document",
    b"SQLite format 3": "an SQLite database",
    b"$FL2@(#)": "an SPSS file",
    b"<stata_dta>": "a Stata file",
    b"ARROW1\x00": "an Arrow file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_REMEDY = "Give a CSV or TSV file (which may be gzipped), a Parquet file or an xlsx workbook."


def open_table(path: Path, wanted: Wanted, columns: Sequence[str] | None = None) -> Table:
    """The table in a file. `wanted` picks the header, and `columns` stands in for one."""
    if columns is not None and not any(map(cell_key, columns)):
        raise InputError("--columns names no column. List them in order, as in --columns age,sex.")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a device, not a file. {_REMEDY}")
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(_PARQUET) and not start[4:5].isalnum() and start[4:5] not in b",;\t|":
            # pyarrow is slow to import, and most tables do without it.
            from blindsum_client.tables.parquet import ParquetTable

            return ParquetTable(path)
        limits.check_bytes(path, path.stat().st_size)
        if start.startswith(_ZIP):
            return open_workbook(path, wanted, columns)
        for magic, kind in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InputError(f"{path} is {kind}. {_REMEDY}")
        with gzip.open(path) if start.startswith(_GZIP) else path.open("rb") as source:
            text = decode(_read(path, source), path)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{path} is a damaged or incomplete gzip file. Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from None
    return open_delimited(path, text, wanted, columns)


def _read(path: Path, source: BufferedIOBase) -> bytes:
    chunks, size = [], 0
    while chunk := source.read(1 << 22):
        size += len(chunk)
        limits.check_bytes(path, size)
        chunks.append(chunk)
    return b"".join(chunks)
