"""The jobs that wait for a site's administrator, and what has been approved or declined.

An approval is of a hash: that of a whole job, or that of some code, which then serves every job
that brings it. A request and a decline are of one job. The folder holds:

    HASH.approved    an approval
    JOB.json         a request, until its job ends. One of version 1 is named by its hash
    HASH/            a copy of the code to read, for as long as a request has that hash
    asked/JOB        the digest of the job that asked under that id
    declined/JOB     a decline, with the reason that was given
"""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, ValidationError

from blindsum_client.policy.rules import RefusalError
from blindsum_common.errors import InputError
from blindsum_common.job.study import Study
from blindsum_common.storage.files import private_folder, write_file
from blindsum_common.tasks.bundle import write_bundle

# With a shorter prefix of the hash, a submitter could make two bundles that both match it.
_LEAST_DIGITS = 32
_PREFIX = re.compile(f"[0-9a-f]{{{_LEAST_DIGITS},64}}")
_MAX_WAITING = 100

RequestState: TypeAlias = Literal["waiting", "approved", "declined"]


class ApprovalRequest(BaseModel):
    """One job's request that the administrator approve its code, or the whole of it."""

    version: Literal[1, 2] = 2
    hash: str  # Of the code and its options, or of the whole job.
    covers: Literal["code", "job"]
    job_id: str
    job_name: str
    submitter: str
    job: str
    manifest: str | None = None  # Version 1 has none.


class Approvals:
    """A site's folder of requests, approvals and declines."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._asked = folder / "asked"
        self._declined = folder / "declined"

    def is_approved(self, wanted: str) -> bool:
        return (self._folder / f"{wanted}.approved").exists()

    def why_declined(self, job_id: str) -> str | None:
        """Return the reason for which a job was declined, which may be empty, or else None."""
        try:
            return (self._declined / job_id).read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return None

    def state(self, request: ApprovalRequest) -> RequestState:
        if self.why_declined(request.job_id) is not None:
            return "declined"
        return "approved" if self.is_approved(request.hash) else "waiting"

    def ask(self, wanted: str, study: Study) -> None:
        """Record a job's request to approve the hash `wanted`, with a copy of its code to read."""
        request = ApprovalRequest(
            hash=wanted,
            covers="code" if wanted == study.code_hash else "job",
            job_id=study.id,
            job_name=study.job.name,
            submitter=study.package.submitter,
            job=study.package.job,
            manifest=study.package.manifest,
        )
        file = self._folder / f"{study.id}.json"
        if _read(file) == request:
            return
        others = [it for it in self.requests() if it.job_id != study.id]
        if sum(self.state(it) == "waiting" for it in others) >= _MAX_WAITING:
            raise RefusalError("approval", f"{_MAX_WAITING} requests already wait at this site")
        self._bind_id(study)
        self.clear(study.id)
        write_bundle(study.package.files, private_folder(self.code(wanted)))
        write_file(file, request.model_dump_json())

    def clear(self, job_id: str) -> None:
        """Delete a job's request, and its code unless another request has the same."""
        stored = self._stored()
        needed = {it.hash for it in stored.values() if it.job_id != job_id}
        for file, request in stored.items():
            if request.job_id != job_id:
                continue
            with contextlib.suppress(OSError):  # It is then cleared in the next session.
                file.unlink()
                if request.hash not in needed:
                    shutil.rmtree(self.code(request.hash))

    def code(self, wanted: str) -> Path:
        """Return the folder with a request's code, for the administrator to read.

        That copy never runs: what runs is written afresh from the hashed bytes.
        """
        return self._folder / wanted

    def files(self, request: ApprovalRequest) -> dict[str, bytes]:
        """Return the contents of a request's code, by the names of its files."""
        code = self.code(request.hash)
        paths = sorted(path for path in code.rglob("*") if path.is_file())
        return {path.relative_to(code).as_posix(): path.read_bytes() for path in paths}

    def requests(self) -> list[ApprovalRequest]:
        """Return the requests, the oldest first."""
        return [*self._stored().values()]

    def find(self, text: str) -> list[ApprovalRequest]:
        """Return the request of the job with this id, or all those of a hash with this prefix."""
        text = text.strip().lower()
        if _PREFIX.fullmatch(text):
            found = [it for it in self.requests() if it.hash.startswith(text)]
        else:
            found = [it for it in self.requests() if it.job_id == text]
        if len({it.hash for it in found}) != 1:
            raise InputError(
                f"{text!r} names {len(found)} requests. Give a job's id, or at least "
                f"{_LEAST_DIGITS} digits of a hash that `blindsum client approve DIR` lists. "
                "A request goes when its job ends."
            )
        return found

    def hash_of(self, text: str) -> str:
        """Return the hash that a text names. A whole hash needs no request."""
        whole = re.fullmatch(r"[0-9a-f]{64}", text.strip().lower())
        return whole[0] if whole else self.find(text)[0].hash

    def approve(self, text: str) -> str:
        """Approve a request, or a whole hash ahead of its job, and return the hash."""
        wanted = self.hash_of(text)
        write_file(private_folder(self._folder) / f"{wanted}.approved", "")
        return wanted

    def decline(self, job_id: str, reason: str) -> None:
        """Refuse one job, whatever is approved."""
        write_file(private_folder(self._declined) / job_id, reason)

    def undo_decline(self, job_id: str) -> None:
        (self._declined / job_id).unlink(missing_ok=True)

    def _bind_id(self, study: Study) -> None:
        """Raise RefusalError unless the job's id can only ever name this job.

        Otherwise a coordinator could swap the job between its being read and being approved by id.
        """
        if _PREFIX.fullmatch(study.id):
            raise RefusalError("approval", "the job's id could be taken for a hash")
        private_folder(self._folder)
        file = private_folder(self._asked) / study.id
        if not file.exists():
            write_file(file, study.digest)
        elif file.read_bytes() != study.digest:
            raise RefusalError("approval", "another job has already asked under this id")

    def _stored(self) -> dict[Path, ApprovalRequest]:
        written = {}
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(OSError):  # The daemon may just have cleared it.
                written[file] = file.stat().st_mtime_ns
        files = sorted(written, key=written.__getitem__)
        return {file: request for file in files if (request := _read(file))}


def _read(file: Path) -> ApprovalRequest | None:
    """Read a request. One that is damaged counts as absent, so a waiting job writes it again."""
    try:
        return ApprovalRequest.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
