"""Tables that are stored row by row, so that rows can be empty, ragged or headers again.

`RowTable._data_row` has the rules, and judges one row at a time. Most rows never come to it: a few
tests on whole columns show that it would let them pass, and their cells stay in Arrow arrays.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from blindsum_common.arrays import Array, Indices
from blindsum_common.tabular.reading.arrow import Cells, are_among, stripped, take, text_array
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.table import TOTAL, Batch, Oddity, Table, span, trimmed

_BLOCK_CELLS = 400_000
_FIRST_ROWS, _LAST_ROWS = 2, 100
# Tells which of a column's cells pass.
_Test: TypeAlias = Callable[[pa.Array], Array]


class Block(ABC):
    """Consecutive rows as a file has them. Its methods take the places of some, in order."""

    def __init__(self, lines: Indices, widths: Indices, is_regular: Array) -> None:
        self.lines = lines  # The line on which each row starts.
        self.widths = widths  # Each regular row's number of cells. Any surplus ones are empty.
        self.is_regular = is_regular  # Which rows `columns` can give the cells of.

    @abstractmethod
    def columns(self, positions: Iterable[int], rows: Indices) -> Iterator[pa.Array]:
        """The cells at each position in one or more regular rows, with "" where one is short."""

    @abstractmethod
    def rows(self, rows: Indices) -> list[list[str]]:
        """All the cells of each of these rows."""


class RowTable(Table):
    """A table whose rows need not all be data."""

    def __init__(self, form: Form, header: Sequence[str]) -> None:
        super().__init__(form, header)
        self.first_rows: list[list[str]] = []
        self.last_rows: deque[list[str]] = deque(maxlen=_LAST_ROWS)
        self._empty_rows: list[int] = []  # As in `gaps`, until it is known that a row follows.

    @abstractmethod
    def _blocks(self) -> Iterator[Block]:
        """The rows below the header, up to `block_rows` at a time."""

    def columns(self, positions: Sequence[int]) -> Iterator[Batch]:
        self.oddities.clear()
        self.first_lines.clear()
        self.last_rows.clear()
        self.first_rows, self.gaps, self.emptied, self._empty_rows = [], [], [], []
        self._count = 0
        margins = _Margins(self.header, self.form)
        for block in self._blocks():
            usual = self._usual_rows(block, margins)
            others = self._other_rows(block, usual, margins)
            rows = np.append(usual, np.array([*others], np.int64))
            order = np.argsort(rows, kind="stable")
            self._remember_ends(block, rows[order], others)
            if len(usual):
                arrays = zip(positions, block.columns(positions, usual), strict=True)
                yield [_merged(array, at, others, order) for at, array in arrays]
            elif others:
                yield [[cells[at] for cells in others.values()] for at in positions]
        self.gaps += [above for above in self._empty_rows if above < self._count]
        self.empty_at_end = self._empty_rows.count(self._count)
        for kind in sorted(self.oddities, key=self.first_lines.__getitem__):
            self.oddities[kind] = self.oddities.pop(kind)  # This puts the notes in file order.
        if self.last_rows:
            label = next(filter(None, map(cell_key, self.last_rows[-1])), "")
            self._ends_with_totals = TOTAL.fullmatch(label) is not None

    def check_size(self, path: Path, columns: int) -> None:
        """Raise InputError if so many of the table's columns are past the limits.

        This is much quicker than reading them. A sheet has been checked as it was opened.
        """

    def line_of(self, position: int, text: str) -> int | None:
        for block in self._blocks():
            rows = block.rows(np.arange(len(block.lines)))
            for line, cells in zip(block.lines.tolist(), rows, strict=True):
                if cells[position : position + 1] == [text]:
                    return int(line)
        return None

    def _usual_rows(self, block: Block, margins: "_Margins") -> Indices:
        """Return the rows that are data for certain, and note the short and long ones of those."""
        is_short = block.widths < margins.named
        is_usual = block.is_regular & (~is_short | self.form.ragged)
        is_usual[margins.suspects(block, np.flatnonzero(is_usual))] = False
        is_long = block.widths > len(self.header)
        for kind, is_odd in (Oddity.RAGGED, is_short), (Oddity.PADDED, is_long):
            if len(lines := block.lines[is_usual & is_odd]):
                self._note(kind, int(lines[0]), len(lines))
        return np.flatnonzero(is_usual)

    def _other_rows(
        self, block: Block, usual: Indices, margins: "_Margins"
    ) -> dict[int, list[str]]:
        """Judge the rest one by one, and return the cells of those that are data, by place."""
        rows = np.delete(np.arange(len(block.lines)), usual)
        data = {}
        count = self._count  # Of the data rows above the block, less those left out of it.
        lines = block.lines[rows].tolist()
        for row, line, cells in zip(rows.tolist(), lines, block.rows(rows), strict=True):
            self._count = count + row
            if (fitted := self._data_row(line, cells, margins)) is None:
                count -= 1
            else:
                data[row] = fitted
        self._count = count + len(block.lines)
        return data

    def _data_row(self, line: int, cells: list[str], margins: "_Margins") -> list[str] | None:
        """Return a row as wide as the header, or None if it is not data."""
        if not any(map(str.strip, cells)):
            self._empty_rows.append(self._count)
            return None
        self.gaps += self._empty_rows
        self._empty_rows.clear()
        start = cells[0].strip()
        if margins.is_listed(cells):
            self._note(Oddity.NOT_DATA, line)
            self.gaps.append(self._count)
            return None
        if len(cells) != len(self.header):
            cells = self._fitted(line, cells, margins.named)
        if margins.is_header(cells):
            self.gaps.append(self._count)
            return None
        if start in margins.names and margins.names == {*map(str.strip, cells)} - {""}:
            self._note(Oddity.REORDERED, line)
        return cells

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

    def _remember_ends(self, block: Block, rows: Indices, others: dict[int, list[str]]) -> None:
        """Add a block's data rows to `first_rows` and `last_rows`. A row in both is one object."""
        first, last = rows[: _FIRST_ROWS - len(self.first_rows)], rows[-_LAST_ROWS:]
        ends = sorted({*first.tolist(), *last.tolist()})
        padded = {
            row: others.get(row) or cells + [""] * (len(self.header) - len(cells))
            for row, cells in zip(ends, block.rows(np.array(ends, np.int64)), strict=True)
        }
        self.first_rows += [padded[row] for row in first.tolist()]
        self.last_rows += [padded[row] for row in last.tolist()]


class _Margins:
    """Recognises what is not data: the rows that the form lists, and repeats of the header."""

    def __init__(self, header: Sequence[str], form: Form) -> None:
        self.named = span(header)
        self.names = {name.strip() for name in header} - {""}
        self._width = len(header)
        self._keys = [cell_key(name) for name in header[: self.named]]
        # To spot a repeated header cheaply, first look for the longest word of the longest name.
        self._probe = max(range(self.named), key=lambda position: len(self._keys[position]))
        self._word = max(header[self._probe].casefold().split(), key=len, default="")
        self._not_data = {*map(tuple, form.not_data)}
        self._starts = {cells[0] for cells in self._not_data if cells}
        self._labels: dict[int, set[str]] = {}
        for position, label in form.total_labels:
            self._labels.setdefault(position, set()).add(label)
        # An empty row, a listed row and a header in another order have no other cells than these.
        self._texts = {"", *self.names}.union(*self._not_data)

    def is_listed(self, cells: Sequence[str]) -> bool:
        """Whether the form lists a row as units, totals or notes."""
        if cells[0].strip() in self._starts and tuple(trimmed(cells)) in self._not_data:
            return True
        return any("".join(cells[at : at + 1]).strip() in it for at, it in self._labels.items())

    def is_header(self, cells: Sequence[str]) -> bool:
        if self._word not in cells[self._probe].casefold():
            return False
        return [*map(cell_key, cells[: self.named])] == self._keys

    def suspects(self, block: Block, rows: Indices) -> Indices:
        """Return those of some regular rows that may be empty, listed, or a header in any order."""
        is_known = _among(self._texts)
        found = [_passing(block, rows, ((at, is_known) for at in range(self._width)))]
        found += [_passing(block, rows, [(at, _among(it))]) for at, it in self._labels.items()]
        worded = _passing(block, rows, [(self._probe, _holding(self._word))])
        found.append(_passing(block, worded, enumerate(map(_named, self._keys))))
        return np.concatenate(found)


def block_rows(width: int) -> int:
    """Return how many rows of this width are worked on at once."""
    return min(max(_BLOCK_CELLS // max(width, 1), 1000), 50_000)


def _among(texts: set[str]) -> _Test:
    return lambda cells: are_among(stripped(cells), texts)


def _holding(word: str) -> _Test:
    return lambda cells: Cells(cells).test(lambda cell: word in cell.casefold())


def _named(key: str) -> _Test:
    return lambda cells: Cells(cells).test(lambda cell: cell_key(cell) == key)


def _passing(block: Block, rows: Indices, tests: Iterable[tuple[int, _Test]]) -> Indices:
    """Return the rows whose cells pass all the tests, each of which is for one position."""
    for position, test in tests:
        if not len(rows):
            break
        (cells,) = block.columns([position], rows)
        rows = rows[test(cells)]
    return rows


def _merged(usual: pa.Array, position: int, others: dict[int, list[str]], order: Indices) -> Cells:
    """Return one column of a block, with the cells of the other rows among the usual ones."""
    if not others:
        return Cells(usual)
    rest = text_array(cells[position] for cells in others.values())
    return Cells(take(pa.concat_arrays([usual, rest]), order))
