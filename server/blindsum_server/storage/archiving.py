"""Putting a job's checkpoints into a backup, each checked on the way."""

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, NamedTuple

from blindsum_common.model.manifest import Manifest
from blindsum_common.results.summary import Summary
from blindsum_server.storage.checkpoint_index import CheckpointIndex, StoredFile
from blindsum_server.storage.job_folder import JobFolder
from blindsum_server.storage.store import JobStore


class Archived(NamedTuple):
    """A job as of the checkpoints that were archived, and why any that it needs were not."""

    summary: Summary
    checkpoints: CheckpointIndex
    faults: list[str]


class CheckpointArchiver:
    """Copies whole checkpoints to `archive`.

    One that is missing or damaged is taken from the backup `earlier`, which the new one replaces.
    """

    def __init__(
        self, store: JobStore, jobs: Path, archive: zipfile.ZipFile, scratch: Path, earlier: Path
    ) -> None:
        self._store = store
        self._jobs = jobs
        self._archive = archive
        self._scratch = scratch
        self._earlier = earlier

    def archive(self, job_id: str, manifest: Manifest) -> Archived | None:
        """Archive one job's checkpoints. Returns None if the job has been deleted.

        A running job deletes its old ones, so this starts again until it has them all open at once
        or the job has not moved on. An open file stays readable after it is deleted.
        """
        folder = JobFolder(self._jobs / job_id, manifest)
        while stored := self._store.checkpoints(job_id):
            summary, index = stored
            frozen = [index.frozen] if folder.has_frozen and index.entries else []
            with contextlib.ExitStack() as stack:
                opened: dict[StoredFile, IO[bytes] | None] = dict.fromkeys(frozen + index.files)
                for file in opened:
                    with contextlib.suppress(FileNotFoundError):
                        opened[file] = stack.enter_context((folder.path / file.name).open("rb"))
                if not all(opened.values()):
                    now = self._store.checkpoints(job_id)
                    if now is None or now[1] != index:
                        continue
                faults = {it: self._copy(job_id, manifest, it, opened[it]) for it in opened}
            last = [entry for entry in index.entries if entry.rounds == summary.rounds]
            needed = {*frozen, *(it for entry in last for it in (entry.file, entry.best))}
            return Archived(summary, index, [it for f, it in faults.items() if it and f in needed])
        return None

    def _copy(
        self, job_id: str, manifest: Manifest, file: StoredFile, source: IO[bytes] | None
    ) -> str | None:
        """Archive a file if a whole copy can be had, and otherwise say what is wrong with it."""
        member = f"jobs/{job_id}/{file.name}"
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            staged, path = JobFolder(Path(scratch), manifest), Path(scratch, file.name)
            if source:
                with path.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            if fault := staged.fault(file):
                with (
                    contextlib.suppress(
                        FileNotFoundError, KeyError, zipfile.BadZipFile, zlib.error
                    ),
                    zipfile.ZipFile(self._earlier) as earlier,
                    earlier.open(member) as kept,
                    path.open("wb") as copy,
                ):
                    shutil.copyfileobj(kept, copy)
                if staged.fault(file):
                    return f"{fault}, and is left out"
            self._archive.write(path, member)
        return fault and f"{fault}, so the copy in the earlier backup was kept"
