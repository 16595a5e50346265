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
SILENT_SECONDS = 60


class Worker(Protocol):
    """The daemon's asynchronous handle on an `Engine`, wherever that runs."""

    async def prepare(self) -> Prepared: ...
    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        """Load these inputs, then compute a vector, which is valid only until the next call."""

    async def commit(self) -> None: ...
    async def close(self) -> None: ...


class Observer(Protocol):
    """Hears what goes wrong with a job's workers."""

    def crashed(self, error: WorkError) -> None: ...
    def cannot_open(self, error: WorkError) -> None: ...
    def silent(self, seconds: float) -> None:
        """A call has had no answer for this long, and may yet get one."""


WorkerFactory: TypeAlias = Callable[[Setup], Worker]
Result = TypeVar("Result")


async def _retry_after_crash(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Run `attempt`, and once more if the worker crashes.

    A worker that crashed has released nothing, so repeating its work costs no privacy.
    """
    try:
        return await attempt()
    except WorkError as error:
        if error.kind != "crash":
            raise
    return await attempt()


class Supervisor:
    """Runs a job's calls on one worker, in turn, and replaces the worker if it dies.

    `seconds` limits each call. `verify` is given what each new worker found in the data, and raises
    if the job cannot go on with it. `observer` hears of trouble, even if a retry overcomes it.
    """

    def __init__(
        self,
        factory: WorkerFactory,
        setup: Setup,
        seconds: float | None,
        verify: Callable[[Prepared], None],
        observer: Observer | None = None,
    ) -> None:
        self._observer = observer
        self._factory = factory
        self._setup = setup
        self._seconds = seconds
        self._verify = verify
        self._worker: Worker | None = None
        self._loaded: dict[str, bytes] = {}
        self._lock = asyncio.Lock()
        self._calls: set[asyncio.Task[Floats] | asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Start the worker, and wait until it has opened the data."""
        async with self._lock:
            await _retry_after_crash(self._ensure_worker)

    def compute(
        self, inputs: Sequence[PublicInput], request: Request, length: int
    ) -> asyncio.Task[Floats]:
        """Queue the computation of a vector, and return its task.

        Await the task through `asyncio.shield`: cancelling it while it runs stops the worker.
        """
        task = asyncio.create_task(self._compute(inputs, request, length))
        self._track(task)
        return task

    def commit(self) -> asyncio.Task[None]:
        """Queue a call that makes the worker keep the local state of its last training."""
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
                task.exception()  # Marks it as retrieved: its caller may have stopped waiting.

        self._calls.add(task)
        task.add_done_callback(forget)

    async def _compute(
        self, inputs: Sequence[PublicInput], request: Request, length: int
    ) -> Floats:
        async def attempt() -> Floats:
            worker = await self._ensure_worker()
            async with self._guard(self._seconds):
                new = [item for item in inputs if self._loaded.pop(item.name, None) != item.digest]
                vector = await worker.compute({i.name: i.data for i in new}, request, length)
            self._loaded |= {item.name: item.digest for item in inputs}
            return vector

        async with self._lock:
            return await _retry_after_crash(attempt)

    async def _commit(self) -> None:
        async with self._lock, self._guard(self._seconds):
            if self._worker:
                await self._worker.commit()

    async def _ensure_worker(self) -> Worker:
        """Return the worker, first starting and verifying a new one if there is none."""
        if self._worker is None:
            self._worker = worker = self._factory(self._setup)
            seconds = self._seconds
            if seconds:
                seconds = max(seconds, _LEAST_PREPARE_SECONDS)
            try:
                async with self._guard(seconds):
                    self._verify(await worker.prepare())
            except BaseException as error:
                await self._discard()
                if self._observer and isinstance(error, WorkError):
                    self._observer.cannot_open(error)
                raise
        return self._worker

    @contextlib.asynccontextmanager
    async def _guard(self, seconds: float | None) -> AsyncIterator[None]:
        """Apply a time limit, and discard the worker after a failure that leaves it unusable.

        Those are a timeout, an interruption, a crash and running out of memory.
        """
        notice = None
        if seconds and self._observer:
            loop = asyncio.get_running_loop()
            notice = loop.call_later(SILENT_SECONDS, self._observer.silent, SILENT_SECONDS)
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
            if self._observer and isinstance(error, WorkError) and error.kind == "crash":
                self._observer.crashed(error)
            raise
        finally:
            if notice:
                notice.cancel()

    async def _discard(self) -> None:
        worker, self._worker = self._worker, None
        self._loaded.clear()
        if worker:
            await worker.close()
