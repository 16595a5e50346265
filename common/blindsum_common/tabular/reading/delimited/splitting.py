"""Finding the cells of many lines at once.

A line is regular if its cells are just what stands between the separators outside its quotes. That
is judged from the line alone, and for such a line `quoting.cut` would give the same cells.
"""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Indices
from blindsum_common.tabular.reading.arrow import cut_at, matching, take

_QUOTE, _LINE_FEED = b'"\n'


class SplitLines:
    """Lines of valid UTF-8, split for a table of `width` columns."""

    def __init__(self, text: bytes, separator: str, width: int) -> None:
        self._text = text if text.endswith(b"\n") else text + b"\n"
        self._bytes = np.frombuffer(self._text, np.uint8)
        is_line_end = self._bytes == _LINE_FEED
        self._line_starts = np.append(0, np.flatnonzero(is_line_end) + 1)
        count = len(self._line_starts) - 1
        # A separator of several bytes is not looked for, so then no line is regular.
        self.is_regular: Array = np.full(count, separator.isascii())
        is_separator = self._bytes == separator.encode()[0]

        has_quote = np.zeros(count, bool)
        if b'"' in text:
            is_quote = self._bytes == _QUOTE
            has_quote = np.logical_or.reduceat(is_quote, self._line_starts[:-1])
        doubtful = np.arange(count) if separator == " " else np.flatnonzero(has_quote)
        if len(doubtful):
            lines = self._between(self._line_starts[doubtful], self._line_starts[doubtful + 1])
            self.is_regular[doubtful] &= matching(lines, _regular_line(separator))
        if has_quote.any():
            # Only regular lines are sure to close their quotes, so no other's are counted.
            for line in np.flatnonzero(has_quote & ~self.is_regular).tolist():
                is_quote[self._line_starts[line] : self._line_starts[line + 1]] = False
            is_separator &= ~_is_inside(is_quote)

        # Cell k of the whole text stands between the bytes at `_marks[k]` and `_marks[k + 1]`.
        self._marks = np.append(-1, np.flatnonzero(is_separator | is_line_end))
        self._first_cells = np.searchsorted(self._marks, self._line_starts - 1)
        self.widths: Indices = np.diff(self._first_cells)

        # The quotes of a short line may be ditto marks, and a long one may have only empty cells.
        self.is_regular &= ~(has_quote & (self.widths < width))
        long = np.flatnonzero(self.widths > width)
        surplus = self._line_starts[long + 1] - 1 - self._marks[self._first_cells[long] + width]
        self.is_regular[long] &= surplus == self.widths[long] - width

    def __len__(self) -> int:
        return len(self.widths)

    def line(self, index: int) -> str:
        """One line's text, without its end."""
        return self._text[self._offsets[index] : self._offsets[index + 1] - 1].decode()

    def columns(self, positions: Iterable[int], lines: Indices) -> Iterator[pa.Array]:
        """Yield the cells at each position in some regular lines, with "" where one is short."""
        firsts, widths = self._first_cells[lines], self.widths[lines]
        shortest = int(widths.min())
        for position in positions:
            if position < shortest:
                cells = firsts + position
                yield self._cells(self._marks[cells] + 1, self._marks[cells + 1])
            else:
                cells = firsts + np.minimum(position, widths - 1)
                ends = self._marks[cells + 1]
                yield self._cells(np.where(position < widths, self._marks[cells] + 1, ends), ends)

    def _cells(self, starts: Indices, ends: Indices) -> pa.Array:
        """Return the cells in these stretches of the text, without their quotes."""
        is_quoted = self._bytes[starts] == _QUOTE
        if not is_quoted.any():
            return self._between(starts, ends)
        texts = self._between(starts + is_quoted, ends - is_quoted)
        if b'"' in texts.buffers()[2].to_pybytes():
            return pc.replace_substring(texts, '""', '"')
        return texts

    @cached_property
    def _offsets(self) -> list[int]:
        offsets: list[int] = self._line_starts.tolist()
        return offsets

    def _between(self, starts: Indices, ends: Indices) -> pa.Array:
        """Copy these stretches of the text, which must be in order, into an array."""
        # Arrow's texts have no gaps between them, so the gaps are made texts too, and then skipped.
        offsets = np.zeros(2 * len(starts) + 1, np.int64)
        offsets[1::2], offsets[2::2] = starts, ends
        return take(cut_at(self._text, offsets), np.arange(1, len(offsets), 2))


def _is_inside(is_quote: Array) -> Array:
    """Return where the number of quotes so far is odd.

    This is `np.logical_xor.accumulate` on 64 places at a time.
    """
    bits = np.packbits(is_quote, bitorder="little")
    words = np.append(bits, np.zeros(-len(bits) % 8, np.uint8)).view("<i8")
    for shift in 1, 2, 4, 8, 16, 32:
        words ^= words << shift
    # A word's sign now says whether it has an odd number, which turns all later words over.
    words[1:] ^= np.bitwise_xor.accumulate(words >> 63)[:-1]
    return np.unpackbits(words.view(np.uint8), count=len(is_quote), bitorder="little").view(bool)


@cache
def _regular_line(separator: str) -> str:
    """A pattern for a line in which each quote opens or closes a whole cell, or is doubled in one.

    No cell may start with a space, since `cut` drops those in a line with quotes. Where spaces
    separate, it also takes any run of white space for one separator.
    """
    mark = rf"\x{{{ord(separator):x}}}"
    if separator == " ":
        unquoted = r'[^"\pZ\x09-\x0d\x1c-\x1f\x85]+'
    else:
        unquoted = rf'(?:[^" {mark}][^"{mark}]*)?'
    cell = f'(?:"(?:[^"]|"")*"|{unquoted})'
    return rf"{cell}(?:{mark}{cell})*\n"
