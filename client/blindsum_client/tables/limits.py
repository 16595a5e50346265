"""How large a table may be. It is held in memory whole."""

from pathlib import Path

from blindsum.errors import InputError

MAX_BYTES = 1 << 30
MAX_ROWS = 20_000_000
MAX_VALUES = 250_000_000
MAX_SHEET_CELLS = 50_000_000


def check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB, uncompressed. "
            "Export fewer rows, or only the columns that the job needs."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_VALUES:
        raise InputError(
            f"{path} is over the limit of {MAX_ROWS:,} rows, or of {MAX_VALUES:,} values in the "
            "columns that are read. Export fewer rows, or use fewer columns."
        )


def check_sheet(path: Path, rows: int, columns: int) -> None:
    if rows * columns > MAX_SHEET_CELLS:
        raise InputError(
            f"A sheet of {path} spans {rows:,} rows and {columns:,} columns, over the limit of "
            f"{MAX_SHEET_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
        )
