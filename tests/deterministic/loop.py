"""An event loop with a virtual clock, on which processes can be frozen and killed."""

import asyncio
import contextvars
import heapq
import itertools

CURRENT = contextvars.ContextVar("process", default=None)


class Killed(BaseException):
    """Ends whatever a process was doing at the moment of its death."""


class Process:
    """One life of the coordinator or of a site: the callbacks that run in its context."""

    def __init__(self, loop, name):
        self.name = name
        self.dead = self.frozen = False
        self.deposed = False  # It has lost its database to a standby.
        self.held = []  # Callbacks that came due while it could not run.
        self._loop = loop
        loop.processes.append(self)
        self._context = contextvars.Context()
        self._context.run(CURRENT.set, self)

    def spawn(self, coroutine):
        return self._loop.create_task(coroutine, context=self._context.copy())

    def soon(self, callback, *arguments):
        self._loop.call_soon(callback, *arguments, context=self._context.copy())

    def thaw(self):
        self.frozen = False
        self._loop._ready.extend(self.held)
        self.held = []


class NumberedTask(asyncio.Task):
    """A task that takes the same place in a set in every run."""

    def __init__(self, coroutine, *, loop, **options):
        self._number = next(loop.numbers)
        loop.tasks.append(self)  # A dead process's must not be finalised while others run.
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.BaseEventLoop):
    """Runs one callback at a time, and moves the clock on when none is ready.

    Work for a thread runs in one piece, after the delay that `thread_seconds` gives.
    """

    def __init__(self, thread_seconds):
        super().__init__()
        self.now = 0.0
        self.numbers = itertools.count()
        self.tasks, self.processes = [], []
        self._thread_seconds = thread_seconds
        self._idle_steps = 0
        self._unwinding = False
        self.set_task_factory(lambda loop, it, **options: NumberedTask(it, loop=loop, **options))

    def time(self):
        return self.now

    def outside(self, seconds, callback, *arguments):
        """Schedule a callback that belongs to no process."""
        self.call_later(seconds, callback, *arguments, context=contextvars.Context())

    def run_in_executor(self, executor, work, *arguments):
        future = self.create_future()

        def run():
            try:
                settle, outcome = future.set_result, work(*arguments)
            except Exception as error:
                settle, outcome = future.set_exception, error
            if not future.cancelled():
                settle(outcome)

        self.call_later(self._thread_seconds(), run)
        return future

    def unwind(self):
        """Cancel every task, those of dead processes too, and run until they have all ended."""

        async def cancel_all():
            while others := [it for it in self.tasks if not it.done() and it is not this]:
                self._scheduled.clear()
                for process in self.processes:
                    process.thaw()
                for task in others:
                    task.cancel()
                for _ in range(len(others)):
                    await asyncio.sleep(0)

        self._unwinding = True
        self.run_until_complete(this := self.create_task(cancel_all()))
        self.run_until_complete(self.shutdown_asyncgens())

    def _write_to_self(self):
        """Do nothing, since this loop never sleeps."""

    def _run_once(self):
        if not self._ready:
            timer = heapq.heappop(self._scheduled)
            timer._scheduled = False
            if not timer.cancelled() and timer.when() > self.now:
                self.now, self._idle_steps = timer.when(), 0
            self._ready.append(timer)
        self._idle_steps += 1
        assert self._idle_steps < 200_000, "a process spins without waiting"
        handle = self._ready.popleft()
        process = handle._context.get(CURRENT)
        if handle.cancelled():
            return
        if process and (process.dead or process.frozen) and not self._unwinding:
            process.held.append(handle)
        else:
            handle._run()
