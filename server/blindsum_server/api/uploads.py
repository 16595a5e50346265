"""Receiving a job and its initial weights, in one call or over several.

The analyst gives each submission a random key. The weights that have arrived are kept under that
key, and the job's id follows from it, so a repeated call finds the job that the first one queued.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path

from blindsum_common.errors import InputError, NotYetError
from blindsum_common.hashing import digest, file_hash
from blindsum_common.job.study import MAX_PACKAGE_BYTES, Study
from blindsum_common.storage.files import private_folder, storing
from blindsum_common.v1.coordinator_pb2 import SubmitJobRequest, Upload
from blindsum_server.coordinator import Coordinator, job_id_of

MAX_UPLOADS = 4  # For each analyst, whether cut or in progress.
UPLOAD_SECONDS = 24 * 3600


class Uploads:
    """The partial uploads of all analysts, each of whom has a folder."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._root = coordinator.folder.uploads
        self._receiving: dict[Path, asyncio.Task[object] | None] = {}
        self._released = asyncio.Event()

    def received(self, analyst: str, key: bytes) -> int:
        """Return how many bytes of a submission's weights are here."""
        path = self._path(analyst, key)
        return path.stat().st_size if path.exists() else 0

    async def submit(self, analyst: str, parts: AsyncIterator[SubmitJobRequest]) -> str:
        """Queue the job that `parts` begin or continue, unless that was done. Return its id."""
        first = await anext(parts, SubmitJobRequest())
        package, upload = first.package, first.upload if first.HasField("upload") else None
        key = first.upload.key or secrets.token_bytes(16)
        package.submitter = analyst
        unnamed = Study.parse("job", package)
        tag = digest("submission", unnamed.digest, key, first.upload.hash)
        job_id, path = job_id_of(unnamed.job.name, tag), self._path(analyst, key)
        async with self._receiving_alone(path):
            try:
                if not self._is_queued(job_id, unnamed):
                    study = self._coordinator.parse(analyst, package, tag)
                    await self._receive(study, upload, parts, path)
                    await self._coordinator.submit(study, path)
            except BaseException as error:
                if upload is None or isinstance(error, InputError):
                    path.unlink(missing_ok=True)
                raise
            path.unlink(missing_ok=True)
        return job_id

    def expire(self) -> None:
        """Delete the uploads to which nothing has been added for too long."""
        for path in set(self._root.glob("*/*")) - self._receiving.keys():
            with contextlib.suppress(OSError):  # A failing disk must not end the coordinator.
                if path.stat().st_mtime < time.time() - UPLOAD_SECONDS:
                    path.unlink()

    def _path(self, analyst: str, key: bytes) -> Path:
        return self._root / digest("analyst", analyst).hex()[:32] / digest("upload", key).hex()[:32]

    def _is_queued(self, job_id: str, unnamed: Study) -> bool:
        store = self._coordinator.store
        if store.summary(job_id) is None:
            if store.was_deleted(job_id):
                raise InputError(
                    f"An earlier attempt queued this job as {job_id}, which has been deleted. "
                    "Submit it again for a new job."
                )
            return False
        if store.study(job_id).package != unnamed.package:
            raise InputError(f"The id {job_id} is taken. Submit the job again.")
        return True

    @contextlib.asynccontextmanager
    async def _receiving_alone(self, path: Path) -> AsyncIterator[None]:
        """Take an upload over from an earlier call, whose broken link may not have been noticed.

        A call beyond the analyst's limit waits for its turn.
        """
        if earlier := self._receiving.get(path):
            earlier.cancel()
        while path in self._receiving or self._in_progress(path.parent) >= MAX_UPLOADS:
            await self._released.wait()
        self._receiving[path] = asyncio.current_task()
        try:
            yield
        finally:
            del self._receiving[path]
            self._released.set()
            self._released = asyncio.Event()

    def _in_progress(self, folder: Path) -> int:
        return sum(path.parent == folder for path in self._receiving)

    def _make_room(self, folder: Path) -> None:
        """Delete an analyst's oldest cut uploads, until the rest are within the limit."""
        cut = set(private_folder(folder).iterdir()) - self._receiving.keys()
        newest_first = sorted(cut, key=lambda path: -path.stat().st_mtime)
        for path in newest_first[MAX_UPLOADS - self._in_progress(folder) :]:
            path.unlink()

    async def _receive(
        self,
        study: Study,
        upload: Upload | None,
        parts: AsyncIterator[SubmitJobRequest],
        path: Path,
    ) -> None:
        """Add the weights in `parts` to the file, and raise unless it is then whole."""
        most = 8 * sum(tensor.size for tensor in study.manifest.tensors) + MAX_PACKAGE_BYTES
        offset = upload.offset if upload else 0
        self._make_room(path.parent)
        with storing(self._root), path.open("ab") as file:
            if offset > file.tell():
                raise NotYetError("The coordinator no longer has the start of this upload.")
            file.truncate(offset)
            size = offset
            async for part in parts:
                size += len(part.weights)
                if size > most:
                    raise InputError("The weights are larger than the manifest says.")
                file.write(part.weights)
                file.flush()
        if upload is None:
            return
        if size < upload.size:  # gRPC ends a cut stream as it ends a whole one.
            raise NotYetError("The upload was cut.")
        if await asyncio.to_thread(file_hash, path) != upload.hash:
            path.unlink()
            if offset:
                raise NotYetError("The start of this upload was damaged, and is sent again.")
            raise InputError("The weights do not have the hash that came with them. Submit again.")
