"""Reading Excel workbooks as tables of text cells."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from blindsum_common.arrays import Indices
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import Rounded
from blindsum_common.tabular.reading.form import Form, NotATableError
from blindsum_common.tabular.reading.numerals import AMBIGUOUS
from blindsum_common.tabular.reading.row_table import Block, RowTable
from blindsum_common.tabular.reading.table import batch_rows

_AMBIGUOUS = re.compile(AMBIGUOUS)
_FILLED_CELL = re.compile(rb"<(?:\w+:)?c\s[^<>]*?\br=.([A-Za-z]{1,7})([0-9]{1,10})[^<>]*(?<!/)>")
# A cell may omit its reference, and then belongs to the row element around it.
_ROW_OF_UNPLACED = re.compile(
    rb"<(?:\w+:)?row\s[^<>]*?\br=.([0-9]{1,10})[^<>]*>\s*<(?:\w+:)?c\b(?![^<>]*\br=)[^<>]*>"
)


# Excel keeps 15 digits of a number, and turns the rest into zeros.
_ROUNDED_FROM = 1e15


class _Stored(str):
    """The text of a stored number, where that is not how it would be written as an ID."""


class SheetTable(RowTable):
    """A table on one sheet of a workbook."""

    def __init__(self, sheet: CalamineSheet, form: Form) -> None:
        self._sheet = sheet
        self._skipped = form.lines_above + form.header_lines
        header = form.columns
        if form.header_lines and not form.renamed:
            header = next(islice(cells_of(sheet), form.lines_above, None), [])
        super().__init__(form, header)

    def as_stored(self, position: int, cells: Sequence[str]) -> Sequence[str]:
        return [_as_id(float(cell)) if isinstance(cell, _Stored) else cell for cell in cells]

    def _blocks(self) -> Iterator[Block]:
        rows = islice(cells_of(self._sheet), self._skipped, None)
        line = self._skipped + 1
        while some := [*islice(rows, batch_rows(len(self.header)))]:
            yield _SheetRows(line, some)
            line += len(some)


class _SheetRows(Block):
    """Rows of a sheet. None counts as regular, since an array would lose which are `_Stored`."""

    def __init__(self, first_line: int, rows: list[list[str]]) -> None:
        widths = np.array([*map(len, rows)])
        super().__init__(first_line + np.arange(len(rows)), widths, np.zeros(len(rows), bool))
        self._rows = rows

    def columns(self, positions: Iterable[int], rows: Indices) -> Iterator[pa.Array]:
        raise TypeError("a sheet has no regular rows")

    def rows(self, rows: Indices) -> list[list[str]]:
        return [self._rows[row] for row in rows.tolist()]


def read_sheets(path: Path, only: str | None = None) -> Iterator[CalamineSheet]:
    """Yield the visible worksheets, or just the one named `only`."""
    try:
        _check_size(path)
        # Given a path, the library would go by its extension.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for entry in book.sheets_metadata:
                visible = entry.visible == SheetVisibleEnum.Visible
                wanted = visible if only is None else entry.name == only
                if wanted and entry.typ == SheetTypeEnum.WorkSheet:
                    yield book.get_sheet_by_name(entry.name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InputError(
            f"{path} is a damaged or password-protected workbook. Save it again as xlsx or CSV."
        ) from None


def cells_of(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Yield each row of a sheet as text, starting at column A."""
    if sheet.end is None:
        return
    width = sheet.end[1] + 1
    for row in _values(sheet):
        # The library drops leading columns that no row uses; positions must not depend on that.
        yield [""] * (width - len(row)) + [
            _number_text(value) if isinstance(value, float) else str(value) for value in row
        ]


def _number_text(value: float) -> str:
    """Return a stored number's text, with a fourth decimal if three could be read as thousands."""
    text = str(value).removesuffix(".0")
    if _AMBIGUOUS.fullmatch(text):
        return _Stored(f"{text}0")
    return _Stored(text) if abs(value) >= _ROUNDED_FROM else text


def _as_id(value: float) -> str:
    return Rounded(f"{value:.0f}") if abs(value) >= _ROUNDED_FROM else str(value)


def _values(sheet: CalamineSheet) -> Iterator[Sequence[object]]:
    """Yield a sheet's rows, replacing one that has a date out of range by an error cell.

    Under differential privacy, no single row may make the reading fail.
    """
    rows = sheet.iter_rows()
    while True:
        try:
            row: Sequence[object] = next(rows)
        except StopIteration:
            return
        except BaseException as error:
            # The class of the library's panics cannot be imported, and is not an Exception.
            if not isinstance(error, OverflowError) and type(error).__name__ != "PanicException":
                raise
            row = ["#VALUE!"]
        yield row


def _check_size(path: Path) -> None:
    """Refuse what would exhaust memory: a sheet is loaded as a full rectangle, however sparse."""
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise NotATableError(
                f"{path} is a zip archive or a spreadsheet other than xlsx. "
                "Unpack it, or save it as xlsx or CSV."
            )
        limits.check_bytes(path, path.stat().st_size)
        limits.check_bytes(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            if not name.lower().startswith("xl/worksheets/"):
                continue
            rows, columns, tail = 0, 0, b""
            with archive.open(name) as member:
                while chunk := member.read(1 << 20):
                    cells = _FILLED_CELL.findall(tail + chunk)
                    unplaced = _ROW_OF_UNPLACED.findall(tail + chunk)
                    tail = chunk[-1000:]
                    rows = max([rows, *map(int, {*unplaced, *(row for _, row in cells)})])
                    columns = max([columns, *map(_column_number, {column for column, _ in cells})])
                    limits.check_sheet(path, rows, columns)


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters.upper():
        number = number * 26 + letter - ord("A") + 1
    return number
