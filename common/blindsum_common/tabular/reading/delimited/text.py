"""Decoding a text file into lines."""

import codecs
from collections.abc import Iterator

import numpy as np

from blindsum_common.tabular.reading.form import LineEnd

_FEW_LINES, _FEW_BYTES = 100, 1 << 16


class Text:
    """A file's text, which is decoded a piece at a time so that no row can slow down the rest.

    Bytes outside the encoding spoil only their cell. The other kind of line end becomes a space, so
    that it cannot make several rows of one.
    """

    def __init__(self, data: bytes, encoding: str, line_end: LineEnd) -> None:
        if encoding != "utf-8":
            data = data.decode(encoding, errors="replace").encode()
        self._data = data
        self._line_end = line_end.encode()
        self._start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0

    @property
    def first_line(self) -> str:
        """The first line, with its line feed if it has one."""
        return next((piece.decode() for piece, _ in self.pieces(1, _FEW_BYTES)), "")

    def count_lines(self) -> int:
        return self._data.count(self._line_end) + 1

    def lines(self, start: int = 0) -> Iterator[str]:
        """Yield the lines from an offset that `pieces` gave, without their ends."""
        for piece, _ in self.pieces(_FEW_LINES, _FEW_BYTES, start):
            yield from piece.decode().removesuffix("\n").split("\n")

    def pieces(
        self, most_lines: int, most_bytes: int, start: int = 0
    ) -> Iterator[tuple[bytes, int]]:
        """Yield runs of whole lines in valid UTF-8, each with the offset at which the next starts.

        Every line ends in a line feed, except perhaps the file's last. A line of more than
        `most_bytes` comes alone.
        """
        start = max(start, self._start)
        while start < len(self._data):
            window = np.frombuffer(self._data, np.uint8)[start : start + most_bytes]
            ends = np.flatnonzero(window == ord(self._line_end))[:most_lines]
            if len(ends):
                end = start + int(ends[-1]) + 1
            else:
                end = self._data.find(self._line_end, start) + 1 or len(self._data)
            yield self._decoded(self._data[start:end]), end
            start = end

    def _decoded(self, piece: bytes) -> bytes:
        if not piece.isascii():
            piece = piece.decode(errors="replace").encode()
        if self._line_end == b"\r":
            return piece.replace(b"\n", b" ").replace(b"\r", b"\n")
        if b"\r" not in piece:
            return piece
        return piece.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b" ")
