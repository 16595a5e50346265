"""A worker in a process of its own, whose crash is a reported failure."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from blindsum.arrays import Array, Floats
from blindsum.files import storing
from blindsum_client.work import Prepared, Request, Setup, WorkError
from blindsum_client.worker.wire import Call, Reply

_MAX_LINE_BYTES = 16 * 1024 * 1024


class ProcessWorker:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._folder = Path(tempfile.mkdtemp(prefix="vectors-", dir=setup.state.parent))
        self._process: asyncio.subprocess.Process | None = None

    async def prepare(self) -> Prepared:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "blindsum_client.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
            # Threads that spin while they wait would starve the daemon and other jobs.
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
            start_new_session=True,  # Ctrl-C is for the daemon, which then stops this.
        )
        prepared = (await self._call(Call(method="prepare", setup=self._setup))).prepared
        if prepared is None:
            raise WorkError("crash", "The worker gave no account of the data.")
        return prepared

    async def load(self, name: str, data: Array) -> None:
        file = self._file("input", data.nbytes)
        with file.open("r+b") as opened:
            opened.write(data.data)
        await self._call(Call(method="load", name=name, file=file, length=len(data)))

    async def compute(self, request: Request, length: int) -> Floats:
        file = self._file("output", 8 * length)
        await self._call(Call(method="compute", request=request, file=file, length=length))
        return np.fromfile(file, np.float64, length)

    async def commit(self) -> None:
        await self._call(Call(method="commit"))

    async def close(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            if self._process.stdin:
                self._process.stdin.close()
            await self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, name: str, size: int) -> Path:
        """Real blocks, not a hole: a full disk is then an error here, not a crash in the worker."""
        file = self._folder / name
        with storing(file.parent), file.open("ab") as opened:
            opened.write(bytes(max(0, size - opened.tell())))
        return file

    async def _call(self, call: Call) -> Reply:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise RuntimeError("prepare the worker first")
        process.stdin.write(call.model_dump_json().encode() + b"\n")
        try:
            line = await process.stdout.readline()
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
            raise WorkError(failure.kind, failure.message, failure.trace, failure.columns)
        return reply
