"""What every format is turned into: a header, and batches of cells as text."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

from blindsum.text import count_of
from blindsum_client.tables.cells import cell_key
from blindsum_client.tables.form import Form

_BATCH_CELLS = 200_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?|合計")

# The chosen columns of some consecutive rows.
Batch: TypeAlias = Sequence[Sequence[str]]


class Oddity(Enum):
    """What can be irregular about one row. Each value is a note for the table's owner."""

    LONG = "More cells than column names in {rows}, first on line {line}. None of those is used."
    SHORT = "Fewer cells than column names in {rows}, first on line {line}. None of those is used."
    OPEN_QUOTE = (
        "A quote is not closed in {rows}, first on line {line}. Each such line was read as a row "
        "of its own."
    )
    STRAY_QUOTE = "Text follows a closing quote in {rows}, first on line {line}."
    # These are as the form allows.
    RAGGED = "ragged"
    MULTILINE = "multiline"
    DITTO = "ditto"


class Table(ABC):
    def __init__(self, form: Form, header: Sequence[str]) -> None:
        self.form = form
        self.header = list(header)  # As the file has it now.
        # These are complete once it has been read, and are for its owner's eyes.
        self.oddities: Counter[Oddity] = Counter()
        self.first_lines: dict[Oddity, int] = {}
        self._ends_with_totals = False

    @abstractmethod
    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        """The data rows, in file order."""

    @property
    def notes(self) -> list[str]:
        notes = [
            kind.value.format(rows=count_of(count, "row"), line=self.first_lines[kind])
            for kind, count in self.oddities.items()
            if "{rows}" in kind.value
        ]
        if self._ends_with_totals:
            notes.append("The last row looks like totals, but was read as data. Delete it.")
        return notes

    def _note(self, kind: Oddity, line: int) -> None:
        self.oddities[kind] += 1
        self.first_lines.setdefault(kind, line)


class RowTable(Table):
    """A table that is stored row by row, so that rows can be empty, ragged or headers again."""

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells of each row below the header."""

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        width, named = len(self.header), span(self.header)
        keys = [cell_key(name) for name in self.header[:named]]
        probe = max(range(named), key=lambda position: len(keys[position]))
        word = max(self.header[probe].casefold().split(), key=len, default="")
        limit = batch_rows(width)
        rows: list[list[str]] = []
        last: list[str] = []
        self.oddities.clear()
        for line, cells in self._rows():
            if not (cells and cells[0].strip()) and not "".join(cells).strip():
                continue
            if len(cells) != width:
                cells = self._fitted(line, cells, named)
            if word in cells[probe].casefold() and list(map(cell_key, cells[:named])) == keys:
                continue
            if len(rows) == limit:
                yield list(zip(*rows, strict=True))
                rows = []
            last = cells
            rows.append([cells[position] for position in positions])
        if rows:
            yield list(zip(*rows, strict=True))
        self._ends_with_totals = bool(_TOTAL.fullmatch(next(filter(None, map(cell_key, last)), "")))

    def _fitted(self, line: int, cells: list[str], named: int) -> list[str]:
        """A row whose cells may be under the wrong names keeps its place, and loses its values."""
        width = len(self.header)
        if span(cells) > width:
            self._note(Oddity.LONG, line)
            cells = []
        elif len(cells) < named:
            self._note(Oddity.RAGGED if self.form.ragged else Oddity.SHORT, line)
            cells = cells if self.form.ragged else []
        return cells + [""] * (width - len(cells))


def batch_rows(width: int) -> int:
    return max(100, _BATCH_CELLS // max(width, 1))


def span(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that holds anything."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count
