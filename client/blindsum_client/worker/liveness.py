"""Noticing that a worker's process has been stopped, as by SIGSTOP.

The kernel says so. A heartbeat would also miss its beat in a long computation, and so at times
that depend on the data.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable
from typing import TypeVar

from blindsum_client.executors.interface import WorkError

POLL_SECONDS = 1.0
_POLLS_STOPPED = 3  # A profiler or a throttle stops a process for less than this.

Result = TypeVar("Result")


class WorkerStoppedError(WorkError):
    """A stopped worker is replaced like one that crashed."""

    def __init__(self, pid: int) -> None:
        super().__init__("crash", f"The worker (process {pid}) was stopped by a signal.")


async def unless_stopped(pid: int, reply: Awaitable[Result]) -> Result:
    """Wait for a child process's reply. Raises WorkerStoppedError if the process stays stopped."""
    waiting, polls = asyncio.ensure_future(reply), 0
    try:
        while not (await asyncio.wait([waiting], timeout=POLL_SECONDS))[0]:
            polls = polls + 1 if _is_stopped(pid) else 0
            if polls >= _POLLS_STOPPED:
                raise WorkerStoppedError(pid)
        return waiting.result()
    finally:
        waiting.cancel()


def _is_stopped(pid: int) -> bool:
    if sys.platform == "win32" or not hasattr(os, "waitid"):  # On macOS it came with Python 3.13.
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # It has ended, and its pipe is about to say so.
        return False
