"""A job file made ready to travel, and what its submitter should know first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import safetensors.numpy

from blindsum.jobs.loading import JobSource, folder_of, load_with_model
from blindsum.jobs.traffic import expected_traffic, traffic_line
from blindsum.jobs.unconfirmed import job_warnings
from blindsum.models.start import resolve_start
from blindsum.models.trained import Remote
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.errors import InputError
from blindsum_common.job.checks import require_working_rule
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.load import idle_settings
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import NO_MODEL, Manifest
from blindsum_common.results.summary import MEANINGFUL_EPSILON, epsilon_text, pair_text
from blindsum_common.tabular.network import initial_tensors, table_manifest
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tasks.bundle import read_bundle
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.start import Start
from blindsum_common.tasks.table import TableTask
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.tasks.yolo import YoloTask
from blindsum_common.text import count_of, listing
from blindsum_common.v1.site_pb2 import JobPackage


@dataclass(frozen=True)
class Submission:
    """A job as it is sent to a coordinator, with its first model."""

    job: Job
    package: JobPackage
    weights: bytes  # A safetensors file.

    @classmethod
    def build(cls, job: Job, folder: Path, remote: Remote | None = None) -> Self:
        """Package a job whose file is in `folder`. Its first model is built by the submitter."""
        require_working_rule(job)
        files = read_bundle(job.code, folder) if job.code else {}
        manifest, weights = _first_model(job, folder)
        if isinstance(job.task, TableTask) and job.task.start is not None:
            task = job.task.model_copy(update={"start": None})
            if job.trains:
                task, tensors = resolve_start(job.task, job.data, folder, remote)
                weights = safetensors.numpy.save(tensors)
            job = job.model_copy(update={"task": task})
        package = JobPackage(
            job=job.model_dump_json(), manifest=manifest.model_dump_json(), files=files
        )
        return cls(job, package, weights)


class Coordinator(Remote, Protocol):
    """The calls of a `CoordinatorClient` that come before a job is submitted."""

    def sites(self, among: Sequence[str] = ()) -> list[dict[str, Any]]: ...


class Prepared(NamedTuple):
    """A submission, with the lines and warnings that its submitter should read."""

    submission: Submission
    lines: list[str]
    warnings: list[str]


def prepare(
    source: JobSource, overrides: Mapping[str, Any] | None, remote: Coordinator
) -> Prepared:
    """Load a job, and make it ready for this coordinator's sites. Nothing is queued."""
    job = load_with_model(source, overrides, remote)
    listed = remote.sites(job.sites or ())
    job = with_sites(job, listed)
    submission = Submission.build(job, folder_of(source), remote)
    lines, warnings = preview(submission, len(listed))
    return Prepared(submission, lines, warnings + job_warnings(job, listed))


def with_sites(job: Job, listed: Sequence[dict[str, Any]]) -> Job:
    """Name the sites of a job that has figures for each: those online that may have its dataset."""
    if job.sites or not job.task.shows_sites:
        return job
    names = [
        site["name"]
        for site in listed
        if site["online"]
        and job.dataset in [it["name"] for it in site["datasets"] or [{"name": job.dataset}]]
    ]
    if len(names) < job.quorum:
        raise InputError(
            f"A job with figures for each site needs {job.quorum} sites, and {len(names)} are "
            f'online with the dataset "{job.dataset}". Wait, or list them in sites = [...]'
            f"{job.advice_for(len(names))}."
        )
    return job.model_copy(update={"sites": sorted(names)})


def _first_model(job: Job, folder: Path) -> tuple[Manifest, bytes]:
    """The model that a job starts from. Torch is imported only for the tasks that need it."""
    match job.task:
        case TableTask() as task:
            return table_manifest(task), safetensors.numpy.save(initial_tensors(task, job.seed))
        case PythonTask():
            from blindsum.models.initial import initial_model

            return initial_model(job, folder)
        case YoloTask() as task:
            from blindsum.models.yolo import initial_detector

            return initial_detector(job, task, folder)
        case VerticalTask() as task if job.code:
            from blindsum.models.initial import check_split

            check_split(job, task, folder)
    return NO_MODEL, b""


def preview(submission: Submission, enrolled: int = 0) -> tuple[list[str], list[str]]:
    """Lines about the job's privacy, code and traffic, and warnings."""
    study = Study.parse("job", submission.package)
    job, privacy = submission.job, submission.job.privacy
    lines, warnings = [], idle_settings(job)
    if study.code_hash:
        lines.append(f"Code, for sites to approve: {study.code_hash}")
    if (schema := job.schema_at("")) and (program := Program.of(schema)).expressions:
        sources = listing([*map(quoted, program.sources.values())], 20)
        lines.append(f"For [data], sites must offer: {sources or 'no column'}.")
        warnings += program.warnings()
    if job.vertical:
        more, caveats = _vertical(job.vertical, privacy.label_epsilon)
        return lines + more, warnings + caveats
    if job.trains:
        lines.append(traffic_line(study, expected_traffic(study, job.roster_size(enrolled))))
    if isinstance(job.task, TableTask) and isinstance(job.task.start, Start):
        warnings.append(" ".join(job.task.start.caveats(job)))
    if isinstance(job.task, EvaluateTask):
        lines += job.task.caveats(job)
    if not job.masked:
        warnings.append("Without masking, the coordinator sees each site's own update.")
    if job.aggregation.protocol == "homomorphic":
        warnings.append(
            "A homomorphic sum hides nothing from a coordinator that cheats or colludes."
        )
    if job.aggregation.grouped:
        lines.append(_tolerance(job))
    if job.allows_two_sites:
        lines.append(
            f"A sum may have only two sites, so each site needs min_sites = {job.min_sites} in its "
            f"policy.toml. {pair_text(privacy.enabled)}"
        )
    if not privacy.enabled:
        warnings.append(
            "This job has no differential privacy: its totals and model can reveal rows."
        )
        return lines, warnings

    calibration = calibration_of(job)
    shares_noise = job.shares_noise and not (enrolled == 2 and job.allows_two_sites)
    sigma = calibration.main.sigma if calibration.main else None
    terms = [
        f"epsilon {epsilon_text(calibration.main_epsilon)}",
        f"noise multiplier {sigma:g}" if sigma else "noise set by each site's declared size",
        f"sample rate {privacy.sample_rate:g}"
        if privacy.per_example and privacy.sample_rate
        else "",
        f"clip {privacy.clip:g}",
        "noise shared among confirmed peers"
        if shares_noise and not job.noises_locally
        else "full noise at each site",
    ]
    lines.append(
        f"Privacy: epsilon {epsilon_text(calibration.epsilon)} at delta {privacy.delta:g} for each "
        f"{privacy.unit}, over all that the job releases."
    )
    if job.trains:
        lines.append(f"Training alone: {', '.join(filter(None, terms))}.")
    if privacy.unit == "site":
        lines.append(
            f"Sites' ledgers count it as epsilon {epsilon_text(calibration.ledger_epsilon)}."
        )
    if calibration.epsilon > MEANINGFUL_EPSILON:
        warnings.append(
            f"Epsilon {epsilon_text(calibration.epsilon)} means little: above "
            f"{MEANINGFUL_EPSILON}, the guarantee rules out almost nothing. Use more noise or "
            "fewer rounds, or set privacy.epsilon = 3."
        )
    return lines, warnings


def _tolerance(job: Job) -> str:
    given, size = job.aggregation, job.group_size
    bad = count_of(given.tolerate, "bad site")
    head = f"Rule: {given.rule}, over groups of {size} or more, from {job.quorum} sites."
    if given.rule == "mean":
        return f"{head} It withstands no poisoning, but sites are scored."
    promise = (
        "has no proven tolerance"
        if given.rule in ("foolsgold", "rffl")
        else f"tolerates the updates of {bad}"
    )
    spare = job.quorum_with_spares
    return f"{head} It {promise}. With {spare} sites, {bad} cannot force a round to be skipped."


def _vertical(task: VerticalTask, label_epsilon: float | None) -> tuple[list[str], list[str]]:
    holder = task.label_holder
    if task.score:
        return [f"Only {holder} gets the scores, in its folder jobs/ID/state."], []
    lines = [
        f"Traffic for each shared ID and round: {8 * task.width} B from each other party to "
        f"{holder}, and {4 * task.width} B back."
    ]
    warnings = [
        f"A vertical job has no guarantee for features or membership: {holder} sees embeddings, "
        "and all parties learn which IDs they share."
    ]
    if label_epsilon is None:
        warnings.append("Gradients give the labels away. Set privacy.label_epsilon to limit that.")
    else:
        lines.append(f"Privacy: label epsilon {epsilon_text(label_epsilon)}, for the labels alone.")
    return lines, warnings
