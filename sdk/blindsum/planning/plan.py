"""The plan of a job of any kind, as `job plan` and `blindsum.plan` give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blindsum.jobs.loading import JobSource, folder_of, load_with_model
from blindsum.jobs.planning import Conditions, parse_sizes, plan_lines
from blindsum.jobs.submission import Coordinator
from blindsum.planning.rows import Assumed
from blindsum.planning.widths import study_plan_lines
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.errors import InputError
from blindsum_common.results.display import html_box, html_lines, html_preformatted
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.text import printable


@dataclass(frozen=True, repr=False)
class Plan:
    """What a job would cost, and how precise it would be."""

    lines: list[str]
    warnings: list[str]
    assumption: str  # What was assumed of the sites' sizes, if they were not given.

    def __repr__(self) -> str:
        return "\n".join(map(printable, [*self.lines, *self._cautions()]))

    def _repr_html_(self) -> str:
        return html_box("", html_preformatted(self.lines), html_lines(self._cautions()))

    def _cautions(self) -> list[str]:
        return [f"Warning: {it}" for it in (self.assumption, *self.warnings) if it]


def plan_job(
    source: JobSource,
    overrides: Mapping[str, Any] | None,
    remote: Coordinator | None,
    *,
    sizes: Sequence[str] | None,
    bandwidth: float,
    latency: float,
    speed: float | None,
    sample: Path | None,
    event_rate: float | None,
    form: FormOptions,
) -> Plan:
    """Plan a job for sites of these sizes, each as in "500" or "20x500". No budget is spent."""
    job = load_with_model(source, overrides, remote, simulated=None)
    listed = remote.sites(job.sites or ()) if remote else None
    count = max(len(job.sites or listed or []), job.quorum)
    conditions = Conditions(parse_sizes(sizes or [f"{count}x1000"]), bandwidth, latency, speed)
    if isinstance(job.task, StudyTask):
        assumed = Assumed(sample, form, event_rate)
        lines, warnings = study_plan_lines(job, conditions, assumed, listed)
    elif sample or event_rate is not None:
        raise InputError(
            "--sample and --event-rate are for a job that trains nothing. Remove them."
        )
    else:
        lines, warnings = plan_lines(job, folder_of(source), conditions, listed, remote)
    assumption = "" if sizes else f"Assuming {count} sites of 1,000 rows. Give yours with --sizes."
    return Plan(lines, warnings, assumption)
