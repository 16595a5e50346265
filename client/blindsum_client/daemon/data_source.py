"""Watching a dataset's path for a job: is it there, is it being written, has it changed?

Only names, sizes and times are looked at, so nothing here turns on a row's value.
"""

import asyncio
import time
from pathlib import Path

from blindsum_client.datasets.listing import files_in
from blindsum_client.executors.interface import Setup, WorkError
from blindsum_client.executors.versions import Stamp, stamp_of

# Data that were written this recently may be an export that is still under way.
QUIET_SECONDS = 2.0


class DataSource:
    """A dataset's file or folder, and how it looked when it was last examined."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self._stamps: dict[Path, Stamp | None] = {}

    async def examine(self) -> None:
        self._stamps = await self._look()

    async def has_changed(self) -> bool:
        return await self._look() != self._stamps

    async def await_quiet(self) -> None:
        """Wait until the last write is `QUIET_SECONDS` old. Raises WorkError if another comes."""
        written = max((it.modified_ns for it in self._stamps.values() if it), default=0) / 1e9
        if (age := time.time() - written) < QUIET_SECONDS:
            await asyncio.sleep(QUIET_SECONDS - max(age, 0))
            await self.require_unchanged()

    def require_present(self) -> None:
        if self._stamps.get(self.path) is None:
            raise UnsettledError(f"{self.path} is missing, or this user cannot reach it.")

    async def require_unchanged(self) -> None:
        if await self.has_changed():
            raise UnsettledError(f"{self.path} is being written.")

    async def require_settled(self, error: Exception) -> None:
        """Raise UnsettledError if the state of the data may be why a worker could not start."""
        await self.require_unchanged()  # Half an export fails in many ways.

    async def _look(self) -> dict[Path, Stamp | None]:
        if (stamp := stamp_of(self.path)) and self.path.is_dir():
            return await asyncio.to_thread(self._look_at_folder)
        return {self.path: stamp}

    def _look_at_folder(self) -> dict[Path, Stamp | None]:
        try:
            return {it: stamp_of(it) for it in [self.path, *files_in(self.path)]}
        except OSError:
            return {}


class DatabaseSource(DataSource):
    """A query. The database gives one version of its rows, so there is nothing to watch."""

    def __init__(self, path: Path, url: str) -> None:
        super().__init__(path)
        self.name = url

    def require_present(self) -> None:
        """Do nothing, since only the worker contacts the database."""

    async def require_settled(self, error: Exception) -> None:
        if isinstance(error, WorkError) and error.kind == "data":
            raise UnsettledError(str(error))

    async def _look(self) -> dict[Path, Stamp | None]:
        return {}


def source_of(setup: Setup) -> DataSource:
    form = setup.registration.form if setup.registration else None
    if form and form.database:
        return DatabaseSource(setup.data, form.database)
    return DataSource(setup.data)


class UnsettledError(WorkError):
    """The data are absent or being written, so that no version of them can be accepted yet."""

    def __init__(self, message: str) -> None:
        super().__init__("data", message)
