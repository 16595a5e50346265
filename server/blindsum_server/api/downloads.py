"""Sending a job's results, from where an earlier call was cut.

Each file comes with its hash, and is continued only for a caller that holds the start of a file
with that hash. An ended job's files are the same every time. A running job's move on, so a copy of
what was last sent is kept for a while.
"""

import asyncio
import contextlib
import itertools
import operator
import shutil
import time
import zipfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from blindsum_common.errors import StorageError
from blindsum_common.hashing import bytes_hash
from blindsum_common.results.summary import EVIDENCE_FILE, SUMMARY_FILE, Summary
from blindsum_common.storage.files import private_folder, replacing
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.coordinator_pb2 import FetchJobRequest, FetchJobResponse
from blindsum_server.coordinator import Coordinator

MAX_COPIES = 2  # For each running job.
COPY_SECONDS = 3600


class Downloads:
    """Serves results, keeps the copies of running jobs' results, and logs who fetched what."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._root = coordinator.folder.downloads

    async def pieces(
        self, member: str, request: FetchJobRequest
    ) -> AsyncIterator[FetchJobResponse]:
        """Yield what the caller lacks of a job's results, with at least one piece of each file."""
        try:
            files = await self._files(request)
        finally:
            # If the job was deleted meanwhile, this says so, in place of any other error.
            study = self._coordinator.store.study(request.job_id)
        rounds = Summary.model_validate_json(files[SUMMARY_FILE]).rounds
        self._record(member, request, rounds)
        evidence = self._coordinator.evidence(study)  # It now lists this download too.
        files[EVIDENCE_FILE] = evidence.model_dump_json(indent=2).encode() + b"\n"
        held = {(part.path, part.hash): part.size for part in request.resume.parts}
        for path, data in files.items():
            whole = await asyncio.to_thread(bytes_hash, data)
            start = min(held.get((path, whole), 0), len(data))
            for offset in range(start, max(len(data), start + 1), CHUNK_BYTES):
                piece = data[offset : offset + CHUNK_BYTES]
                yield FetchJobResponse(
                    path=path, data=piece, offset=offset, hash=whole, rounds=rounds
                )

    def expire(self) -> None:
        """Delete the copies that have lain unused for too long, and those of jobs that ended."""
        for folder in self._root.glob("*"):
            summary = self._coordinator.store.summary(folder.name)
            if summary is None or summary.ended:
                shutil.rmtree(folder, ignore_errors=True)
            else:
                _prune(folder)

    async def _files(self, request: FetchJobRequest) -> dict[str, bytes]:
        folder = self._root / request.job_id
        if request.HasField("resume") and not self._coordinator.summary(request.job_id).ended:
            with contextlib.suppress(OSError, zipfile.BadZipFile):
                return await asyncio.to_thread(_read, folder / f"{request.resume.rounds}.zip")
        files = await asyncio.to_thread(_joined, self._coordinator.export(request.job_id).files())
        summary = Summary.model_validate_json(files[SUMMARY_FILE])
        if not summary.ended:
            # A full disk must not stop a fetch, which then only cannot outlast the round.
            with contextlib.suppress(StorageError, OSError):
                await asyncio.to_thread(_keep, folder / f"{summary.rounds}.zip", files)
                _prune(folder)
        return files

    def _record(self, member: str, request: FetchJobRequest, rounds: int) -> None:
        """Log a call before it sends anything. It only resumes a download that the log has."""
        audit, facts = self._coordinator.audit, {"job": request.job_id, "member": member}
        resumes = (
            request.HasField("resume")
            and request.resume.rounds == rounds
            and any(it["rounds"] == rounds for it in audit.entries(event="download", **facts))
        )
        audit.record("download resumed" if resumes else "download", **facts, rounds=rounds)


def _joined(parts: Iterable[tuple[str, bytes]]) -> dict[str, bytes]:
    files = itertools.groupby(parts, operator.itemgetter(0))
    return {path: b"".join(data for _, data in pieces) for path, pieces in files}


def _keep(copy: Path, files: dict[str, bytes]) -> None:
    private_folder(copy.parent)
    with replacing(copy) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)


def _read(copy: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(copy) as archive:
        copy.touch()
        return {path: archive.read(path) for path in archive.namelist()}


def _prune(folder: Path) -> None:
    """Keep only the copies of a job's results that were used last, and recently."""
    with contextlib.suppress(OSError):  # A thread may be renaming a copy, or the disk failing.
        used = {path: path.stat().st_mtime for path in folder.iterdir()}
        copies = sorted((path for path in used if path.suffix == ".zip"), key=used.__getitem__)
        old = [path for path in used if used[path] < time.time() - COPY_SECONDS]
        for path in {*copies[:-MAX_COPIES], *old}:
            path.unlink()
