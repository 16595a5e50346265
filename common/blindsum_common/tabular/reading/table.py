"""What every format is turned into: a header, and batches of cells as text."""

import re
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import Form
from blindsum_common.text import count_of

_BATCH_CELLS = 200_000
_FIRST_ROWS, _LAST_ROWS = 2, 100
TOTAL_WORDS = (
    "(?:grand |sub[- ]?|sous[- ]|del|eind)?tota(?:l[est]?|les|al|ux|is|li)"
    "(?: g[eé]n[eé]ral| geral| generale| complessivo)?|(?:zwischen|gesamt|teil|end)?summe"
    "|(?:ins)?gesamt|(?:gesamt|teil)ergebnis|(?:del|väli)?summa|sum|somm[ae]|soma|suma|i alt"
    "|yhteensä|razem|ogółem|celkem|(?:mezi)?součet|spolu|összesen|ukupno|skupaj|jumlah"
    "|(?:genel |ara )?toplam|tổng cộng|итого?|всего|сумма|всього|разом|общо|σύνολο"
    "|المجموع|الإجمالي|סה.כ|कुल|รวม|[合小総總总][計计]|총계|합계|소계"
).casefold()
TOTAL = re.compile(rf"\W*(?:{TOTAL_WORDS})(?: ?\(.*\))?\W*")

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
    RAGGED = (
        "Fewer cells than column names in {rows}, first on line {line}. The last cells count as "
        "empty. If others are lacking, correct the file or give --skip-bad-rows."
    )
    PADDED = (
        "An empty cell follows the last column in only {rows}, first on line {line}. If a cell "
        "there holds the separator, put it in quotes."
    )
    DITTO = (
        "A cell is a lone quote in {rows}, first on line {line}, and counts as empty. If it means "
        "ditto, fill in the value."
    )
    NOT_DATA = "Left out {rows} of units, totals or notes, first on line {line}."
    REORDERED = "Line {line} has the column names in another order, which is not followed."
    MULTILINE = ""


class Table(ABC):
    """A table in any format: its header, its rows in batches, and what was irregular in them."""

    def __init__(self, form: Form, header: Sequence[str]) -> None:
        self.form = form
        self.header = list(header)  # As the file has it now.
        # These are complete once the table has been read, and are only for its owner to see.
        self.oddities: Counter[Oddity] = Counter()
        self.first_lines: dict[Oddity, int] = {}
        self.gaps: list[int] = []  # For each row that was left out, the data rows above it.
        self.emptied: list[int] = []  # The data rows whose cells could not be placed.
        self.remarks: list[str] = []  # From the settling of its form.
        self._ends_with_totals = False
        self._count = 0

    @abstractmethod
    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        """Yield the data rows in file order, in batches of the columns at `positions`."""

    def as_stored(self, position: int, cells: Sequence[str]) -> Sequence[str]:
        """Return a column's cells as IDs: a stored number as its plain digits, or `Rounded`."""
        return cells

    def line_of(self, position: int, text: str) -> int | None:
        """Return the line on which a column first has this cell, if the format has lines."""
        return None

    @property
    def notes(self) -> list[str]:
        """Sentences that tell the table's owner what was irregular in the last reading."""
        notes = [
            kind.value.format(rows=count_of(count, "row"), line=self.first_lines[kind])
            for kind, count in self.oddities.items()
            if kind.value and not (kind is Oddity.PADDED and count >= self._count / 2)
        ]
        if self._ends_with_totals:
            notes.append("The last row looks like totals, but was read as data. Delete it.")
        return [*self.remarks, *notes]

    def _note(self, kind: Oddity, line: int) -> None:
        self.oddities[kind] += 1
        self.first_lines.setdefault(kind, line)


class RowTable(Table):
    """A table that is stored row by row, so that rows can be empty, ragged or headers again."""

    def __init__(self, form: Form, header: Sequence[str]) -> None:
        super().__init__(form, header)
        self.first_rows: list[list[str]] = []
        self.last_rows: deque[list[str]] = deque(maxlen=_LAST_ROWS)

    @abstractmethod
    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The line number and the cells of each row below the header."""

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        limit = batch_rows(len(self.header))
        rows: list[list[str]] = []
        self.oddities.clear()
        self.first_lines.clear()
        self.last_rows.clear()
        self.first_rows = []
        self.gaps = []
        self.emptied = []
        self._count = 0
        for cells in self._records():
            if len(rows) == limit:
                yield list(zip(*rows, strict=True))
                rows = []
            if self._count < _FIRST_ROWS:
                self.first_rows.append(cells)
            self._count += 1
            self.last_rows.append(cells)
            rows.append([cells[position] for position in positions])
        if rows:
            yield list(zip(*rows, strict=True))
            label = next(filter(None, map(cell_key, self.last_rows[-1])), "")
            self._ends_with_totals = TOTAL.fullmatch(label) is not None

    def line_of(self, position: int, text: str) -> int | None:
        places = (line for line, cells in self._rows() if cells[position : position + 1] == [text])
        return next(places, None)

    def _records(self) -> Iterator[list[str]]:
        """The rows of data, each as wide as the header."""
        width, named = len(self.header), span(self.header)
        keys = [cell_key(name) for name in self.header[:named]]
        # To spot a repeated header cheaply, first look for the longest word of the longest name.
        probe = max(range(named), key=lambda position: len(keys[position]))
        word = max(self.header[probe].casefold().split(), key=len, default="")
        names = {name.strip() for name in self.header} - {""}
        not_data = {*map(tuple, self.form.not_data)}
        starts = {cells[0] for cells in not_data if cells}
        labels = {*self.form.total_labels}
        labelled = {position for position, _ in labels}
        empty = 0
        for line, cells in self._rows():
            if not (start := cells[0].strip() if cells else "") and not "".join(cells).strip():
                empty += 1
                continue
            if empty:  # Empty rows count as gaps only if another row follows them.
                self.gaps += [self._count] * empty
                empty = 0
            if (start in starts and tuple(trimmed(cells)) in not_data) or (
                labels
                and any((at, "".join(cells[at : at + 1]).strip()) in labels for at in labelled)
            ):
                self._note(Oddity.NOT_DATA, line)
                self.gaps.append(self._count)
                continue
            if len(cells) != width:
                cells = self._fitted(line, cells, named)
            if word in cells[probe].casefold() and list(map(cell_key, cells[:named])) == keys:
                self.gaps.append(self._count)
                continue
            if start in names and names == {*map(str.strip, cells)} - {""}:
                self._note(Oddity.REORDERED, line)
            yield cells

    def _fitted(self, line: int, cells: list[str], named: int) -> list[str]:
        """Pad a row to the header's width, emptying it if its cells may be in the wrong columns."""
        width = len(self.header)
        if span(cells) > width:
            self._note(Oddity.LONG, line)
            cells = []
        elif len(cells) > width:
            self._note(Oddity.PADDED, line)
        elif len(cells) < named:
            self._note(Oddity.RAGGED if self.form.ragged else Oddity.SHORT, line)
            cells = cells if self.form.ragged else []
        if not cells:
            self.emptied.append(self._count)
        return cells + [""] * (width - len(cells))


def batch_rows(width: int) -> int:
    """Return how many rows of this width make a batch."""
    return max(100, _BATCH_CELLS // max(width, 1))


def trimmed(cells: Sequence[str]) -> list[str]:
    """Return the cells stripped of spaces, without the empty ones at the end."""
    return [cell.strip() for cell in cells[: span(cells)]]


def span(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that holds anything."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count
