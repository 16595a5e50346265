"""How the server keeps uploads, which may be too large to hold in memory together."""

import contextlib
from collections.abc import Callable
from typing import IO, TypeAlias

import numpy as np

from blindsum_common.arrays import strides
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point, packing
from blindsum_common.v1.sum_pb2 import Plan, UploadChunk

# Returns a temporary file, positioned at its start. The caller closes it.
Spool: TypeAlias = Callable[[], IO[bytes]]


class RunningTotal:
    """The sum of the uploads so far.

    Each chunk is added as it arrives. Given a `spool`, it is also copied to a file, so that the
    upload can be subtracted again if its site drops out.
    """

    def __init__(self, plan: Plan, spool: Spool | None) -> None:
        self.total = np.zeros(fixed_point.length(plan), fixed_point.dtype(plan))
        self._plan = plan
        self._spool = spool
        self._received: dict[str, int] = {}  # In bytes, by site.
        self._copies: dict[str, IO[bytes]] = {}

    def add(self, site: str, chunk: UploadChunk) -> bool:
        """Add a site's next chunk, and return whether that completes its upload."""
        data, width = chunk.data, self.total.itemsize
        if self._plan.packing:
            data = packing.unpack(self._plan, chunk.offset // width, chunk.count, data).tobytes()
        end = chunk.offset + len(data)
        in_place = chunk.offset == self._received.get(site, 0) and end <= self.total.nbytes
        if not data or len(data) % width or not in_place:
            raise ProtocolError("a chunk of the upload does not fit")
        if self._spool:
            if site not in self._copies:
                self._copies[site] = self._spool()
            self._copies[site].write(data)
            self._copies[site].flush()  # A full disk must fail here, not when the copy is needed.
        self._received[site] = end
        self.total[chunk.offset // width : end // width] += np.frombuffer(data, self.total.dtype)
        return end == self.total.nbytes

    def subtract(self, site: str) -> None:
        """Take out whatever the site has uploaded. After `close`, this does nothing."""
        if copy := self._copies.pop(site, None):
            with copy:
                width = self.total.itemsize
                count = copy.tell() // width
                copy.seek(0)
                for piece in strides(count):
                    data = copy.read(width * (piece.stop - piece.start))
                    self.total[piece] -= np.frombuffer(data, self.total.dtype)

    def close(self) -> None:
        """Discard the copies, which leaves the uploads in the total for good."""
        while self._copies:
            with contextlib.suppress(OSError):
                self._copies.popitem()[1].close()


class BlockFile:
    """A list of byte strings, called blocks, that is kept in a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ends = [0]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, data: bytes) -> None:
        """Store one more block."""
        self._file.seek(self._ends[-1])
        self._file.write(data)
        self._file.flush()
        self._ends.append(self._ends[-1] + len(data))

    def read(self, block: int, start: int = 0, size: int | None = None) -> bytes:
        """Return a whole block, or `size` bytes of it from `start`."""
        self._file.seek(self._ends[block] + start)
        return self._file.read(size or self._ends[block + 1] - self._ends[block])


class BlockStore:
    """All the block files of one sum, which are discarded together."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._files: list[IO[bytes]] = []

    def new_file(self) -> BlockFile:
        """Return an empty block file, which lasts until `close`."""
        self._files.append(self._spool())
        return BlockFile(self._files[-1])

    def close(self) -> None:
        """Discard every file."""
        while self._files:
            with contextlib.suppress(OSError):
                self._files.pop().close()
