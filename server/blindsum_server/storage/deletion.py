"""Deleting an ended job.

Its rows go in one transaction with the audit log's entry, and its files afterwards. So after a
crash the job is either whole, or gone but for files that the log shows to be left over.
"""

import shutil

from filelock import Timeout

from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.study import JOB_ID
from blindsum_common.results.summary import Summary
from blindsum_server.folder import ServerFolder
from blindsum_server.storage.store import JobStore, unknown_job

_LOCK_SECONDS = 10


def require_deletable(store: JobStore, job_id: str) -> Summary:
    """Return a job's summary, or raise InputError if the job cannot be deleted now."""
    summary = store.summary(job_id) if JOB_ID.fullmatch(job_id) else None
    if summary is None:
        raise unknown_job(job_id)
    if not summary.ended:
        raise InputError(f"{job_id} is {summary.state}. End it first, with `blindsum job cancel`.")
    for other in store.unfinished():
        if _scored_with(store, other.id) == job_id:
            raise InputError(f"{other.id} scores with the model of {job_id}. Wait, or cancel it.")
    return summary


def _scored_with(store: JobStore, job_id: str) -> str | None:
    """Return the job whose model a vertical job uses. Other kinds carry a copy of theirs."""
    try:
        task = store.study(job_id).job.vertical
    except InputError:
        return None
    return task.score if task else None


def delete_job(folder: ServerFolder, store: JobStore, job_id: str, by: str | None) -> None:
    """Delete an ended job for the member `by`, or for the operator. No checkpoint is read."""
    try:
        with folder.keeping_jobs().acquire(timeout=_LOCK_SECONDS):
            store.delete(require_deletable(store, job_id), by)
    except Timeout:
        raise BlindsumError("A backup is being written. Delete the job when it is done.") from None
    _remove_files(folder, job_id)
    if (folder.jobs / job_id).exists():
        raise BlindsumError(
            f"{job_id} is deleted, but some of its files could not be. The coordinator's operator "
            f"should check who owns jobs/{job_id}, and remove it."
        )


def finish_deletions(folder: ServerFolder, store: JobStore) -> None:
    """Remove the files that interrupted deletions left."""
    for name in {path.name for path in folder.jobs.glob("*")} - store.ids():
        if store.was_deleted(name):
            _remove_files(folder, name)


def _remove_files(folder: ServerFolder, job_id: str) -> None:
    for parent in (folder.downloads, folder.jobs):
        shutil.rmtree(parent / job_id, ignore_errors=True)
