"""A worker in a process of its own, whose crash is a reported failure."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_client.worker.liveness import unless_stopped
from blindsum_client.worker.mapping import MappedFile, make_files
from blindsum_client.worker.wire import Call, Reply
from blindsum_common.arrays import Array, Floats
from blindsum_common.runtime.threads import off_loop

_MAX_LINE_BYTES = 16 * 1024 * 1024


class ProcessWorker:
    """A `Worker` that runs in a child process, and is called by lines of JSON on its pipes."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._stack = contextlib.ExitStack()
        scratch = tempfile.TemporaryDirectory(prefix="vectors-", dir=setup.state.parent)
        self._paths, self._descriptors = make_files(
            Path(self._stack.enter_context(scratch)), self._stack
        )
        # The worker is ended by a kill, so it cannot remove its own temporary files. They are not
        # in the job's folder, whose path can be too long for the sockets of a loader's workers.
        self._temporary = self._stack.enter_context(
            tempfile.TemporaryDirectory(prefix="blindsum-", ignore_cleanup_errors=True)
        )
        self._inputs, self._result = map(MappedFile, self._paths)
        self._files_in_use = threading.Lock()
        self._closed = False
        self._process: asyncio.subprocess.Process | None = None

    async def prepare(self) -> Prepared:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "blindsum_client.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=self._descriptors,
            limit=_MAX_LINE_BYTES,
            # Threads that spin while they wait would starve the daemon and other jobs.
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TMPDIR": self._temporary},
            start_new_session=True,  # Ctrl-C is for the daemon, which then stops this.
        )
        call = Call(method="prepare", setup=self._setup, files=self._paths)
        prepared = (await self._call(call)).prepared
        if prepared is None:
            raise WorkError("crash", "The worker gave no account of the data.")
        return prepared

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        sizes = {name: len(data) for name, data in inputs.items()}

        def write_inputs() -> Floats:
            with self._files_in_use:
                if self._closed:
                    raise WorkError("crash", "The worker was stopped.")
                if inputs:
                    np.concatenate([*inputs.values()], out=self._inputs.first(sum(sizes.values())))
                return self._result.first(8 * length).view(np.float64)

        result = await off_loop(length + sum(sizes.values()), write_inputs)
        await self._call(Call(method="compute", inputs=sizes, request=request, length=length))
        return result

    async def commit(self) -> None:
        await self._call(Call(method="commit"))

    async def close(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                if self._setup.ranks.size > 1 and self._process.returncode is None:
                    os.killpg(self._process.pid, signal.SIGKILL)  # Also ends any stuck rank.
                else:
                    self._process.kill()
            if self._process.stdin:
                self._process.stdin.close()
            await self._process.wait()
        with self._files_in_use:  # A closed descriptor's number may soon name another file.
            self._closed = True
            self._stack.close()

    async def _call(self, call: Call) -> Reply:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise RuntimeError("prepare the worker first")
        process.stdin.write(call.model_dump_json().encode() + b"\n")
        try:
            line = await unless_stopped(process.pid, process.stdout.readline())
            reply = Reply.model_validate_json(line) if line else None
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
