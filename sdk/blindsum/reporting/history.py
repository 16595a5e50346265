"""What a job really did, from the coordinator or from a results folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from blindsum.jobs.remote import CoordinatorClient
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import (
    EVIDENCE_FILE,
    ROUNDS_FILE,
    SUMMARY_FILE,
    RoundRecord,
    Summary,
)
from blindsum_common.settings.toml import validate


@dataclass(frozen=True)
class JobHistory:
    """The summary, rounds and evidence of one job, from which a report is written."""

    summary: Summary
    rounds: list[RoundRecord]
    evidence: Evidence

    @classmethod
    def ask(cls, remote: CoordinatorClient, job_id: str) -> Self:
        """Fetch a job's history so far from the coordinator, without waiting for it to end."""
        lines: list[str] = []
        for more, summary in remote.watch(job_id, persist=False):
            lines += more
            if len(lines) >= summary.rounds:
                break
        return cls(summary, [*map(RoundRecord.model_validate_json, lines)], remote.evidence(job_id))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a job's history from a results folder."""
        try:
            lines = (folder / ROUNDS_FILE).read_bytes().splitlines()
            return cls(
                Summary.model_validate_json((folder / SUMMARY_FILE).read_bytes()),
                [*map(RoundRecord.model_validate_json, lines)],
                Evidence.model_validate_json((folder / EVIDENCE_FILE).read_bytes()),
            )
        except (OSError, ValueError):
            raise InputError(
                f"{folder} is not a whole results folder. Name one, or a job's id with --as DIR."
            ) from None

    @property
    def job(self) -> Job:
        return validate(Job, self.evidence.job, "The job")
