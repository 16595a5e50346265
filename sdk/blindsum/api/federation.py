"""A member's connection to a federation: its sites and its jobs."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from blindsum.api.job import Job
from blindsum.api.results import report, spent_text
from blindsum.api.rows import Site, SiteDataset
from blindsum.api.table import Table
from blindsum.jobs.loading import JobSource
from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.submission import prepare
from blindsum.jobs.unconfirmed import dataset_text, trust_text
from blindsum.models import comparison
from blindsum.reporting.pages import Report
from blindsum.terminal import Notices
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import InputError
from blindsum_common.job.study import JOB_ID
from blindsum_common.results.display import html_box, html_lines, html_table
from blindsum_common.results.summary import Summary
from blindsum_common.text import listing

_LOG = logging.getLogger("blindsum")
_JOB_COLUMNS = (
    "id",
    "name",
    "state",
    "rounds",
    "rounds_planned",
    "epsilon",
    "submitter",
    "submitted",
)
_SITE_COLUMNS = "name", "online", "peers", "datasets", "fingerprint"


class Comparison(comparison.Comparison):
    """Some jobs' scores. `best` is a job's id, if they were scored on the same held-out units."""

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        names = [*dict.fromkeys(name for it in self.candidates for name in it.summary.metrics)]
        rows = []
        for it in self.candidates:
            summary = it.summary
            scores = [summary.score_text(name) if name in summary.metrics else "" for name in names]
            rows.append([it.reference, it.model, *scores, spent_text(summary.epsilon)])
        lines = self.lines()
        verdict = lines[lines.index("") + 1 :]
        table = html_table(["job", "model", *names, "epsilon"], rows)
        return html_box("", table, html_lines(verdict))


class Federation:
    """A federation, as one member sees it. Each call opens a connection of its own."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._client = CoordinatorClient(Path(folder), Notices(_LOG.info, _LOG.warning))
        member = MemberFolder(Path(folder)).membership
        self.name, self.role, self.address = member.name, member.role, member.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the use of the federation. Its jobs go on, and no connection is left open."""

    def sites(self, epsilon: float = 3.0) -> Table[Site]:
        """List the sites, their datasets, and how many more jobs of this epsilon each allows."""
        if not 0 < epsilon <= 1e9:
            raise InputError(f"A job cannot have epsilon {epsilon}. Give a number above 0.")

        def datasets_text(datasets: list[SiteDataset]) -> str:
            return "; ".join(dataset_text(it.model_dump(), epsilon) for it in datasets)

        rows = [Site(**it, peers=trust_text(it)) for it in self._remote().sites(epsilon=epsilon)]
        return Table(Site, rows, _SITE_COLUMNS, {"datasets": datasets_text})

    def submit(self, job: JobSource, overrides: Mapping[str, Any] | None = None) -> Job:
        """Queue a job, which is a file or a dict of the same keys, and return at once.

        `overrides` maps dotted keys to values, as in `{"privacy.epsilon": 1}`.
        """
        submission, notes, warnings = prepare(job, overrides, self._remote())
        for warning in warnings:
            _LOG.warning(warning)
        return Job(self._remote, self._remote().submit(submission), notes, warnings)

    def jobs(self) -> Table[Summary]:
        """List the newest jobs that this member may see, with the newest first."""
        return Table(Summary, self._remote().jobs(), _JOB_COLUMNS, {"epsilon": spent_text})

    def job(self, id_or_name: str) -> Job:
        """Find an earlier job by its id, or by its name if no other listed job has that name."""
        listed = self._remote().jobs()
        ids = [it.id for it in listed if it.id == id_or_name]
        ids = ids or [it.id for it in listed if it.name == id_or_name]
        if len(ids) > 1:
            raise InputError(
                f"Several jobs are named {id_or_name!r}. Give the id of one, of which the newest "
                f"comes first here: {listing(ids, 10)}."
            )
        if not ids and not JOB_ID.fullmatch(id_or_name):
            raise InputError(f"No job has the id or the name {id_or_name!r}. jobs() lists them.")
        # A job may be too old for the list.
        return Job(self._remote, ids[0] if ids else self._remote().status(id_or_name).id)

    def compare(self, jobs: Iterable[Job | str], metric: str | None = None) -> Comparison:
        """Compare finished table jobs on the same held-out units. No budget is spent."""
        ids = [it.id for it in self._each(jobs)]
        return Comparison(**vars(comparison.compare(ids, self._remote(), metric)))

    def report(self, jobs: Iterable[Job | str]) -> Report:
        """Return the report of some jobs, in the order given. No budget is spent."""
        return report([it.results() for it in self._each(jobs)])

    def __repr__(self) -> str:
        return f"<Federation at {self.address}, as the {self.role} {self.name}>"

    def _remote(self) -> CoordinatorClient:
        return self._client

    def _each(self, jobs: Iterable[Job | str]) -> list[Job]:
        given = [jobs] if isinstance(jobs, Job | str) else jobs
        return [it if isinstance(it, Job) else self.job(it) for it in given]


def connect(folder: str | os.PathLike[str]) -> Federation:
    """Connect as the member whose folder `blindsum client join` made.

    Raises UnreachableError if the coordinator does not answer.
    """
    federation = Federation(folder)
    federation._remote().time()
    return federation
