"""CSV, TSV and their relatives."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from blindsum.errors import InputError
from blindsum.text import count_of
from blindsum_client.tables.header import (
    HEAD_LINES,
    Line,
    Wanted,
    choose_header,
    exposed,
    header_candidates,
    is_header,
)
from blindsum_client.tables.quoting import Quotes, cut, join
from blindsum_client.tables.table import RowTable, span

# The comma comes last because it also turns up inside numbers and names.
_SEPARATORS = "\t;|,"
_DECLARATION = re.compile(r'"?sep=([^\w"\n])"?[\t;, ]*(?:\n|\Z)', re.IGNORECASE)
_CHUNK = 1 << 18
_MAX_HEADER_LENGTH = 1 << 20


class DelimitedTable(RowTable):
    def __init__(self, text: str, start: int, header: Sequence[str], separator: str | None) -> None:
        """Without a `separator`, each row is cut at whichever gives it the right width."""
        super().__init__(header)
        self._text, self._start, self._separator = text, start, separator
        self._named = span(header)

    def _rows(self) -> Iterator[tuple[str, list[str]]]:
        source = _lines(self._text, self._start)
        ahead: deque[str] = deque()

        def peek() -> Iterator[str]:
            yield from list(ahead)
            for line in source:
                ahead.append(line)
                yield line

        broken = 0
        while (line := ahead.popleft() if ahead else next(source, None)) is not None:
            separator = self._separator or self._separator_of(line)
            cells, quotes = cut(line, separator)
            if quotes is Quotes.OPEN:
                joined = join(line, peek(), separator, self._is_row)
                if joined and self._is_row(joined[0]):
                    cells, quotes = joined[0], Quotes.SOUND
                    for _ in range(joined[1]):
                        ahead.popleft()
            broken += quotes is not Quotes.SOUND
            yield separator, cells
        if broken:
            self.notes.append(
                f"A quote is not properly closed in {count_of(broken, 'row')}. Each such line was "
                "read as a row of its own, and its cells may be misplaced. Correct the quotes."
            )

    def _is_row(self, cells: list[str]) -> bool:
        return len(cells) >= self._named and span(cells) <= len(self.header)

    def _separator_of(self, line: str) -> str:
        present = [separator for separator in _SEPARATORS if separator in line]
        if len(present) <= 1:
            return present[0] if present else " " if len(self.header) > 1 else ","
        return min(present, key=lambda s: abs(len(cut(line, s)[0]) - len(self.header)))


def open_delimited(
    path: Path, text: str, wanted: Wanted, columns: Sequence[str] | None
) -> DelimitedTable:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    declaration = _DECLARATION.match(text)
    start, declared = (declaration.end(), declaration[1]) if declaration else (0, None)
    head = islice(_head(text, start, declared), HEAD_LINES)
    if columns is not None:
        header = next((line for line in next(head, []) if is_header(line.cells, columns)), None)
        if header is None:
            return DelimitedTable(text, start, columns, declared)
        return DelimitedTable(text, header.end, header.cells, header.separator)
    candidates = list(header_candidates(head))
    if (header := choose_header(candidates, wanted)) is None:
        raise InputError(f"{path} is empty. A table needs at least a line of column names.")
    table = DelimitedTable(text, header.end, header.cells, header.separator)
    table.headers = exposed(candidates)
    return table


def _head(text: str, start: int, declared: str | None) -> Iterator[list[Line]]:
    """Each way to cut each line that holds anything."""
    content = re.compile(r'[^\s,;|"]')
    while found := content.search(text, start):
        start = max(start, text.rfind("\n", start, found.start()) + 1)
        first = next(_lines(text, start))
        present = declared or [s for s in _SEPARATORS if s in first]
        if '"' in first:
            present = declared or _SEPARATORS
        cuts = [_cut_head(text, start, first, s) for s in present or ","]
        if not declared and " " in first.strip() and all(len(c.cells) == 1 for c in cuts):
            cuts.append(_cut_head(text, start, first, " "))
        # A line of one cell has no separator to show; a comma is the likeliest.
        cuts.sort(key=lambda line: len(line.cells) == 1 and line.separator != ",")
        start = max(cuts, key=lambda line: (line.separator != " ", span(line.cells))).end
        if cuts := [line for line in cuts if span(line.cells)]:
            yield cuts


def _cut_head(text: str, start: int, first: str, separator: str) -> Line:
    end = start + len(first) + 1
    cells, quotes = cut(first[:_MAX_HEADER_LENGTH], separator)
    if quotes is Quotes.OPEN and (
        joined := join(first, _lines(text, end), separator, lambda _: False)
    ):
        cells = joined[0]
        end += sum(len(line) + 1 for line in islice(_lines(text, end), joined[1]))
    return Line(cells, separator, end)


def _lines(text: str, start: int) -> Iterator[str]:
    while start < len(text):
        end = text.find("\n", start + _CHUNK)
        end = len(text) if end < 0 else end
        yield from text[start:end].split("\n")
        start = end + 1
