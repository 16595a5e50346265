"""Excel workbooks."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from blindsum.errors import InputError
from blindsum_client.tables import limits
from blindsum_client.tables.header import (
    HEAD_LINES,
    Line,
    Wanted,
    choose_header,
    exposed,
    header_candidates,
    is_header,
    quoted,
)
from blindsum_client.tables.table import NATIVE, RowTable, span

_FILLED_CELL = re.compile(rb"<(?:\w+:)?c\s[^<>]*?\br=.([A-Za-z]{1,7})([0-9]{1,10})[^<>]*(?<!/)>")
# A cell may leave its place unsaid, and is then in the row around it.
_ROW_OF_UNPLACED = re.compile(
    rb"<(?:\w+:)?row\s[^<>]*?\br=.([0-9]{1,10})[^<>]*>\s*<(?:\w+:)?c\b(?![^<>]*\br=)[^<>]*>"
)


class SheetTable(RowTable):
    def __init__(self, sheet: CalamineSheet, start: int, header: Sequence[str]) -> None:
        super().__init__(header)
        self._sheet, self._start = sheet, start

    def _rows(self) -> Iterator[tuple[str, list[str]]]:
        for cells in islice(_cells(self._sheet), self._start, None):
            yield NATIVE, cells


@dataclass(frozen=True)
class _Choice:
    sheet: CalamineSheet
    header: Line
    matches: int


def open_workbook(path: Path, wanted: Wanted, columns: Sequence[str] | None) -> SheetTable:
    """The first visible sheet with the most of the wanted columns."""
    best: _Choice | None = None
    rivals: list[str] = []
    headers: list[list[str]] = []
    try:
        _check_size(path)
        for sheet in _sheets(path):
            candidates = _candidates(sheet, columns)
            headers += exposed(candidates)
            if header := choose_header(candidates, wanted):
                choice = _Choice(sheet, header, header.matches(wanted))
                if best is None or choice.matches > best.matches:
                    best, rivals = choice, []
                elif choice.matches == best.matches:
                    rivals.append(sheet.name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InputError(
            f"{path} is a damaged or password-protected workbook. Save it again as xlsx or CSV."
        ) from None
    if best is None:
        raise InputError(f"{path} is empty. A table needs at least a row of column names.")
    table = SheetTable(best.sheet, best.header.end, best.header.cells)
    table.headers = headers
    if rivals:
        table.notes.append(
            f"Only sheet {quoted(best.sheet.name)} was read, though {quoted(rivals[0])} would fit "
            "too. Put all the rows on one sheet."
        )
    return table


def _sheets(path: Path) -> Iterator[CalamineSheet]:
    # Given a path, the library would go by its extension.
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        for entry in book.sheets_metadata:
            if (entry.typ, entry.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                yield book.get_sheet_by_name(entry.name)


def _candidates(sheet: CalamineSheet, columns: Sequence[str] | None) -> list[Line]:
    lines = ([Line(c, NATIVE, end)] for end, c in enumerate(_cells(sheet), 1) if span(c))
    if columns is None:
        return list(header_candidates(islice(lines, HEAD_LINES)))
    return [
        first if is_header(first.cells, columns) else Line(list(columns), NATIVE, 0)
        for (first,) in islice(lines, 1)
    ]


def _cells(sheet: CalamineSheet) -> Iterator[list[str]]:
    if sheet.end is None:
        return
    width = sheet.end[1] + 1
    for row in _values(sheet):
        # The library drops leading columns that no row uses; positions must not depend on that.
        yield [""] * (width - len(row)) + [
            str(value).removesuffix(".0") if isinstance(value, float) else str(value)
            for value in row
        ]


def _values(sheet: CalamineSheet) -> Iterator[Sequence[object]]:
    """A date beyond the calendar costs its own row, since no row may cause an error."""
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
            raise InputError(
                f"{path} is a zip archive or a spreadsheet other than xlsx. "
                "Unpack it, or save it as xlsx or CSV."
            )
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
