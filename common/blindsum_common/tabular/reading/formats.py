"""Opening a table by its form, and telling a file's format from its first bytes."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.delimited.table import DelimitedTable
from blindsum_common.tabular.reading.delimited.text import Text
from blindsum_common.tabular.reading.form import STATISTICS_FORMATS, Form, Format, NotATableError
from blindsum_common.tabular.reading.row_table import RowTable
from blindsum_common.tabular.reading.typed.parts import is_parquet, parts_of
from blindsum_common.tabular.reading.typed.queries import is_query_file

_GZIP = b"\x1f\x8b"
_SAS = bytes(12) + b"\xc2\xea\x81"
_STARTS: dict[Format, bytes] = {
    "workbook": rb"PK\x03\x04",
    "database": rb"SQLite format 3\0",
    "sas7bdat": _SAS + rb"\x60",
    "xpt": rb"HEADER RECORD\*{7}LIB",
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "sav": rb"\$FL[23]@\(#\)",
    "por": rb".{40}ASCII SPSS PORT FILE|(?:[\r\n]*[^\r\n]){456}SPSSPORT",
}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old (xls) or password-protected Excel file",
    b"%PDF-": "a PDF document",
    _SAS + b"\x63": "a SAS catalogue, which is read with the .sas7bdat file beside it",
    b"**COMPRESSED**": "a SAS CPORT file, which only SAS reads",
    b"\x1c\0\0\0\0\0\0\0ENCRYPTED": "an encrypted SPSS file",
    b"ARROW1\x00": "an Arrow file",
    b"\x93NUMPY": "a NumPy file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
REMEDY = "Give a CSV or TSV file (gzipped or not), or a Parquet, xlsx, SAS, Stata or SPSS file."


def open_table(path: Path, form: Form) -> RowTable:
    """Open the table in a file as its form says. Nothing is inferred from its rows."""
    if form.format == "delimited":
        return DelimitedTable(Text(read_bytes(path), form.encoding, form.line_end), form)
    # The libraries of the other formats take time to import, and most tables do without them.
    if form.format == "parquet":
        from blindsum_common.tabular.reading.typed.parquet import ParquetTable

        return ParquetTable(path, form)
    if form.format in STATISTICS_FORMATS:
        from blindsum_common.tabular.reading.typed.statistics import StatisticsTable

        return StatisticsTable(path, form)
    if form.format == "database":
        from blindsum_common.tabular.reading.typed.database import QueryTable

        return QueryTable(form)
    from blindsum_common.tabular.reading.workbook import SheetTable, read_sheets

    for sheet in read_sheets(path, only=form.sheet):
        return SheetTable(sheet, form)
    raise InputError(f"{path} no longer has the sheet {form.sheet!r}.")


def format_of(path: Path) -> Format:
    """Tell a file's format from its first bytes. Raises NotATableError for an unsupported one."""
    with reading(path):
        if path.is_dir():
            parts_of(path)  # Raises NotATableError for any other folder.
            return "parquet"
        if path.exists() and not path.is_file():
            raise NotATableError(f"{path} is a device, not a file. {REMEDY}")
        if is_query_file(path):
            return "database"
        with path.open("rb") as file:
            start = file.read(512)
    if is_parquet(start):
        return "parquet"
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise NotATableError(f"{path} is {kind}. {REMEDY}")
    found = (kind for kind, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL))
    return next(found, "delimited")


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
