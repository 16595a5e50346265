"""A worker in a process of its own, whose crash is a reported failure."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.worker.liveness import unless_stopped
from blindsum_client.worker.mapping import SharedBuffer
from blindsum_client.worker.wire import Call, Reply
from blindsum_common.arrays import Array, Floats
from blindsum_common.runtime.threads import off_loop

_MAX_LINE_BYTES = 16 * 1024 * 1024
# Python's resource tracker would warn that it has cleaned up after a loader that was killed.
_PYTHON = sys.executable, "-P", "-W", "ignore:resource_tracker"


class ProcessWorker:
    """A `Worker` that runs in a child process, and is called by lines of JSON on its pipes."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._stack = contextlib.ExitStack()
        # The worker is ended by a kill, so it cannot remove its own temporary files. They are not
        # in the job's folder, whose path can be too long for the sockets of a loader's workers.
        self._temporary = self._stack.enter_context(
            tempfile.TemporaryDirectory(prefix="blindsum-", ignore_cleanup_errors=True)
        )
        channel, self._workers_end = map(self._stack.enter_context, socket.socketpair())
        self._inputs, self._result = SharedBuffer(channel), SharedBuffer(channel)
        self._stack.callback(self._inputs.release)
        self._stack.callback(self._result.release)
        self._buffers_in_use = threading.Lock()
        self._closed = False
        self._process: asyncio.subprocess.Process | None = None

    async def prepare(self) -> Prepared:
        # The worker gets a process group of its own: Ctrl-C is for the daemon, which then stops it.
        options: dict[str, Any]
        if sys.platform == "win32":
            channel, options = None, {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            channel = self._workers_end.fileno()
            options = {"start_new_session": True, "pass_fds": [channel]}
        with self._workers_end:
            self._process = await asyncio.create_subprocess_exec(
                *(*_PYTHON, "-m", "blindsum_client.worker", self._temporary),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                limit=_MAX_LINE_BYTES,
                # Threads that spin while they wait would starve the daemon and other jobs.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TMPDIR": self._temporary},
                **options,
            )
        call = Call(method="prepare", setup=self._setup, channel=channel)
        prepared = (await self._call(call)).prepared
        if prepared is None:
            raise WorkError("crash", "The worker gave no account of the data.")
        return prepared

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        sizes = {name: len(data) for name, data in inputs.items()}

        def write_inputs() -> Floats:
            with self._buffers_in_use:
                if self._closed:
                    raise WorkError("crash", "The worker was stopped.")
                if inputs:
                    np.concatenate(
                        [*inputs.values()], out=self._inputs.reserve(sum(sizes.values()))
                    )
                return self._result.reserve(8 * length).view(np.float64)

        result = await off_loop(length + sum(sizes.values()), write_inputs)
        segments = self._inputs.segment, self._result.segment
        await self._call(
            Call(method="compute", segments=segments, inputs=sizes, request=request, length=length)
        )
        return result

    async def commit(self) -> None:
        await self._call(Call(method="commit"))

    async def close(self) -> None:
        try:
            if self._process:
                await _end(self._process)
        finally:
            with self._buffers_in_use:  # A closed descriptor's number may soon name another file.
                self._closed = True
                self._stack.close()

    async def _call(self, call: Call) -> Reply:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise RuntimeError("prepare the worker first")
        process.stdin.write(call.model_dump_json().encode() + b"\n")
        try:
            line = await unless_stopped(process.pid, process.stdout.readline())
            reply = Reply.model_validate_json(line) if line.endswith(b"\n") else None
        except (ValidationError, ValueError):
            raise WorkError("crash", "The worker's reply was malformed.") from None
        if reply is None:
            raise WorkError(
                "crash",
                f"The worker ended with status {await process.wait()}. "
                "Status -9 usually means that the machine ran out of memory.",
            )
        if failure := reply.failure:
            raise failure.error()
        return reply


async def _end(process: asyncio.subprocess.Process) -> None:
    """Kill a worker. Its ranks and loader workers end by themselves when it has gone."""
    if sys.platform == "win32":
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    elif process.returncode is None:
        # This also ends a rank that is stuck, and whatever the task has started. Unlike SIGKILL,
        # it spares Python's resource tracker, which then removes a loader's semaphores.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
            os.killpg(process.pid, signal.SIGCONT)  # A stopped process acts on no other signal.
        # `process.kill` could reap the worker, and asyncio would warn of an unknown child.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal.SIGKILL)
    if process.stdin:
        process.stdin.close()
        with contextlib.suppress(OSError):  # Unless it is retrieved, asyncio logs a broken pipe.
            await process.stdin.wait_closed()
    await process.wait()
