"""Code and jobs that wait for the approval of a site's administrator, and those approved."""

import json
import re
import shutil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from blindsum_client.policy.rules import RefusalError
from blindsum_common.errors import InputError
from blindsum_common.job.study import Study
from blindsum_common.storage.files import private_folder, write_file
from blindsum_common.tasks.bundle import write_bundle

# With a shorter prefix of the hash, a submitter could make two bundles that both match it.
_LEAST_DIGITS = 32
_MAX_WAITING = 100


class ApprovalRequest(BaseModel):
    """A request that the administrator approve a task's code, or a whole job."""

    version: Literal[1] = 1
    hash: str  # Of the code and its options, or of the whole job.
    covers: Literal["code", "job"]
    job_id: str
    job_name: str
    submitter: str
    job: str


class Approvals:
    """A site's folder of requests and approvals, each stored under the hash that it is for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def is_approved(self, wanted: str) -> bool:
        return (self._folder / f"{wanted}.approved").exists()

    def ask(self, wanted: str, study: Study) -> None:
        """Record a request to approve the hash `wanted`, with a copy of the job's code to read."""
        if (self._folder / f"{wanted}.json").exists():
            return
        if sum(not self.is_approved(r.hash) for r in self.requests()) >= _MAX_WAITING:
            raise RefusalError("approval", f"{_MAX_WAITING} requests already wait at this site")
        shutil.rmtree(self.code(wanted), ignore_errors=True)
        write_bundle(study.package.files, private_folder(self.code(wanted)))
        request = ApprovalRequest(
            hash=wanted,
            covers="code" if wanted == study.code_hash else "job",
            job_id=study.id,
            job_name=study.job.name,
            submitter=study.package.submitter,
            job=study.package.job,
        )
        write_file(self._folder / f"{wanted}.json", request.model_dump_json())

    def code(self, wanted: str) -> Path:
        """Return the folder with a request's code, for the administrator to read.

        That copy never runs: what runs is written afresh from the hashed bytes.
        """
        return self._folder / wanted

    def describe(self, request: ApprovalRequest) -> list[str]:
        """Return lines that show the administrator everything that a request's hash covers."""
        job = json.loads(request.job)
        code = self.code(request.hash)
        if request.covers == "code":
            job = {key: job["task"][key] for key in ("entry", "options")}
        lines = [
            f'{request.submitter} asked with job {request.job_id} ("{request.job_name}").',
            f"Approving {request.hash} allows this {request.covers}:",
            *json.dumps(job, indent=2).splitlines(),
        ]
        for file in sorted(path for path in code.rglob("*") if path.is_file()):
            lines += ["", f"--- {file} ---"]
            # Split only where Python ends a line, so that what looks like a comment is one.
            texts = file.read_bytes().splitlines()
            lines += [f"| {text.decode(errors='backslashreplace').expandtabs()}" for text in texts]
        return lines

    def requests(self) -> list[ApprovalRequest]:
        files = sorted(self._folder.glob("*.json"), key=lambda file: file.stat().st_mtime)
        return [ApprovalRequest.model_validate_json(file.read_bytes()) for file in files]

    def find(self, text: str) -> ApprovalRequest:
        """Return the one request that a job's id or a long prefix of a hash names."""
        text = text.strip().lower()
        found = [
            request
            for request in self.requests()
            if request.job_id == text
            or (len(text) >= _LEAST_DIGITS and request.hash.startswith(text))
        ]
        if len(found) != 1:
            raise InputError(
                f"{text!r} names {len(found)} requests. Give a job's id, or at least "
                f"{_LEAST_DIGITS} digits of a hash that `blindsum client approve DIR` lists."
            )
        return found[0]

    def approve(self, text: str) -> str:
        """Approve a request, or a whole hash ahead of its job, and return the hash."""
        whole = re.fullmatch(r"[0-9a-f]{64}", text.strip().lower())
        wanted = whole[0] if whole else self.find(text).hash
        write_file(private_folder(self._folder) / f"{wanted}.approved", "")
        return wanted
