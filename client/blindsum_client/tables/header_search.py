"""Judging which of a table's first rows is its header, when its form is being settled.

Column names are not private, so a row of data must never pass for them. The first line that is
wide enough is the header, unless it has the shape of a title or an upper header row, and the one
below it has words over columns of numbers.
"""

import re
import statistics
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from blindsum.errors import InputError
from blindsum_client.tables.cells import MISSING_MARKERS, cell_key
from blindsum_client.tables.form import FormOptions, NotATableError
from blindsum_client.tables.numerals import read_number
from blindsum_client.tables.table import span

HEAD_ROWS = 100
# Cells that look like data, yet are usual in a header. Na is sodium.
_ALSO_NAMES = ("", "#", "%", "Na", "missing", "Missing")

# For each column that is looked for, the keys of the names that it may have.
Wanted: TypeAlias = Sequence[Collection[str]]


class HeadRow(NamedTuple):
    """One of a table's first rows that hold anything."""

    line: int  # Where it starts, from 1.
    lines: int
    cells: list[str]


def find_header(
    path: Path, rows: Sequence[HeadRow], options: FormOptions, wanted: Wanted
) -> HeadRow | None:
    """None if `options` names the columns, and the file does not.

    `wanted` helps only where the file and the names have one owner. A site never gives it.
    """
    if options.header_line is not None:
        for row in rows:
            if row.line == options.header_line:
                return row
        raise InputError(
            f"--header-line {options.header_line} is empty in {path}, or is not among its first "
            f"{HEAD_ROWS} rows. Give the number of the line that names the columns."
        )
    if options.columns is not None:
        names = {*map(cell_key, options.columns)} - {""}
        return next((it for it in rows[:1] if {*map(cell_key, it.cells)} - {""} == names), None)
    if not rows:
        raise NotATableError(f"{path} is empty. A table needs at least a line of column names.")
    named = max(rows, key=lambda row: matches(row.cells, wanted))
    if matches(named.cells, wanted) > len(wanted) / 2 and span(named.cells) >= _width(rows) - 1:
        return named
    at = _by_shape(path, rows)
    if is_data(rows[at].cells) or _recurs(rows, at):
        raise NotATableError(
            f"{path} seems to have no header: line {rows[at].line} reads like data. Name all its "
            "columns, in order, with --columns A,B,... If that line does name them, give "
            f"--header-line {rows[at].line}."
        )
    return rows[at]


def matches(cells: Sequence[str], wanted: Wanted) -> int:
    keys = set(map(cell_key, cells))
    return sum(not keys.isdisjoint(names) for names in wanted)


def is_data(cells: Sequence[str]) -> bool:
    """Over a third are numbers, other than the 0, 1, 2 or the years that can name columns."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in filled if read_number(cell)]
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    counting = len(whole) == len(numbers) > 1 and whole == [*range(whole[0], whole[0] + len(whole))]
    return len(numbers) > len(filled) / 3 and not counting


def all_words(cells: Sequence[str]) -> bool:
    """Whether a line has none of the numbers, dates and missing markers that give data away."""
    keys = [cell_key(cell) for cell in cells if cell.strip() not in _ALSO_NAMES]
    return all(key not in MISSING_MARKERS and any(map(str.isalpha, key)) for key in keys)


def _width(rows: Sequence[HeadRow]) -> int:
    """Of a typical row of data."""
    return statistics.median_high(span(row.cells) for row in rows[len(rows) // 2 :])


def _by_shape(path: Path, rows: Sequence[HeadRow]) -> int:
    width = _width(rows)
    least = max(width // 2 + 1, min(width, 2))
    widest = max(span(row.cells) for row in rows[:5])
    least = max(least, min(widest, 2))
    wide = [at for at, row in enumerate(rows) if span(row.cells) >= least]
    chosen = wide[0]
    for above, below in pairwise(wide):
        if not _may_stand_above(rows[above].cells, span(rows[below].cells)):
            break
        if _names_numbers(rows, below):
            chosen = below
        elif not _may_stand_above(rows[below].cells, width):
            if _could_name(rows[below].cells) and not _shares_a_value(rows, below):
                raise InputError(
                    f"Line {rows[chosen].line} or line {rows[below].line} of {path} could be its "
                    "header. Say which, with --header-line."
                )
            break
        elif is_data(rows[below].cells):
            break
    return chosen


def _may_stand_above(cells: Sequence[str], width: int) -> bool:
    """Whether a line looks like what stands above a header: a title, groups, or X1 X2 X3."""
    keys = [cell_key(cell) for cell in cells[: span(cells)]]
    while keys and not keys[0]:  # An index column has no name.
        del keys[0]
    stems = {re.sub(r"\d+$", "", key) for key in keys}
    return (
        span(cells) < width
        or "" in keys
        or len(set(keys)) < len(keys)
        or len(stems) <= (len(keys) + 1) / 2
        or (len(keys) == 2 and not all_words(keys))
    )


def _could_name(cells: Sequence[str]) -> bool:
    keys = [key for key in map(cell_key, cells) if key]
    return all_words(cells) and len(set(keys)) == len(keys) >= span(cells) - 1


def _names_numbers(rows: Sequence[HeadRow], at: int) -> bool:
    """Whether a row is all distinct words, with some over columns that hold only numbers."""
    if not _could_name(rows[at].cells):
        return False
    for position, name in enumerate(rows[at].cells):
        below = [key for key in _column(rows, at, position) if key not in MISSING_MARKERS]
        if name.strip() and below and sum(not all_words([key]) for key in below) > 0.9 * len(below):
            return True
    return False


def _recurs(rows: Sequence[HeadRow], at: int) -> bool:
    """Whether so many of a row's cells turn up again in their own columns that it is data."""
    repeated = _repeated(rows, at)
    return sum(repeated) >= len(repeated) / 3 and not _names_numbers(rows, at)


def _shares_a_value(rows: Sequence[HeadRow], at: int) -> bool:
    return any(_repeated(rows, at))


def _repeated(rows: Sequence[HeadRow], at: int) -> list[bool]:
    keys = enumerate(map(cell_key, rows[at].cells))
    return [key in _column(rows, at, position) for position, key in keys if key]


def _column(rows: Sequence[HeadRow], at: int, position: int) -> list[str]:
    """The keys below one cell, apart from those in repeats of its whole row."""
    below = (row.cells for row in rows[at + 1 :] if row.cells != rows[at].cells)
    return [cell_key(cells[position]) for cells in below if position < len(cells)]
