"""What every format is turned into: a header, and batches of cells as text."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.labels import label_notes
from blindsum_common.text import count_of

_BATCH_CELLS = 200_000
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
        self.empty_at_end = 0  # The empty rows below the last one with anything in it.
        self.emptied: list[int] = []  # The data rows whose cells could not be placed.
        self.remarks: list[str] = []  # From the settling of its form.
        self.digest = b""  # A hash of its cells, if there is no file to hash.
        self._ends_with_totals = False
        self._count = 0

    @abstractmethod
    def columns(self, positions: Sequence[int]) -> Iterator[Batch]:
        """Yield the data rows in file order, in batches of the columns at `positions`.

        The batches are of any size, and their cells may still be in Arrow arrays.
        """

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        """Yield the same cells as lists, in batches of one size, so that samples do not vary."""
        size = self._batch_rows(positions)
        waiting: list[list[str]] = [[] for _ in positions]
        for batch in self.columns(positions):
            for cells, more in zip(waiting, batch, strict=True):
                cells += more
            full = len(waiting[0]) // size * size
            for start in range(0, full, size):
                yield [cells[start : start + size] for cells in waiting]
            waiting = [cells[full:] for cells in waiting]
        if any(waiting):
            yield waiting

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
        return [*self.remarks, *label_notes(self.form), *notes]

    def _batch_rows(self, positions: Sequence[int]) -> int:
        return batch_rows(len(self.header))

    def _note(self, kind: Oddity, line: int, rows: int = 1) -> None:
        self.oddities[kind] += rows
        self.first_lines[kind] = min(line, self.first_lines.get(kind, line))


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
