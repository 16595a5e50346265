"""Keeping a job going. If nothing can be stored it waits, and goes on from its last checkpoint."""

import asyncio
import contextlib
from collections.abc import Callable

from blindsum_common.errors import StorageError
from blindsum_common.runtime.log import Log
from blindsum_server.jobs.base import BaseRunner
from blindsum_server.storage.job_folder import JobFolder

_RETRY_SECONDS = 2.0


class ActiveJob:
    """Keeps a runner going in a task of its own, and pauses it while nothing can be stored.

    The database cannot then be told, so `stalled` says so, and `announce` is called.
    """

    def __init__(
        self, runner: BaseRunner, folder: JobFolder, announce: Callable[[], None], log: Log
    ) -> None:
        self.cohort = runner.cohort
        self.end, self.review = runner.end, runner.review
        self.stalled = ""
        self._runner = runner
        self._folder = folder
        self._announce = announce
        self._log = log
        self.task = asyncio.create_task(self._keep())

    async def _keep(self) -> None:
        while True:
            try:
                await self._run()
                return
            except StorageError as error:
                if self.task.cancelling():  # The error came while the job was being stopped.
                    return
                self._log.error(f"paused: {error}")
            self._stall("paused, because the coordinator cannot store anything; see its log")
            await self._wait_for_room()
            self._stall("")

    async def _run(self) -> None:
        try:
            await self._runner.run()
        except StorageError:
            raise
        except Exception:
            self._log.exception("the job met an unexpected error")
            self.end("failed", "the coordinator met an unexpected error; its log has more")

    async def _wait_for_room(self) -> None:
        """Wait until a checkpoint would fit, since a round that is not saved still costs budget."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(StorageError):
                await asyncio.to_thread(self._folder.require_room, len(self.cohort.sites))
                return self._runner.touch()

    def _stall(self, detail: str) -> None:
        self.stalled = detail
        self._announce()
