"""Running a study at several epsilons, and laying out the widths of its intervals as a table."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blindsum.jobs.planning import Conditions, plan_lines, sums_line
from blindsum.jobs.submission import Submission
from blindsum.jobs.unconfirmed import unconfirmed_sites
from blindsum.planning.figures import Key, main_figures, widths
from blindsum.planning.rows import Assumed, StandIns, stand_ins
from blindsum.simulation.in_memory import StudyResults, run_in_memory
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.settings.toml import validate
from blindsum_common.text import aligned, count_of, listing

_EPSILONS = 0.5, 1.0, 3.0, 8.0
_RUNS = 3
_MOST_LINES = 60
_WITHHELD = "withheld"


@dataclass(frozen=True)
class Forecast:
    """The runs of a job at one epsilon, or without noise."""

    study: Study
    runs: list[StudyResults]
    widths: list[dict[Key, float]]

    def cell(self, key: Key) -> str:
        """Return a figure's median width, with a mark if some runs withheld it."""
        found = [run[key] for run in self.widths if key in run]
        if 2 * len(found) < len(self.widths):
            return _WITHHELD
        width = np.format_float_positional(statistics.median(found), 2, False, False, "-")
        return width + "?" * (len(found) < len(self.widths))


def study_plan_lines(
    job: Job, given: Conditions, assumed: Assumed, listed: Sequence[dict[str, Any]] | None = None
) -> tuple[list[str], list[str]]:
    """Return lines and warnings. `listed` is the federation's sites, if it could be asked."""
    names = _site_names(job, len(given.sizes))
    if job.task.shows_sites and not job.sites and len(names) >= job.quorum:
        job = job.model_copy(update={"sites": names})
    lines, warnings = plan_lines(job, Path(), given, listed)
    if len(names) > MAX_SITES or job.aggregation.grouped:
        why = f"one sum over up to {MAX_SITES} sites, without aggregation in groups"
        return lines, [*warnings, f"Intervals can be worked out only for {why}."]

    rows = stand_ins(job, dict(zip(names, given.sizes, strict=True)), assumed)
    own = job.privacy.epsilon if job.privacy.enabled else None
    unconfirmed = len(unconfirmed_sites(listed or [], job))
    epsilons = [*sorted({*_EPSILONS, *filter(None, [own])}), None]
    forecasts = {it: forecast(job, it, rows, unconfirmed) for it in epsilons}
    figures = main_figures(job, forecasts[None].runs[0].files)

    table = [
        ["epsilon", *((f"{it:g}" if it else "no noise") + "*" * (it == own) for it in epsilons)]
    ]
    table += [[name, *(it.cell(key) for it in forecasts.values())] for key, name in figures.items()]
    unit = "person" if job.privacy.unit == "person" else "row"
    lines += [
        sums_line(forecasts[own].study, forecasts[own].runs[0].plans, given),
        "",
        f"Widths of 95% intervals, for {count_of(sum(given.sizes), unit)} in the cohort:",
        *aligned(table[: _MOST_LINES + 1]),
        *([f"and {len(figures) - _MOST_LINES:,} more"] if len(figures) > _MOST_LINES else []),
        "",
        f"Each is the median of {_RUNS} runs of the job's own algorithm, and has ? if one of them "
        "withheld it. * is this job.",
        *_scale_lines(forecasts[None].runs[0]),
        *_role_lines(job, names),
        rows.assumptions,
    ]
    lost = [name for key, name in figures.items() if forecasts[own].cell(key) == _WITHHELD]
    if lost or not figures:
        warnings.append(
            f"Expect this job to withhold {listing(lost, 8) or 'every figure'}. Use more rows, "
            "fewer columns or groups, or a larger epsilon."
        )
    return lines, warnings


def forecast(job: Job, epsilon: float | None, rows: StandIns, unconfirmed: int = 0) -> Forecast:
    """Run a job with this epsilon in place of its own, or with None without noise."""
    raw = job.model_dump(mode="json", exclude_none=True)
    if epsilon is None:
        raw["privacy"] |= {"unit": "none", "epsilon": None}
    else:
        raw["privacy"]["epsilon"] = epsilon
        if not job.privacy.enabled:
            raw["privacy"]["unit"] = "person" if job.privacy.person else "record"
    study = Study.parse("plan", Submission.build(validate(Job, raw, "The job"), Path()).package)
    runs = [
        run_in_memory(
            study,
            rows.tables,
            np.random.default_rng([job.seed, run]),
            unconfirmed=unconfirmed,
            stands_for=rows.stands_for,
        )
        for run in range(1 if epsilon is None else _RUNS)
    ]
    return Forecast(study, runs, [widths(run.files) for run in runs])


def _site_names(job: Job, count: int) -> list[str]:
    """Return the job's sites, or else names for so many, with those that trained a model first."""
    if job.sites:
        return job.sites
    trainers = sorted(job.task.trainers(job)) if isinstance(job.task, EvaluateTask) else []
    word = "new site" if trainers else "site"
    others = (name for n in itertools.count(1) if (name := f"{word} {n}") not in trainers)
    return [*itertools.islice(itertools.chain(trainers, others), count)]


def _scale_lines(exact: StudyResults) -> list[str]:
    if "ratio" not in exact.summary.figures:
        return []
    line = "A term's width is that of its coefficient, for one unit of a number."
    if ratio := exact.summary.figures["ratio"]:
        line += f" The upper limit of its {ratio} is exp(width) times the lower."
    return [line]


def _role_lines(job: Job, names: Sequence[str]) -> list[str]:
    if not isinstance(job.task, EvaluateTask):
        return []
    if not (trainers := [name for name in names if name in job.task.trainers(job)]):
        return []
    return [
        f"The sizes are those of {listing(names, 10)}. Of these, {listing(trainers, 10)} trained "
        "the model, and so score only their held-out units."
    ]
