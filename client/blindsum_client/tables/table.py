"""What every format is turned into: a header, and batches of cells as text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blindsum.text import count_of
from blindsum_client.tables.cells import cell_key

# Formats that store numbers as numbers are turned into text as a comma-separated file has it.
NATIVE = ","
_BATCH_CELLS = 200_000
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?|合計")


class Batch(NamedTuple):
    """The chosen columns of some consecutive rows, and the separator that they were cut at."""

    separator: str
    columns: Sequence[Sequence[str]]


class Table(ABC):
    def __init__(self, header: Sequence[str]) -> None:
        self.header = list(header)
        # Each line that some job's names could have chosen as the header.
        self.headers = [self.header]
        # Doubts about the file's layout, for its owner's eyes. Complete once it has been read.
        self.notes: list[str] = []

    @abstractmethod
    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        """The data rows, once, in file order."""


class RowTable(Table):
    """A table that is stored row by row, so that rows can be empty, ragged or headers again."""

    @abstractmethod
    def _rows(self) -> Iterator[tuple[str, list[str]]]:
        """The separator and the cells of each row below the header."""

    def read(self, positions: Sequence[int]) -> Iterator[Batch]:
        width, named = len(self.header), span(self.header)
        keys = [cell_key(name) for name in self.header[:named]]
        probe = max(range(named), key=lambda position: len(keys[position]))
        word = max(self.header[probe].casefold().split(), key=len, default="")
        limit = batch_rows(width)
        rows: list[list[str]] = []
        last: list[str] = []
        current, total, short, long = NATIVE, 0, 0, 0
        for separator, cells in self._rows():
            if not (cells and cells[0].strip()) and not "".join(cells).strip():
                continue
            if len(cells) < width:
                short += len(cells) < named
                cells += [""] * (width - len(cells))
            elif len(cells) > width:
                long += span(cells) > width
            if word in cells[probe].casefold() and list(map(cell_key, cells[:named])) == keys:
                continue
            if rows and (separator != current or len(rows) == limit):
                yield Batch(current, list(zip(*rows, strict=True)))
                rows = []
            current, last = separator, cells
            total += 1
            rows.append([cells[position] for position in positions])
        if rows:
            yield Batch(current, list(zip(*rows, strict=True)))
        if _TOTAL.fullmatch(next(filter(None, map(cell_key, last)), "")):
            self.notes.append("The last row looks like totals, but was read as data. Delete it.")
        if long:
            self.notes.append(
                f"More cells than the {width} column names in {count_of(long, 'row')}. If a "
                "cell holds the separator, the cells after it are misplaced: put it in quotes."
            )
        if short > total / 2:
            self.notes.append(
                f"Fewer cells than the {named} column names in {count_of(short, 'row')}. "
                "Check that the names line up with the columns."
            )


def batch_rows(width: int) -> int:
    return max(100, _BATCH_CELLS // max(width, 1))


def span(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that holds anything."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count
