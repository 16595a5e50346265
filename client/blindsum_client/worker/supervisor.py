"""Keeps one worker for a job: one call at a time, within a time limit, and a new one if it dies."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeVar

from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_common.arrays import Array, Floats
from blindsum_common.transport.public_input import PublicInput

# A short limit on a round's work must still leave time to import torch and read the data.
_LEAST_PREPARE_SECONDS = 600


class Worker(Protocol):
    """An Engine, wherever it runs."""

    async def prepare(self) -> Prepared: ...
    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        """Load these inputs first. The result is only borrowed, until the next call."""

    async def commit(self) -> None: ...
    async def close(self) -> None: ...


WorkerFactory: TypeAlias = Callable[[Setup], Worker]
Result = TypeVar("Result")


async def _outlasting_crashes(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """A worker that was killed has released nothing, so a second can do its work for free."""
    try:
        return await attempt()
    except WorkError as error:
        if error.kind != "crash":
            raise
    return await attempt()


class Supervisor:
    """`verify` sees what each new worker found, and raises if the job cannot go on with it."""

    def __init__(
        self,
        factory: WorkerFactory,
        setup: Setup,
        seconds: float | None,
        verify: Callable[[Prepared], None],
    ) -> None:
        self._factory = factory
        self._setup = setup
        self._seconds = seconds
        self._verify = verify
        self._worker: Worker | None = None
        self._loaded: dict[str, bytes] = {}
        self._turn = asyncio.Lock()
        self._calls: set[asyncio.Task[Floats] | asyncio.Task[None]] = set()

    async def start(self) -> None:
        async with self._turn:
            await _outlasting_crashes(self._running)

    def compute(
        self, inputs: Sequence[PublicInput], request: Request, length: int
    ) -> asyncio.Task[Floats]:
        """Await this through a shield. Cancelling it stops the worker, if it has its turn."""
        task = asyncio.create_task(self._compute(inputs, request, length))
        self._track(task)
        return task

    def commit(self) -> asyncio.Task[None]:
        task = asyncio.create_task(self._commit())
        self._track(task)
        return task

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._discard()

    def _track(self, task: asyncio.Task[Floats] | asyncio.Task[None]) -> None:
        def forget(_: object) -> None:
            self._calls.discard(task)
            if not task.cancelled():
                task.exception()  # The sum that wanted it may be over, and never ask.

        self._calls.add(task)
        task.add_done_callback(forget)

    async def _compute(
        self, inputs: Sequence[PublicInput], request: Request, length: int
    ) -> Floats:
        async def attempt() -> Floats:
            worker = await self._running()
            async with self._guard(self._seconds):
                new = [item for item in inputs if self._loaded.pop(item.name, None) != item.digest]
                vector = await worker.compute({i.name: i.data for i in new}, request, length)
            self._loaded |= {item.name: item.digest for item in inputs}
            return vector

        async with self._turn:
            return await _outlasting_crashes(attempt)

    async def _commit(self) -> None:
        async with self._turn, self._guard(self._seconds):
            if self._worker:
                await self._worker.commit()

    async def _running(self) -> Worker:
        if self._worker is None:
            self._worker = worker = self._factory(self._setup)
            try:
                async with self._guard(
                    self._seconds and max(self._seconds, _LEAST_PREPARE_SECONDS)
                ):
                    self._verify(await worker.prepare())
            except BaseException:
                await self._discard()
                raise
        return self._worker

    @contextlib.asynccontextmanager
    async def _guard(self, seconds: float | None) -> AsyncIterator[None]:
        """A worker that was interrupted, or ran out of memory, is in no state to go on."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            await self._discard()
            raise WorkError(
                "timeout", f"The task took over {seconds:g} s (training.timeout), and was stopped."
            ) from None
        except BaseException as error:
            if not isinstance(error, WorkError) or error.kind in ("crash", "memory"):
                await self._discard()
            raise

    async def _discard(self) -> None:
        worker, self._worker = self._worker, None
        self._loaded.clear()
        if worker:
            await worker.close()
