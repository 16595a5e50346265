"""Arrays laid end to end, and read back from a party that is not trusted."""

import zlib
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError

_MALFORMED = "compressed data are malformed"


def deflate(arrays: Iterable[Array]) -> bytes:
    """Concatenate and compress arrays.

    Only run lengths and Huffman codes are used: these data have no repeats worth searching for.
    """
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return b"".join(deflater.compress(array.tobytes()) for array in arrays) + deflater.flush()


class ArrayReader:
    """Reads arrays in order from untrusted bytes, and raises ProtocolError if they do not fit."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    @classmethod
    def inflating(cls, data: bytes, most_bytes: int) -> Self:
        """Return a reader of deflated data, inflating at most `most_bytes` + 1 bytes."""
        inflater = zlib.decompressobj()
        try:
            plain = inflater.decompress(data, most_bytes + 1)
        except zlib.error:
            raise ProtocolError(_MALFORMED) from None
        if not inflater.eof or inflater.unused_data:
            raise ProtocolError(_MALFORMED)
        return cls(plain)

    def take(self, dtype: DTypeLike, count: int) -> Array:
        """Read the next `count` values."""
        start = self._at
        self._at += count * np.dtype(dtype).itemsize
        if self._at > len(self._data):
            raise ProtocolError(_MALFORMED)
        return np.frombuffer(self._data, dtype, count, start)

    def bits(self, count: int) -> Array:
        """Read the next `count` booleans, packed eight to a byte."""
        return np.unpackbits(self.take(np.uint8, (count + 7) // 8), count=count).view(bool)

    def finish(self) -> None:
        """Raise ProtocolError if any bytes are left unread."""
        if self._at != len(self._data):
            raise ProtocolError(_MALFORMED)
