"""Uploading a job and downloading its results, so that a cut transfer goes on where it stopped."""

import contextlib
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from blindsum.jobs.results import RESULT_FILES
from blindsum.terminal import Notices
from blindsum_client.connection.channel import CALL_SECONDS, UnreachableError
from blindsum_common.errors import InputError, ProtocolError, StorageError
from blindsum_common.hashing import bytes_hash, digest, file_hash
from blindsum_common.storage.files import private_folder, storing, write_file
from blindsum_common.text import printable
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1 import coordinator_pb2 as pb
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from blindsum_common.v1.site_pb2 import JobPackage

Calls: TypeAlias = Callable[[], AbstractContextManager[CoordinatorServiceStub]]
Result = TypeVar("Result")

PATIENCE_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
_KEYS_LOCK = "keys.lock"  # Held while any key's own lock is taken or removed.


class _Retries:
    """Repeats a transfer whose connection breaks, until it has got no further for too long.

    A coordinator that has not answered at all is reported at once.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._furthest = -1
        self._deadline = 0.0
        self._pause = _FIRST_PAUSE

    def reached(self, size: int) -> None:
        """Note that the coordinator has answered, and that the transfer has got this far."""
        if size > self._furthest:
            self._furthest, self._pause = size, _FIRST_PAUSE
            self._deadline = 0.0

    def run(self, attempt: Callable[[], Result]) -> Result:
        has_warned = False
        while True:
            try:
                return attempt()
            except UnreachableError as error:
                if self._furthest < 0:
                    raise
                self._deadline = self._deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() >= self._deadline:
                    raise UnreachableError(f"{error} Repeat the command to resume.") from None
            if not has_warned:
                self._notices.warn("The connection broke. Trying to go on from where it stopped.")
            has_warned = True
            time.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def upload(calls: Calls, keys: Path, package: JobPackage, weights: bytes, notices: Notices) -> str:
    """Queue a job once, and return its id. `keys` is the folder of unanswered submissions."""
    retries, whole = _Retries(notices), bytes_hash(weights)
    content = digest("submission", package.SerializeToString(deterministic=True), whole)

    def parts(key: bytes, offset: int) -> Iterator[pb.SubmitJobRequest]:
        header = pb.Upload(key=key, size=len(weights), hash=whole, offset=offset)
        yield pb.SubmitJobRequest(package=package, upload=header)
        for start in range(offset, len(weights), CHUNK_BYTES):
            retries.reached(start)
            yield pb.SubmitJobRequest(weights=weights[start : start + CHUNK_BYTES])

    def attempt(key: bytes) -> str:
        with calls() as stub:
            offset = stub.GetUpload(pb.GetUploadRequest(key=key), timeout=CALL_SECONDS).received
            retries.reached(offset)
            return printable(stub.SubmitJob(parts(key, offset)).job_id)

    with _submission_key(keys, content.hex()[:32], notices) as key:
        return retries.run(lambda: attempt(key))


@contextlib.contextmanager
def _submission_key(folder: Path, content: str, notices: Notices) -> Iterator[bytes]:
    """Yield the key of an unanswered submission of this content, or else a new one.

    The key is stored until the coordinator has queued the job or found fault with it. It is locked
    meanwhile, so that two commands at once make two jobs.
    """
    claimed = None
    with contextlib.suppress(OSError, StorageError):
        claimed = _claim_key(private_folder(folder), content, notices)
    if claimed is None:  # From a read-only folder, a submission resumes only within this command.
        yield secrets.token_bytes(16)
        return
    key, path, lock = claimed
    try:
        yield key
    except InputError:
        path.unlink()
        raise
    else:
        path.unlink()
    finally:
        with FileLock(folder / _KEYS_LOCK):
            lock.release()
            path.with_suffix(".lock").unlink(missing_ok=True)


def _claim_key(folder: Path, content: str, notices: Notices) -> tuple[bytes, Path, FileLock]:
    """Lock a stored key that no running command uses, or else a new one."""
    key = secrets.token_bytes(16)
    with FileLock(folder / _KEYS_LOCK):
        for path in folder.glob(f"{content}-*.key"):
            with contextlib.suppress(Timeout):
                (lock := FileLock(path.with_suffix(".lock"))).acquire(timeout=0)
                notices.note(
                    "An earlier attempt to submit this job got no id, so this one completes it."
                )
                return path.read_bytes(), path, lock
        write_file(path := folder / f"{content}-{secrets.token_hex(4)}.key", key)
        (lock := FileLock(path.with_suffix(".lock"))).acquire()
    return key, path, lock


class _Progress(BaseModel):
    """What a partial download holds the start of: the hash of each whole file, by its path."""

    job_id: str
    rounds: int = 0
    hashes: dict[str, str] = {}


class Download:
    """The results of a job on their way into a folder of their own, which outlasts a cut."""

    def __init__(self, calls: Calls, job_id: str, folder: Path, notices: Notices) -> None:
        self._calls = calls
        self._folder = folder
        self._file = folder / "progress.json"
        self._retries = _Retries(notices)
        self._retries.reached(0)  # The caller has just had the job's status.
        self._progress = _Progress(job_id=printable(job_id))
        with contextlib.suppress(OSError, ValueError):
            saved = _Progress.model_validate_json(self._file.read_bytes())
            if saved.job_id == self._progress.job_id:
                self._progress = saved

    def complete(self) -> list[str]:
        """Fetch what is missing, check every file by its hash, and return the files' paths."""
        with storing(self._folder):
            paths = self._retries.run(self._attempt)
        for path in set(RESULT_FILES).difference(paths):
            (self._folder / path).unlink(missing_ok=True)
        return paths

    def _attempt(self) -> list[str]:
        starts: dict[str, int] = {}
        arrived = 0
        with self._calls() as stub:
            for piece in stub.FetchJob(self._request()):
                if piece.path not in starts:
                    self._begin(piece)
                    starts[piece.path] = piece.offset
                    arrived += piece.offset
                with (self._folder / piece.path).open("ab") as file:
                    file.write(piece.data)
                arrived += len(piece.data)
                self._retries.reached(arrived)
        hashes = self._progress.hashes
        damaged = [it for it in starts if file_hash(self._folder / it).hex() != hashes[it]]
        for path in damaged:
            (self._folder / path).unlink()
        if any(starts[path] == 0 for path in damaged):
            raise ProtocolError("A file of the results does not have its hash. Fetch them again.")
        if damaged:
            raise UnreachableError("What had arrived earlier was damaged, and is fetched again.")
        return list(starts)

    def _request(self) -> pb.FetchJobRequest:
        request = pb.FetchJobRequest(job_id=self._progress.job_id)
        for path in RESULT_FILES:
            if path in self._progress.hashes and (file := self._folder / path).exists():
                whole = bytes.fromhex(self._progress.hashes[path])
                request.resume.parts.add(path=path, hash=whole, size=file.stat().st_size)
                request.resume.rounds = self._progress.rounds
        return request

    def _begin(self, piece: pb.FetchJobResponse) -> None:
        """Cut a file back to where its first piece starts: to nothing, if it is another version."""
        if piece.path not in RESULT_FILES:
            raise ProtocolError("The coordinator sent a file that is not part of a result.")
        path = self._folder / piece.path
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.truncate(min(piece.offset, file.tell()))
        self._progress.rounds = piece.rounds
        self._progress.hashes[piece.path] = piece.hash.hex()
        self._file.write_text(self._progress.model_dump_json(), encoding="utf-8")


@contextlib.contextmanager
def partial_folder(out: Path) -> Iterator[Path]:
    """Lock and yield the folder in `out` that holds a download until it is whole.

    It stays only if the block fails with something in it that a later fetch can use.
    """
    folder = out / ".part-fetch"
    out.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(private_folder(folder) / "fetch.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another fetch is writing to {out}. Wait, or name another.") from None
    is_useful = False
    try:
        with held:
            yield folder
    except BaseException as error:
        is_refused = isinstance(error, InputError | ProtocolError)
        is_useful = not is_refused and any((folder / path).exists() for path in RESULT_FILES)
        raise
    finally:
        if not is_useful:
            shutil.rmtree(folder, ignore_errors=True)
