"""Reading CSV, TSV and other delimited text."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from blindsum_common.tabular.reading.form import Form, LineEnd
from blindsum_common.tabular.reading.quoting import Quotes, cut, ditto_cells, join
from blindsum_common.tabular.reading.table import Oddity, RowTable, span

_CHUNK = 1 << 18


class DelimitedTable(RowTable):
    """A table in delimited text, which must have come from `decode_lines`."""

    def __init__(self, text: str, form: Form) -> None:
        self._text = text
        self._skipped = form.lines_above + form.header_lines
        header = form.columns
        if form.header_lines and not form.renamed:
            own = "\n".join(islice(lines_of(text), form.lines_above, self._skipped))
            header = cut(own, form.separator)[0]
            if form.row_names:
                header = ["", *header]
        super().__init__(form, header)
        self._named = span(header)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        separator = self.form.separator
        lines = islice(lines_of(self._text), self._skipped, None)
        number = self._skipped + 1
        width = len(self.header)
        for count, cells, quotes, first in records(lines, separator, self._is_record, width):
            if count > 1:
                self._note(Oddity.MULTILINE, number)
            elif quotes is Quotes.DITTO:
                self._note(Oddity.DITTO, number)
            elif quotes is not Quotes.SOUND:
                ditto = '"' in map(str.strip, first.split(separator))
                odd = Oddity.OPEN_QUOTE if quotes is Quotes.OPEN else Oddity.STRAY_QUOTE
                self._note(Oddity.DITTO if ditto and not self.form.multiline else odd, number)
            yield number, cells
            number += count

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


def records(
    lines: Iterator[str], separator: str, is_record: Callable[[list[str]], bool], width: int = 0
) -> Iterator[tuple[int, list[str], Quotes, str]]:
    """Yield each record's number of lines, its cells, the state of its quotes and its first line.

    `is_record` decides whether the lines that one quoted cell spans are a single record.
    """
    ahead: deque[str] = deque()

    def peek() -> Iterator[str]:
        yield from list(ahead)
        for line in lines:
            ahead.append(line)
            yield line

    while (line := ahead.popleft() if ahead else next(lines, None)) is not None:
        cells, quotes = cut(line, separator)
        if line.count('"') > 1 and (len(cells) < width or quotes is not Quotes.SOUND):
            cells, quotes = ditto_cells(line, separator, width) or (cells, quotes)
        joined = join(line, peek(), separator) if quotes is Quotes.OPEN else None
        if joined and is_record(joined):
            for _ in joined[1:]:
                ahead.popleft()
            yield len(joined), cut("\n".join(joined), separator)[0], Quotes.SOUND, line
        else:
            yield 1, cells, quotes, line


def decode_lines(data: bytes, encoding: str, line_end: LineEnd) -> str:
    """Decode a file into text whose lines end in a line feed.

    Bytes outside the encoding spoil only their cell. The other kind of line end becomes a space, so
    that it cannot make several rows of one.
    """
    text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
    if line_end == "\r":
        return text.replace("\n", " ").replace("\r", "\n")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", " ")


def lines_of(text: str) -> Iterator[str]:
    """Yield the lines of a text, without holding a list of them all."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHUNK)
        end = len(text) if end < 0 else end
        yield from text[start:end].split("\n")
        start = end + 1
