"""Choosing a workbook's sheet, when its form is being settled."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

from python_calamine import CalamineSheet

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import FormOptions, NotATableError
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.table import span
from blindsum_common.tabular.reading.workbook import cells_of, read_sheets
from blindsum_common.tabular.settling.header_search import (
    HEAD_ROWS,
    HeadRow,
    Wanted,
    find_header,
    matches,
)
from blindsum_common.text import listing, nearest

_SHOWN, _COVER_LINES = 8, 5


class _Candidate(NamedTuple):
    """A sheet that may hold the table, and what its first rows showed."""

    sheet: CalamineSheet
    header: HeadRow | None
    names: list[str]
    has_rows: bool  # A cover sheet or a note has one column, or nothing under its first line.
    is_long: bool
    width: int
    problem: InputError | None  # Why no header was found.


def choose_sheet(
    path: Path, options: FormOptions, wanted: Wanted
) -> tuple[CalamineSheet, HeadRow | None, list[str]]:
    """Return the sheet that holds the table, its header, and a note on any sheets not read.

    A cover sheet gets no note. Raises InputError if several sheets could hold the table.
    """
    names = []
    sheets: list[_Candidate] = []
    for sheet in read_sheets(path):
        names.append(sheet.name)
        is_eligible = options.sheet is None or cell_key(options.sheet) == cell_key(sheet.name)
        if is_eligible and (candidate := _examined(path, sheet, options, wanted)):
            sheets.append(candidate)
    if options.sheet is not None and cell_key(options.sheet) not in map(cell_key, names):
        guess = nearest(options.sheet, names)
        hint = f"Is it {quoted(guess)}?" if guess else f"It has {_listed(names)}."
        raise InputError(f"{path} has no visible sheet {options.sheet!r}. {hint}")

    def rank(found: _Candidate) -> tuple[int, bool]:
        return matches(found.names, wanted), found.has_rows

    problems = [it.problem for it in sheets if it.problem]
    best = max((it for it in sheets if not it.problem), key=rank, default=None)
    if best is None or (problems and rank(best) == (0, False)):
        raise problems[0] if problems else NotATableError(f"{path} is empty.")
    others = [it for it in sheets if it is not best]
    rivals = [
        it
        for it in others
        if (not it.problem and rank(it) == rank(best)) or _is_rival(it, best, bool(rank(best)[0]))
    ]
    if rivals:
        raise InputError(
            f"{path} has a table on each of the sheets "
            f"{_listed([it.sheet.name for it in [best, *rivals]])}. Choose one with "
            "--sheet NAME, or put all the rows on one sheet."
        )
    others = [it for it in others if it.has_rows or it.is_long or rank(it)[0]]
    if not others:
        return best.sheet, best.header, []
    note = (
        f"Only the sheet {quoted(best.sheet.name)} is read, and not "
        f"{_listed([it.sheet.name for it in others])}. To confirm or change that, give --sheet."
    )
    return best.sheet, best.header, [note]


def _examined(
    path: Path, sheet: CalamineSheet, options: FormOptions, wanted: Wanted
) -> _Candidate | None:
    filled = (HeadRow(n, 1, cells) for n, cells in enumerate(cells_of(sheet), 1) if span(cells))
    if not (rows := list(islice(filled, HEAD_ROWS))):
        return None
    has_rows = sum(span(row.cells) > 1 for row in rows) > 1
    is_long = len(rows) > _COVER_LINES
    width = max(span(row.cells) for row in rows)
    try:
        header = find_header(path, rows, options, wanted)
    except InputError as error:
        return _Candidate(sheet, None, [], has_rows, is_long, width, error)
    names = header.cells if header else [*(options.columns or ())]
    return _Candidate(sheet, header, names, has_rows, is_long, width, None)


def _is_rival(other: _Candidate, best: _Candidate, has_wanted: bool) -> bool:
    """Whether a sheet may hold the table itself, or more of its rows."""
    if other.problem:
        continues = other.has_rows and other.width == best.width > 2
        return continues or (other.sheet.height > best.sheet.height and not has_wanted)
    names = {*map(cell_key, best.names)} - {""}
    return other.has_rows and len(names & {*map(cell_key, other.names)}) > len(names) / 2


def _listed(names: list[str]) -> str:
    return listing([*map(quoted, names)], _SHOWN)
