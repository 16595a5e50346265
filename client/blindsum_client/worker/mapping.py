"""The shared memory that carries vectors: inputs to the worker, and its result.

A result has no noise yet, so no file stands behind this memory, and the system frees it once both
processes have ended, however they end. On Unix the daemon sends the worker a descriptor over a
socket. On Windows the worker opens the memory by a random name.
"""

import contextlib
import mmap
import os
import secrets
import socket
import sys

import numpy as np

from blindsum_client.executors.interface import WorkError
from blindsum_client.worker.wire import Segment
from blindsum_common.arrays import Array


class SharedBuffer:
    """Bytes that the daemon and its worker both map. Each holds one, on its end of `channel`.

    They stay mapped, since mapping a model's pages again would cost more than copying them. A
    segment cannot grow on every system, so a larger one replaces it.
    """

    def __init__(self, channel: socket.socket) -> None:
        self.segment: Segment | None = None
        self._channel = channel
        self._bytes: Array = np.empty(0, np.uint8)

    def reserve(self, size: int) -> Array:
        """In the daemon, return `size` writable bytes. The next call must carry `segment`."""
        if size > len(self._bytes):
            segment = Segment(name=f"blindsum-{secrets.token_hex(10)}", size=size)
            try:
                self._hold(segment, _create(segment, self._channel))
            except OSError as error:
                message = f"Cannot get {size / 1e9:.3g} GB of shared memory: {error}. Free some."
                raise WorkError("memory", message) from None
        return self._bytes[:size]

    def attach(self, segment: Segment | None, size: int) -> Array:
        """In the worker, return the first `size` bytes of the daemon's segment."""
        if segment and segment != self.segment:
            self._hold(segment, _open(segment, self._channel))
        return self._bytes[:size]

    def release(self) -> None:
        """Let go of the memory, which is unmapped when the last array on it goes."""
        self.segment, self._bytes = None, np.empty(0, np.uint8)

    def _hold(self, segment: Segment, memory: mmap.mmap) -> None:
        self.segment, self._bytes = segment, np.frombuffer(memory, np.uint8)


if sys.platform == "win32":

    def _open(segment: Segment, channel: socket.socket) -> mmap.mmap:
        return mmap.mmap(-1, segment.size, tagname=segment.name)

    _create = _open

else:

    def _create(segment: Segment, channel: socket.socket) -> mmap.mmap:
        descriptor = _anonymous_memory(segment.name)
        try:
            os.ftruncate(descriptor, segment.size)
            with contextlib.suppress(ConnectionError):  # The call reports a worker that has died.
                socket.send_fds(channel, [b"."], [descriptor])
            return mmap.mmap(descriptor, segment.size)
        finally:
            os.close(descriptor)

    def _open(segment: Segment, channel: socket.socket) -> mmap.mmap:
        (descriptor,) = socket.recv_fds(channel, 1, 1)[1]
        try:
            return mmap.mmap(descriptor, segment.size)
        finally:
            os.close(descriptor)

    def _anonymous_memory(name: str) -> int:
        """Return a descriptor of empty memory that no other process can open by name."""
        if hasattr(os, "memfd_create"):  # Unlike /dev/shm, a container does not keep this small.
            return os.memfd_create(name)
        # `multiprocessing.shared_memory` keeps the name, and needs a process to clean up after it.
        import _posixshmem

        descriptor: int = _posixshmem.shm_open(
            f"/{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600
        )
        _posixshmem.shm_unlink(f"/{name}")
        return descriptor
