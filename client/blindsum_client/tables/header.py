"""Finding the header among a table's first lines, and the job's columns in it.

The names of missing columns go back to whoever wrote the job. If any line could be the header,
a job with a column named "Jane Doe" would ask whether she is in the table. So the lines that may
be the header are fixed from their shape, without the job, and its names only choose among them.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from blindsum.errors import InputError
from blindsum.text import listing, nearest, printable
from blindsum_client.tables.cells import MISSING_MARKERS, cell_key
from blindsum_client.tables.column import shorten
from blindsum_client.tables.numerals import readings
from blindsum_client.tables.table import NATIVE, span

HEAD_LINES = 100
_SHOWN = 10
# Cells that look like data, yet are usual in a header. Na is sodium.
_ALSO_NAMES = ("", "#", "%", "Na", "missing", "Missing")

# For each column that is looked for, the keys of the names that it may have.
Wanted: TypeAlias = Sequence[Collection[str]]


class MissingColumnsError(InputError):
    """`columns` holds the job's own words and may leave the site. The message may not."""

    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = list(columns)


@dataclass(frozen=True)
class Line:
    """One way to cut a line into cells. `end` is where the next line starts."""

    cells: list[str]
    separator: str
    end: int

    def matches(self, wanted: Wanted) -> int:
        keys = set(map(cell_key, self.cells))
        return sum(not keys.isdisjoint(names) for names in wanted)


def choose_header(candidates: Iterable[Line], wanted: Wanted) -> Line | None:
    return max(
        candidates,
        key=lambda line: (line.matches(wanted), line.separator != " ", span(line.cells)),
        default=None,
    )


def header_candidates(lines: Iterable[Sequence[Line]]) -> Iterator[Line]:
    """Given each way to cut each of the first lines that hold anything."""
    widest, more_may_follow = 0, False
    for cuts in lines:
        cells = max(cuts, key=lambda cut: (cut.separator != " ", span(cut.cells))).cells
        width = span(cells)
        under_titles = widest <= 1 and width > widest
        if under_titles or (_all_words(cells) and (more_may_follow or width > widest)):
            yield from cuts
        if width > widest:
            widest, more_may_follow = width, width > 1 and _provisional(cells[:width])
        elif width == widest > 2 and not _all_words(cells):
            return  # the data have begun
        else:
            more_may_follow = more_may_follow and width < min(widest, 3)


def exposed(candidates: Sequence[Line]) -> list[list[str]]:
    """The lines whose cells a job can guess at, for the table's owner to look over."""
    cut = [line for line in candidates if line.separator != " "]
    lines = cut if any(span(line.cells) > 1 for line in cut) else candidates
    least = min(max((span(line.cells) for line in lines), default=0), 2)
    return [line.cells for line in lines if span(line.cells) >= least]


def is_data(cells: Sequence[str]) -> bool:
    """Over a third are numbers, other than the 0, 1, 2 or the years that can name columns."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in filled if readings(cell, NATIVE)]
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    counting = len(whole) == len(numbers) > 1 and whole == [*range(whole[0], whole[0] + len(whole))]
    return len(numbers) > len(filled) / 3 and not counting


def _all_words(cells: Sequence[str]) -> bool:
    """Whether a line has none of the numbers, dates and missing markers that give data away."""
    keys = [cell_key(cell) for cell in cells if cell.strip() not in _ALSO_NAMES]
    return all(key not in MISSING_MARKERS and any(map(str.isalpha, key)) for key in keys)


def _provisional(cells: Sequence[str]) -> bool:
    """Whether a line looks like what stands above a header: groups, X1 X2 X3, or sentences."""
    keys = [cell_key(cell) for cell in cells]
    stems = [re.sub(r"\d+$", "", key) for key in keys]
    return (
        "" in keys
        or len(set(keys)) < len(keys)
        or len(set(stems)) <= (len(keys) + 1) / 2
        or sum(" " in key for key in keys) >= len(keys) / 2
        or (len(keys) == 2 and not _all_words(keys))
    )


def is_header(cells: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether a file said to have no header starts with those very names, in any order."""
    return set(map(cell_key, cells)) - {""} == set(map(cell_key, columns)) - {""}


def locate(
    path: Path, header: Sequence[str], names: Sequence[str], *, named_by_user: bool
) -> list[int]:
    """The position of each name in the header."""
    positions: dict[str, list[int]] = {}
    # A first row of data names nothing, or a job could ask what it holds.
    for position, cell in enumerate(header if named_by_user or not is_data(header) else []):
        positions.setdefault(cell_key(cell), []).append(position)
    absent = [name for name in dict.fromkeys(names) if cell_key(name) not in positions]
    if absent:
        raise MissingColumnsError(_explain(path, header, names, absent, named_by_user), absent)
    for name in names:
        first, *others = positions[cell_key(name)]
        if others:
            raise InputError(
                f"{path} has more than one column named {quoted(name)} (columns {first + 1} and "
                f"{others[0] + 1}; case and spaces do not count). Rename or remove one."
            )
    return [positions[cell_key(name)][0] for name in names]


def _explain(
    path: Path, header: Sequence[str], names: Sequence[str], absent: list[str], named_by_user: bool
) -> str:
    taken = set(map(cell_key, names))
    found = [shorten(cell) for cell in header if cell.strip()]
    spare = [cell.strip() for cell in header if cell.strip() and cell_key(cell) not in taken]
    shown = []
    for name in absent[:_SHOWN]:
        guess = nearest(name, spare)
        shown.append(quoted(name) + (f" (is it {quoted(guess)}?)" if guess else ""))
    problem = f"has no column{'s' * (len(absent) > 1)} {listing(shown + absent[_SHOWN:], _SHOWN)}."
    if named_by_user:
        return f"{path}, as --columns names it, {problem} Correct --columns or the job."
    if is_data(header):
        return (
            f"{path} {problem} It seems to have no header: "
            "name all its columns, in order, with --columns A,B,..."
        )
    return (
        f"{path} {problem} Its header reads "
        f"{listing([*map(quoted, found)], _SHOWN)}. Make the names agree. "
        "If the real header is further down, delete the lines above it; if there is none, "
        "name the columns with --columns A,B,..."
    )


def quoted(text: str) -> str:
    return f"'{printable(text)}'"
