"""`job plan`: what a job would cost and how noisy it would be, from public numbers alone."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blindsum.jobs.submission import Submission, preview
from blindsum.jobs.traffic import Traffic, expected_traffic, sum_bytes
from blindsum.jobs.unconfirmed import (
    extra_noise,
    is_all_or_nothing,
    job_warnings,
    unconfirmed_sites,
)
from blindsum.models.trained import Remote
from blindsum_common.algorithms.training.queries import FINAL_EVALUATION, STATISTICS, TRAINING
from blindsum_common.errors import InputError
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.privacy.calibration import local_training
from blindsum_common.results.summary import bytes_text, epsilon_text
from blindsum_common.secagg import layout
from blindsum_common.settings.training import DEFAULT_BATCH_SIZE, MAX_ROUNDS
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import aligned, count_of
from blindsum_common.v1.sum_pb2 import Plan

_MOST_SITES = 10**6
# With this many cases for each standard deviation of noise, that noise moves an AUC by 0.04.
_CASES_FOR_EACH_DEVIATION = 25
# From docs/benchmarks/speed.md: seconds for each site, and for each weight at each site.
_SITE_SECONDS, _WEIGHT_SECONDS = 0.005, 3e-8
_ID_SECONDS = 6e-4  # From docs/how-to/vertical.md.


@dataclass(frozen=True)
class Conditions:
    sizes: list[int]
    megabits: float
    milliseconds: float
    speed: float | None

    def __post_init__(self) -> None:
        rates = self.megabits, 1 if self.speed is None else self.speed
        if not (all(1e-3 <= rate < 1e12 for rate in rates) and 0 <= self.milliseconds < 1e7):
            raise InputError("Give --bandwidth and --speed above 0, and --latency from 0.")

    def seconds(self, trips: float, size: float, examples: float) -> float:
        wire = trips * self.milliseconds / 1e3 + 8 * size / self.megabits / 1e6
        return wire + examples / (self.speed or math.inf)


def parse_sizes(items: Sequence[str]) -> list[int]:
    sizes: list[int] = []
    for item in items:
        found = re.fullmatch(r"(?:([1-9][0-9]{0,6}) *[xX] *)?([1-9][0-9]{0,8})", item)
        if not found or len(sizes) + int(found[1] or 1) > _MOST_SITES:
            raise InputError(
                f"--sizes has {item!r}. Give up to a million sites' rows, as in 5000,800 or 20x500."
            )
        sizes += [int(found[2])] * int(found[1] or 1)
    return sizes


def plan_lines(
    job: Job,
    folder: Path,
    given: Conditions,
    listed: Sequence[dict[str, Any]] | None = None,
    remote: Remote | None = None,
) -> tuple[list[str], list[str]]:
    """Lines and warnings. `listed` is the federation's sites, if it could be asked."""
    count = len(given.sizes)
    if count < job.quorum or count != len(job.sites or given.sizes):
        raise InputError(
            f"The job needs {len(job.sites or []) or job.quorum} sites. Give --sizes so"
            f"{'' if job.sites else job.advice_for(count)}."
        )
    submission = Submission.build(job, folder, remote)
    study, (lines, warnings) = Study.parse("job", submission.package), preview(submission, count)
    warnings += job_warnings(job, listed or [])
    if job.shares_noise_among(count) and listed is None:
        lines.append(
            "This assumes that every site has confirmed its peers. If all are unconfirmed, totals "
            f"have {extra_noise(job, count, count):.2f} times the noise. --as shows which are."
        )
    if not job.trains:
        return lines, warnings
    computing = "" if given.speed else ", without the sites' own training (--speed)"
    lines.append(
        f"Time, roughly: {_duration(job.training.rounds * _round_seconds(study, given))} at "
        f"{given.megabits:g} Mbit/s and {given.milliseconds:g} ms{computing}."
    )
    unconfirmed = len(unconfirmed_sites(listed or [], job))
    if job.privacy.per_example and isinstance(job.task, TableTask) and job.task.classes:
        least = _least_share(job, given.sizes, unconfirmed)
        line, warning = _rare_outcomes(job.task, least, sum(given.sizes))
        lines.append(line)
        warnings += filter(None, [warning])
    if job.privacy.enabled:
        lines += [
            "",
            *aligned(_trades(study, given, unconfirmed)),
            "",
        ]
        lines.append(
            "Noise is its standard deviation in each coordinate of a step's mean, over the clip. "
            "Less is better, and so are more rounds at the same noise. * is this job."
        )
    return lines, warnings


def sums_line(study: Study, plans: Sequence[Plan], given: Conditions) -> str:
    """The traffic and time of a job that trains nothing, from the plans of its sums."""
    ups, downs = zip(*(sum_bytes(study, plan) for plan in plans), strict=True)
    up, down = sum(ups), sum(downs) + study.package.ByteSize()
    sums, rows = len(plans), max(given.sizes)
    seconds = given.seconds(sum(_trips(it.all_or_nothing) for it in plans), up + down, sums * rows)
    seconds += sums * len(given.sizes) * _SITE_SECONDS
    computing = "" if given.speed else ", without the sites' own computing (--speed)"
    return (
        f"Roughly {count_of(sums, 'sum')}, {bytes_text(up)} up and {bytes_text(down)} down for "
        f"each site, and {_duration(max(seconds, 1))} at {given.megabits:g} Mbit/s and "
        f"{given.milliseconds:g} ms{computing}."
    )


def _least_share(job: Job, sizes: list[int], unconfirmed: int) -> float:
    """The share of rows that a class needs, for its cases to stand clear of the noise."""
    noise, held_out = calibration_of(job).noise, job.training.validation
    factor = layout.noise_factor(job, job.roster_size(len(sizes)), len(sizes), unconfirmed)
    if held_out:
        return (
            _CASES_FOR_EACH_DEVIATION * factor * noise[FINAL_EVALUATION] / (held_out * sum(sizes))
        )
    return _CASES_FOR_EACH_DEVIATION * factor * noise[STATISTICS] / sum(sizes)


def _rare_outcomes(task: TableTask, least: float, rows: int) -> tuple[str, str]:
    """A line for the plan, and a warning if the job's rarest class is too rare."""
    line = (
        f"Rare outcomes: each class needs about {least * rows:,.0f} rows ({min(least, 1):.1%}), or "
        "its scores will be mostly noise."
    )
    share = task.rarest_share or 1 / len(task.classes or [0])
    if share >= least:
        return line, ""
    return line, (
        f"The outcome is too rare for this epsilon: the rarest class has "
        f"{'about' if task.rarest_share else 'at most'} {share * rows:,.0f} rows, and needs "
        f"{least * rows:,.0f}. Use more sites, a larger epsilon, or a commoner outcome."
    )


def _trades(study: Study, given: Conditions, unconfirmed: int) -> list[list[str]]:
    job, own = study.job, calibration_of(study.job)
    planned, seconds = job.training.rounds, _round_seconds(study, given)
    up = _traffic(study, given).up * job.training.selected
    pairs = {(epsilon, planned) for epsilon in (0.5, 1.0, 3.0, 8.0, own.epsilon)}
    pairs |= {(own.epsilon, min(math.ceil(planned * times), MAX_ROUNDS)) for times in (1 / 3, 3)}
    rows = [["epsilon", "rounds", "noise multiplier", "noise", "upload", "time", ""]]
    for epsilon, rounds in sorted(pairs):
        other, same = job, (epsilon, rounds) == (own.epsilon, planned)
        if not same:
            privacy = job.privacy.model_copy(update={"epsilon": epsilon, "noise_multiplier": None})
            training = job.training.model_copy(update={"rounds": rounds})
            other = job.model_copy(update={"privacy": privacy, "training": training})
        sigma, noise = _noise(other, given.sizes, unconfirmed)
        costs = bytes_text(rounds * up), _duration(rounds * seconds), "*" * same
        rows.append([epsilon_text(epsilon), str(rounds), f"{sigma:.3g}", f"{noise:.2g}", *costs])
    return rows


def _noise(job: Job, sizes: list[int], unconfirmed: int) -> tuple[float, float]:
    """The multiplier, at the median site where that differs, and the noise in a step's mean."""
    calibration, roster = calibration_of(job), job.roster_size(len(sizes))
    cohort = max(len(sizes) * job.training.participation, job.quorum)
    units = [max(round(size * (1 - job.training.validation)), 1) for size in sizes]
    if job.noises_locally:
        steps = {count: local_training(job, calibration, count) for count in set(units)}
        variance = sum((steps[count].sigma / steps[count].rate) ** 2 for count in units)
        noise = math.sqrt(variance * len(sizes) / cohort) / sum(units)
        return steps[sorted(units)[len(units) // 2]].sigma, noise
    honest = layout.honest_sites(job, roster, all_or_nothing=is_all_or_nothing(job))
    each = (
        sum(units) / len(units) * (job.privacy.sample_rate or 1) if job.privacy.per_example else 1
    )
    sigma = calibration.noise[TRAINING]
    extra = extra_noise(job, len(sizes), unconfirmed)
    return sigma, extra * sigma / math.sqrt(honest * cohort) / each


def _round_seconds(study: Study, given: Conditions) -> float:
    job, training, largest = study.job, study.job.training, max(given.sizes)
    if task := job.vertical:
        rows, others = min(given.sizes), len(task.feature_parties)
        matching = given.seconds(0, 96 * largest * others, 0) + _ID_SECONDS * largest * others
        trips = 2 * rows / (training.batch_size or 1)
        return (
            given.seconds(trips, 12 * task.width * rows * others, rows) + matching / training.rounds
        )
    examples = largest * (1 - training.validation)
    if not training.is_local:
        examples *= (job.privacy.per_example and job.privacy.sample_rate) or 1
    elif training.local_steps:
        examples = training.local_steps * (training.batch_size or DEFAULT_BATCH_SIZE)
    else:
        examples *= training.local_epochs
    roster = job.roster_size(len(given.sizes))
    traffic = _traffic(study, given)
    protocol = roster * (_SITE_SECONDS + _WEIGHT_SECONDS * study.compressor.trained.weight_count)
    return protocol + given.seconds(
        _trips(is_all_or_nothing(job)), traffic.up + traffic.down, examples
    )


def _traffic(study: Study, given: Conditions) -> Traffic:
    sites = len(given.sizes)
    return expected_traffic(study, study.job.roster_size(sites), sum(given.sizes) // sites)


def _trips(all_or_nothing: bool) -> int:
    return 1 if all_or_nothing else 3


def _duration(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
