"""Keeping the allocator and the garbage collector from doing needless work."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def fix_malloc_thresholds() -> None:
    """Fix glibc's malloc thresholds, so that it reuses the memory of freed messages.

    Left alone, the thresholds drift, and a chunk can cost three times as much to send.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_TRIM_THRESHOLD, 32 * 2**20)
        mallopt(_ARENA_MAX, 2)  # Each thread's arena would keep its own reserve.


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Spare the garbage collector from searching a process's libraries, now and later.

    It would take a quarter of the time that they need to load. Use this only as a process starts.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
