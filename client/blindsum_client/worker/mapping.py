"""The two memory-mapped files that carry vectors: inputs to the worker, and its result."""

import contextlib
import mmap
import os
from pathlib import Path

import numpy as np

from blindsum_common.arrays import Array, strides
from blindsum_common.storage.files import storing


class MappedFile:
    """A file that is mapped into memory, and grows on demand.

    It stays mapped, since mapping a model's pages again would cost more than copying them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bytes: Array = np.empty(0, np.uint8)

    def first(self, size: int) -> Array:
        """Return the first `size` bytes as a writable array, extending the file if need be."""
        if size > len(self._bytes):
            # Real blocks, not a hole: a full disk is then an error here, and not a crash later.
            with storing(self.path.parent), self.path.open("a+b") as file:
                for piece in strides(size, file.tell(), 2**20):
                    file.write(bytes(piece.stop - piece.start))
                file.flush()
                self._bytes = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        return self._bytes[:size]


def make_files(folder: Path, stack: contextlib.ExitStack) -> tuple[list[Path], list[int]]:
    """Return the two files' paths, and the descriptors that the worker must inherit.

    On Linux they have no disk behind them, so an update never reaches one before its noise.
    """
    if not hasattr(os, "memfd_create"):
        return [folder / "inputs", folder / "result"], []
    descriptors = [os.memfd_create(name) for name in ("inputs", "result")]
    for descriptor in descriptors:
        stack.callback(os.close, descriptor)
    return [Path(f"/proc/self/fd/{descriptor}") for descriptor in descriptors], descriptors
