"""Opening a table by its form, and telling a file's format from its first bytes."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.delimited.table import DelimitedTable
from blindsum_common.tabular.reading.delimited.text import Text
from blindsum_common.tabular.reading.form import Form, Format, NotATableError
from blindsum_common.tabular.reading.row_table import RowTable

_GZIP, _ZIP, _PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"PAR1"
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old (xls) or password-protected Excel file",
    b"%PDF-": "a PDF document",
    b"SQLite format 3": "an SQLite database",
    b"$FL2@(#)": "an SPSS file",
    b"<stata_dta>": "a Stata file",
    b"ARROW1\x00": "an Arrow file",
    b"\x93NUMPY": "a NumPy file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
REMEDY = "Give a CSV or TSV file (which may be gzipped), a Parquet file or an xlsx workbook."


def open_table(path: Path, form: Form) -> RowTable:
    """Open the table in a file as its form says. Nothing is inferred from its rows."""
    if form.format == "delimited":
        return DelimitedTable(Text(read_bytes(path), form.encoding, form.line_end), form)
    # The libraries of the other formats take time to import, and most tables do without them.
    if form.format == "parquet":
        from blindsum_common.tabular.reading.parquet import ParquetTable

        return ParquetTable(path, form)
    from blindsum_common.tabular.reading.workbook import SheetTable, read_sheets

    for sheet in read_sheets(path, only=form.sheet):
        return SheetTable(sheet, form)
    raise InputError(f"{path} no longer has the sheet {form.sheet!r}.")


def format_of(path: Path) -> Format:
    """Tell a file's format from its first bytes. Raises NotATableError for an unsupported one."""
    with reading(path):
        if path.exists() and not path.is_file():
            raise NotATableError(f"{path} is a folder or a device, not a file. {REMEDY}")
        with path.open("rb") as file:
            start = file.read(16)
    if start.startswith(_PARQUET) and not start[4:5].isalnum() and start[4:5] not in b",;\t|":
        return "parquet"
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise NotATableError(f"{path} is {kind}. {REMEDY}")
    return "workbook" if start.startswith(_ZIP) else "delimited"


def read_bytes(path: Path) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    chunks = []
    size = 0
    with reading(path), path.open("rb") as file:
        stored = path.stat().st_size
        limits.check_bytes(path, stored)
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        # A file that is not packed comes in one chunk, which need not be copied.
        while chunk := source.read(max(stored, 1 << 22)):
            size += len(chunk)
            limits.check_bytes(path, size)
            chunks.append(chunk)
    return b"".join(chunks)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or to unzip `path` into an InputError with a remedy."""
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{path} is a damaged or incomplete gzip file. Copy it again.") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from None
