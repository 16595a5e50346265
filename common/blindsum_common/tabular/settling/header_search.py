"""Judging which of a table's first rows is its header, when its form is being settled.

Column names are not private, so a row of data must never pass for them. The first line that is
wide enough is the header, unless it has the shape of a title or an upper header row, and the one
below it has words over columns of numbers. Where two lines could be it, the owner is asked.
"""

import re
import statistics
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.form import FormOptions, NotATableError
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.table import span
from blindsum_common.tabular.settling.margins import is_units

HEAD_ROWS = 100
_RIVAL_ROWS, _JUDGED_COLUMNS = 20, 200
# Cells that look like data, yet are usual in a header. Na is sodium.
_ALSO_NAMES = ("", "#", "%", "Na", "missing", "Missing")
_NON_ANSWERS = {"unknown", "unk", "refused", "declined", "pending", "not done", "not known", "n.d."}
_key = lru_cache(1 << 15)(cell_key)
_YEARS = range(1900, 2101)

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
    """Return the header row, or None if `options` names the columns and the file does not.

    `wanted` helps only where the file and the names have one owner. A site never gives it. Raises
    InputError if there is no header, or if two lines could be it.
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
    if _reads_like_data(rows, at):
        raise NotATableError(
            f"{path} seems to have no header: line {rows[at].line} reads like data. Name all its "
            "columns, in order, with --columns A,B,... If that line does name them, give "
            f"--header-line {rows[at].line}."
        )
    if (rival := _rival(rows, at)) is not None:
        raise _ambiguity_error(path, rows[at], rows[rival])
    return rows[at]


def matches(cells: Sequence[str], wanted: Wanted) -> int:
    """Count the wanted columns that a row's cells name."""
    keys = set(map(cell_key, cells))
    return sum(not keys.isdisjoint(names) for names in wanted)


def is_data(cells: Sequence[str]) -> bool:
    """Whether over a third of a row's filled cells are numbers.

    Consecutive whole numbers do not count, since 0, 1, 2 or years can name columns.
    """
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
    """Return the number of cells in a typical row of data."""
    return statistics.median_high(span(row.cells) for row in rows[len(rows) // 2 :])


def _by_shape(path: Path, rows: Sequence[HeadRow]) -> int:
    """Return the index of the row that is shaped like the header, passing over titles above it."""
    width = _width(rows)
    least = max(width // 2 + 1, min(width, 2))
    widest = max(span(row.cells) for row in rows[:5])
    least = max(least, min(widest, 2))
    wide = [at for at, row in enumerate(rows) if span(row.cells) >= least]
    chosen = wide[0]
    for above, below in pairwise(wide):
        upper, cells = rows[above].cells, rows[below].cells
        if not (_may_stand_above(upper, max(span(cells), width)) or _is_prose(upper, cells)):
            break
        is_title = span(rows[chosen].cells) < width
        if is_units(cells, _numeric(rows, below)) and not is_title:
            break
        if _names_numbers(rows, below) and not _shares_a_value(rows, below):
            # One word among numbers can as well be an answer, under a header like Q1, Q2, Q3.
            alone = len(_named_numbers(rows, below)) < 2 and _could_name(rows[chosen].cells)
            if alone and not (is_title or _is_prose(rows[chosen].cells, cells)):
                raise _ambiguity_error(path, rows[chosen], rows[below])
            chosen = below
        elif not _may_stand_above(cells, width):
            if _could_name(cells) and not _shares_a_value(rows, below):
                raise _ambiguity_error(path, rows[chosen], rows[below])
            break
        elif is_data(cells) and not (is_title and span(cells) < width):
            break
    return chosen


def _rival(rows: Sequence[HeadRow], at: int) -> int | None:
    """Return the index of a later row that has words over the columns of numbers, like a header."""
    names = {*map(cell_key, rows[at].cells)}
    for other in range(at + 1, min(at + _RIVAL_ROWS, len(rows) - 3)):
        cells, above = rows[other].cells, rows[other - 1]
        if not _could_name(cells) or {*map(cell_key, cells)} == names:
            continue
        numeric = _numeric(rows, other)
        stands_out = other == at + 1 or rows[other].line > above.line + above.lines
        named = len(_named_numbers(rows, other))
        fits = named >= max(len(numeric) - 1, 1 if stands_out else 2)
        if fits and not is_units(cells, numeric) and not _shares_a_value(rows, other):
            return other
    return None


def _ambiguity_error(path: Path, first: HeadRow, second: HeadRow) -> InputError:
    return InputError(
        f"Line {first.line} or line {second.line} of {path} could be its header. Say which, with "
        "--header-line."
    )


def _reads_like_data(rows: Sequence[HeadRow], at: int) -> bool:
    cells, numeric, columns = rows[at].cells, _numeric(rows, at), _columns(rows, at)
    numbers = {place: it.value for place, it in enumerate(map(read_number, cells)) if it}
    values = [*numbers.values()]
    counts = len(values) > 2 and values == [values[0] + step for step in range(len(values))]
    below = (
        read_number(key) for place, keys in enumerate(columns) if place in numbers for key in keys
    )
    years = all(it in _YEARS for it in values) and not any(it.value in _YEARS for it in below if it)
    if counts or (years and len(values) > 1):
        return _recurs(rows, at)
    alike = any(
        place in numbers or _has_shape_of(cells[place], columns[place]) for place in numeric
    )
    return is_data(cells) or _recurs(rows, at) or (alike and not _named_numbers(rows, at))


def _has_shape_of(cell: str, column: Sequence[str]) -> bool:
    """Whether a cell has digits in the same pattern as one below it, as a date has over dates."""
    own, *below = (re.sub(r"\d+", "0", key) for key in (cell_key(cell), *column))
    return "0" in own and own in below


def _is_prose(cells: Sequence[str], below: Sequence[str]) -> bool:
    """Whether a line is a comment, or has a space after each comma where the next has none."""
    spaced, plain = ([cell.startswith(" ") for cell in row[1:]] for row in (cells, below))
    return cells[0].startswith(("# ", "##")) or (all(spaced) and not any(plain))


def _may_stand_above(cells: Sequence[str], width: int) -> bool:
    """Whether a line looks like what stands above a header: a title, groups, or X1 X2 X3."""
    keys = [cell_key(cell) for cell in cells[: span(cells)]]
    while keys and not keys[0]:  # An index column has no name.
        del keys[0]
    stems = {re.sub(r"\d+$", "", key) for key in keys}
    return (
        span(cells) < width
        or cells[0].startswith(("# ", "##"))
        or "" in keys
        or len(set(keys)) < len(keys)
        or len(stems) <= (len(keys) + 1) / 2
        or (len(keys) == 2 and not all_words(keys))
    )


def _could_name(cells: Sequence[str]) -> bool:
    keys = [key for key in map(cell_key, cells) if key]
    distinct = len(set(keys)) == len(keys) >= span(cells) - 1
    return distinct and all_words(cells) and _NON_ANSWERS.isdisjoint(keys)


def _names_numbers(rows: Sequence[HeadRow], at: int) -> bool:
    """Whether a row is all distinct words, with some over columns that hold only numbers."""
    return _could_name(rows[at].cells) and bool(_named_numbers(rows, at))


def _named_numbers(rows: Sequence[HeadRow], at: int) -> list[int]:
    """The columns of numbers or dates over which a row has a word."""
    cells = rows[at].cells
    return [it for it in _numeric(rows, at) if cells[it].strip() and all_words([cells[it]])]


def _numeric(rows: Sequence[HeadRow], at: int) -> list[int]:
    """Return the positions of the columns that hold numbers or dates below a row."""
    found = []
    for position, column in enumerate(_columns(rows, at)):
        below = [key for key in column if key not in MISSING_MARKERS]
        words = sum(any(map(str.isalpha, key)) for key in below)
        if words < len(below) / 5:
            found.append(position)
    return found


def _recurs(rows: Sequence[HeadRow], at: int) -> bool:
    """Whether so many of a row's cells turn up again in their own columns that it is data."""
    repeated = _repeated(rows, at)
    return sum(repeated) >= len(repeated) / 3 and not _names_numbers(rows, at)


def _shares_a_value(rows: Sequence[HeadRow], at: int) -> bool:
    return any(_repeated(rows, at))


def _repeated(rows: Sequence[HeadRow], at: int) -> list[bool]:
    """Return, for each filled cell of a row, whether it occurs again below in its column."""
    pairs = zip(map(_key, rows[at].cells), _columns(rows, at), strict=False)
    return [key in column for key, column in pairs if key]


def _columns(rows: Sequence[HeadRow], at: int) -> list[list[str]]:
    """Return the normalised cells below a row, by column, without repeats of the row itself."""
    own = rows[at].cells
    names = {*own}
    below = [it.cells for it in rows[at + 1 :] if not _is_repeat(it.cells, own, names)]
    return [
        [_key(cells[position]) for cells in below if position < len(cells)]
        for position in range(min(len(own), _JUDGED_COLUMNS))
    ]


def _is_repeat(cells: list[str], own: list[str], names: set[str]) -> bool:
    return cells == own or (len(names) == len(own) and {*cells} == names)
