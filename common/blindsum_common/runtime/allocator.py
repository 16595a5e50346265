"""Keeping glibc from handing each message's memory back to the kernel, only to ask for it again."""

import ctypes
import platform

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
