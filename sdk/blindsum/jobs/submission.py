"""A job file made ready to travel, and what its submitter should know first."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.numpy

from blindsum.jobs.traffic import expected_traffic, traffic_line
from blindsum_common.job.load import idle_settings
from blindsum_common.job.pairings import require_working_rule, roster_size
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import Manifest, TensorInfo
from blindsum_common.privacy.calibration import calibrate
from blindsum_common.results.summary import MEANINGFUL_EPSILON, epsilon_text
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.tabular.network import initial_tensors
from blindsum_common.tasks.bundle import read_bundle
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.tasks.yolo import YoloTask
from blindsum_common.text import count_of
from blindsum_common.v1.site_pb2 import JobPackage


@dataclass(frozen=True)
class Submission:
    job: Job
    package: JobPackage
    weights: bytes  # A safetensors file.

    @classmethod
    def build(cls, job: Job, folder: Path) -> Self:
        """`folder` holds the job file. A Python task's model is built here, by the submitter."""
        require_working_rule(job)
        files = read_bundle(job.code, folder) if job.code else {}
        if isinstance(job.task, VerticalTask):
            manifest, weights = Manifest(tensors=()), b""
            if job.code:
                from blindsum.models.initial import check_split

                check_split(job, job.task, folder)
        elif isinstance(job.task, PythonTask):
            from blindsum.models.initial import initial_model

            manifest, weights = initial_model(job, folder)
        elif isinstance(job.task, YoloTask):
            from blindsum.models.yolo import initial_detector

            manifest, weights = initial_detector(job, job.task, folder)
        else:
            tensors = initial_tensors(job.task, job.seed)
            infos = (
                TensorInfo(name=name, shape=tensor.shape, dtype="float32", role="weight")
                for name, tensor in tensors.items()
            )
            manifest, weights = Manifest(tensors=tuple(infos)), safetensors.numpy.save(tensors)
        package = JobPackage(
            job=job.model_dump_json(), manifest=manifest.model_dump_json(), files=files
        )
        return cls(job, package, weights)


def preview(submission: Submission, enrolled: int = 0) -> tuple[list[str], list[str]]:
    """Lines about the job's privacy, code and traffic, and warnings."""
    study = Study.parse("job", submission.package)
    job, privacy = submission.job, submission.job.privacy
    lines, warnings = [], idle_settings(job)
    if study.code_hash:
        lines.append(f"Code, for sites to approve: {study.code_hash}")
    if job.vertical:
        more, caveats = _vertical(job.vertical, privacy.label_epsilon)
        return lines + more, warnings + caveats
    if job.trains:
        lines.append(traffic_line(study, expected_traffic(study, roster_size(job, enrolled))))
    if not job.masked:
        warnings.append("Without masking, the coordinator sees each site's own update.")
    if job.aggregation.protocol == "homomorphic":
        warnings.append(
            "A homomorphic sum hides nothing from a coordinator that cheats or colludes."
        )
    if job.aggregation.grouped:
        lines.append(_tolerance(job))
    if not privacy.enabled:
        warnings.append(
            "This job has no differential privacy: its totals and model can reveal rows."
        )
        return lines, warnings

    calibration = calibrate(job)
    sigma = calibration.noise[TRAINING]
    terms = [
        f"epsilon {epsilon_text(calibration.training_epsilon)}",
        f"noise multiplier {sigma:g}" if sigma else "noise set by each site's declared size",
        f"sample rate {privacy.sample_rate:g}"
        if privacy.per_example and privacy.sample_rate
        else "",
        f"clip {privacy.clip:g}",
        "noise shared among confirmed peers"
        if job.shares_noise and not job.noises_locally
        else "full noise at each site",
    ]
    lines += [
        f"Privacy: epsilon {epsilon_text(calibration.epsilon)} at delta {privacy.delta:g} for each "
        f"{privacy.unit}, over all that the job releases.",
        *[f"Training alone: {', '.join(filter(None, terms))}."] * job.trains,
    ]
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
