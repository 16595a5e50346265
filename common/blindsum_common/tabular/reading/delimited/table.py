"""A table in delimited text: which lines make a row, and what is wrong with their quotes."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from blindsum_common.arrays import Indices
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.delimited.quoting import Quotes, cut, record
from blindsum_common.tabular.reading.delimited.splitting import SplitLines
from blindsum_common.tabular.reading.delimited.text import Text
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.row_table import Block, RowTable, block_rows
from blindsum_common.tabular.reading.table import Oddity, span

# Where cells are longer than this on average, a block has fewer rows.
_BYTES_A_CELL = 12


class DelimitedTable(RowTable):
    """A table in delimited text."""

    def __init__(self, text: Text, form: Form) -> None:
        self._text = text
        self._skipped = form.lines_above + form.header_lines
        header = form.columns
        if form.header_lines and not form.renamed:
            own = "\n".join(islice(text.lines(), form.lines_above, self._skipped))
            header = cut(own, form.separator)[0]
            if form.row_names:
                header = ["", *header]
        super().__init__(form, header)
        self._named = span(header)

    def check_size(self, path: Path, columns: int) -> None:
        if limits.allow(self._text.count_lines(), columns):
            return
        rows = 0  # Lines may be blank, or part of a cell.
        for (cells,) in self.columns([0]):
            rows += len(cells)
            limits.check_shape(path, rows, columns, limits.MAX_VALUES)

    def _blocks(self) -> Iterator[Block]:
        separator, width = self.form.separator, len(self.header)
        rows, first_line = block_rows(width), 1
        # So many of a piece's first lines are spent, on the header or on an earlier row.
        spent = self._skipped
        for piece, end in self._text.pieces(rows, rows * width * _BYTES_A_CELL):
            lines = SplitLines(piece, separator, width)
            starts_row = np.arange(len(lines)) >= spent
            irregular = {}
            for index in np.flatnonzero(~lines.is_regular).tolist():
                if index < spent:
                    continue
                below = map(lines.line, range(index + 1, len(lines)))
                following = chain(below, self._text.lines(end))
                count, irregular[index] = self._row(
                    first_line + index, lines.line(index), following
                )
                spent = index + count
                starts_row[index + 1 : spent] = False
            yield _Lines(lines, separator, first_line, np.flatnonzero(starts_row), irregular)
            first_line += len(lines)
            spent = max(spent - len(lines), 0)

    def _row(self, number: int, line: str, following: Iterator[str]) -> tuple[int, list[str]]:
        """Read the row that starts on an irregular line. Returns its count of lines, and cells."""
        separator = self.form.separator
        count, cells, quotes = record(line, following, separator, self._is_record, len(self.header))
        if count > 1:
            self._note(Oddity.MULTILINE, number)
        elif quotes is Quotes.DITTO:
            self._note(Oddity.DITTO, number)
        elif quotes is not Quotes.SOUND:
            ditto = '"' in map(str.strip, line.split(separator))
            odd = Oddity.OPEN_QUOTE if quotes is Quotes.OPEN else Oddity.STRAY_QUOTE
            self._note(Oddity.DITTO if ditto and not self.form.multiline else odd, number)
        return count, cells

    def _is_record(self, lines: list[str]) -> bool:
        """Whether lines between two quotes are one row. Two stray quotes must not merge rows."""
        if not (self.form.multiline and self._is_row("\n".join(lines))):
            return False
        if self.form.rows_in_cells:
            return True
        first, *middle, last = map(self._is_row, lines)
        return not (first and last) and not any(middle)

    def _is_row(self, text: str) -> bool:
        cells = cut(text, self.form.separator)[0]
        return len(cells) >= self._named and span(cells) <= len(self.header)


class _Lines(Block):
    """The rows that start in one piece of text."""

    def __init__(
        self,
        lines: SplitLines,
        separator: str,
        first_line: int,
        starts: Indices,
        irregular: dict[int, list[str]],
    ) -> None:
        """`starts` has each row's first line in `lines`, and `irregular` the cells by that line."""
        super().__init__(first_line + starts, lines.widths[starts], lines.is_regular[starts])
        self._split = lines
        self._separator = separator
        self._starts = starts
        self._irregular = irregular

    def columns(self, positions: Iterable[int], rows: Indices) -> Iterator[pa.Array]:
        return self._split.columns(positions, self._starts[rows])

    def rows(self, rows: Indices) -> list[list[str]]:
        return [
            self._irregular[line]
            if line in self._irregular
            else cut(self._split.line(line), self._separator)[0]
            for line in self._starts[rows].tolist()
        ]
