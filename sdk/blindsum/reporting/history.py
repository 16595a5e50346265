"""What a job really did, from the coordinator or from a results folder."""

import csv
import io
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import ANALYST
from blindsum_client.connection.channel import UnreachableError
from blindsum_common.errors import BlindsumError, InputError, ProtocolError
from blindsum_common.job.kinds import output_files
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

RowT = TypeVar("RowT", bound=BaseModel)


@dataclass(frozen=True)
class JobHistory:
    """The summary, rounds, evidence and tables of one job, from which a report is written."""

    summary: Summary
    rounds: list[RoundRecord]
    evidence: Evidence
    tables: Mapping[str, bytes] = field(default_factory=dict)  # The CSV files, by name.
    denial: str = ""  # Why the coordinator did not send the tables.

    @classmethod
    def ask(cls, remote: CoordinatorClient, job_id: str) -> Self:
        """Fetch a job's history so far from the coordinator, without waiting for it to end.

        Tables come only with the job's results, so asking for them counts as a download.
        """
        lines: list[str] = []
        for more, summary in remote.watch(job_id, persist=False):
            lines += more
            if len(lines) >= summary.rounds:
                break
        rounds, evidence = [*map(RoundRecord.model_validate_json, lines)], remote.evidence(job_id)
        history = cls(summary, rounds, evidence)
        if history.job.task.has_model or not summary.rounds:
            return history
        try:
            parts = [*remote.fetch(job_id)]
        except (UnreachableError, ProtocolError):
            raise
        except BlindsumError as refusal:
            return cls(summary, rounds, evidence, denial=str(refusal))
        with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
            write_results(Path(scratch), parts)
            return cls.read(Path(scratch))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a job's history from a results folder."""
        tables = [folder / name for name in output_files() if name.endswith(".csv")]
        try:
            lines = (folder / ROUNDS_FILE).read_bytes().splitlines()
            return cls(
                Summary.model_validate_json((folder / SUMMARY_FILE).read_bytes()),
                [*map(RoundRecord.model_validate_json, lines)],
                Evidence.model_validate_json((folder / EVIDENCE_FILE).read_bytes()),
                {path.name: path.read_bytes() for path in tables if path.exists()},
            )
        except (OSError, ValueError):
            raise InputError(
                f"{folder} is not a whole results folder. Name one, or a job's id with --as DIR."
            ) from None

    @cached_property
    def job(self) -> Job:
        return validate(Job, self.evidence.job, "The job")

    @property
    def simulated(self) -> bool:
        return self.summary.submitter == ANALYST

    def rows(self, name: str, form: type[RowT]) -> list[RowT]:
        """Read one of the tables. An empty cell takes its field's default. Raises ValueError."""
        lines = csv.DictReader(io.StringIO(self.tables[name].decode("utf-8-sig"), newline=""))
        return [form.model_validate({k: v for k, v in line.items() if v}) for line in lines]
