"""How large a table may be. It is held in memory whole."""

from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.settings.columns import MAX_ROWS

MAX_BYTES = 1 << 30
MAX_VALUES = 250_000_000
MAX_SHEET_CELLS = 50_000_000
MAX_QUERY_SECONDS = 600.0


def check_bytes(path: Path | str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB, uncompressed. "
            "Export fewer rows, or only the columns that the job needs."
        )


def check_rows(path: Path | str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Export fewer.")


def check_shape(path: Path, rows: int, columns: int, max_values: float) -> None:
    check_rows(path, rows)
    if rows * columns > max_values:
        raise InputError(
            f"{path} is over the limit of {max_values:,} values in the columns that are read. "
            "Export fewer rows, or use fewer columns."
        )


def allow(rows: int, columns: int) -> bool:
    return rows <= MAX_ROWS and rows * columns <= MAX_VALUES


def most_columns(rows: int) -> int:
    """Return how many columns a job may read of a table with this many rows.

    The limit is a power of two, so that it reveals little about the number of rows.
    """
    return 1 << (max(MAX_VALUES // max(rows, 1), 1).bit_length() - 1)


def check_sheet(path: Path, rows: int, columns: int) -> None:
    if rows * columns > MAX_SHEET_CELLS:
        raise InputError(
            f"A sheet of {path} spans {rows:,} rows and {columns:,} columns, over the limit of "
            f"{MAX_SHEET_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
        )
