"""Finding the finished table job that a job's id or a results folder names, and its model."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from blindsum.models.scoring import read_model
from blindsum_common.arrays import Singles
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import JOB_ID
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import (
    EVIDENCE_FILE,
    LOST_CHECKPOINT,
    MODEL_FILE,
    PREPROCESSING_FILE,
    SUMMARY_FILE,
    Summary,
)
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tasks.start import Start, TrainingData
from blindsum_common.tasks.table import TableTask

SIMULATOR = "the simulator"  # The submitter of every simulated job.
_NEEDED = SUMMARY_FILE, EVIDENCE_FILE, MODEL_FILE, PREPROCESSING_FILE


class Remote(Protocol):
    """The calls of a `CoordinatorClient` by which a job is looked up."""

    def status(self, job_id: str) -> Summary: ...
    def evidence(self, job_id: str) -> Evidence: ...
    def fetch(self, job_id: str) -> Iterator[tuple[str, bytes]]: ...


@dataclass(frozen=True)
class TrainedModel:
    """A table model, with the job that trained it. `summary.sites` are the sites that did."""

    job: Job
    summary: Summary
    preprocessing: Preprocessing
    tensors: dict[str, Singles]


def trained_model(reference: str, folder: Path, remote: Remote | None = None) -> TrainedModel:
    """Load the model of a results folder, relative to `folder`, or else fetch that of a job's id.

    Raises InputError unless it is the model of a table job that has ended.
    """
    with _results(reference, folder, remote) as results:
        job, summary = read_job(results)
        _require_model(reference, job, summary)
        model = read_model(results)
    return TrainedModel(job, summary, model.preprocessing, model.tensors)


def trained_job(reference: str, folder: Path, remote: Remote | None = None) -> tuple[Job, Summary]:
    """The settings and the summary of the job that `trained_model` finds, without its model."""
    if coordinator := _coordinator_of(reference, folder, remote):
        job = validate(Job, coordinator.evidence(reference).job, reference)
        summary = coordinator.status(reference)
    else:
        job, summary = read_job(folder / reference)
    _require_model(reference, job, summary)
    return job, summary


def training_history(job: Job, summary: Summary) -> list[TrainingData]:
    """What trained a job's model: the jobs that it started from, in order, and then its own."""
    start = job.task.start if isinstance(job.task, TableTask) else None
    simulated = summary.submitter == SIMULATOR
    own = TrainingData(
        dataset=job.dataset,
        sites=summary.sites,
        validation=job.training.validation,
        split="simulation" if simulated else "sites",
    )
    if not summary.holds_out_by_coins:
        own = own.model_copy(update={"split": "earlier release"})
    return [*(start.trained_on if isinstance(start, Start) else []), own]


def _coordinator_of(reference: str, folder: Path, remote: Remote | None) -> Remote | None:
    """The coordinator to ask for a job's id, or None if the reference is to a folder."""
    if (folder / reference).is_dir():
        return None
    if not JOB_ID.fullmatch(reference):
        raise InputError(
            f"There is no folder {folder / reference}. Name the folder that `simulate` or "
            "`job fetch` wrote, or a job's id."
        )
    if remote is None:
        raise InputError(
            f"There is no folder {folder / reference}. If {reference!r} is a job's id, give "
            f"--as DIR, or first run `blindsum job fetch {reference} --as DIR` in {folder}."
        )
    return remote


@contextlib.contextmanager
def _results(reference: str, folder: Path, remote: Remote | None) -> Iterator[Path]:
    """The results folder. That of a job's id is fetched, and lasts as long as the context."""
    if not (coordinator := _coordinator_of(reference, folder, remote)):
        yield folder / reference
        return
    _, ended = trained_job(reference, folder, coordinator)  # Another kind can be gigabytes.
    with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
        for name, data in coordinator.fetch(reference):
            if name in _NEEDED:
                Path(scratch, name).parent.mkdir(exist_ok=True)
                with Path(scratch, name).open("ab") as file:
                    file.write(data)
        _, fetched = read_job(Path(scratch))
        if fetched.rounds != ended.rounds:
            raise InputError(
                f"{reference}: {fetched.warnings[LOST_CHECKPOINT]}. To use that earlier model, "
                "write it to a folder with `blindsum job fetch`, and name the folder."
            )
        yield Path(scratch)


def results_folder(model_file: Path) -> Path:
    """The results folder that a model's file, such as `model/best.safetensors`, belongs to."""
    return model_file.parent.resolve().parent


def read_job(results: Path) -> tuple[Job, Summary]:
    """The settings and the summary of the job that wrote a results folder."""
    try:
        summary = Summary.model_validate_json((results / SUMMARY_FILE).read_bytes())
        evidence = Evidence.model_validate_json((results / EVIDENCE_FILE).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{results} has no readable {SUMMARY_FILE} and {EVIDENCE_FILE}, which say how its "
            "model was trained. Name the whole folder that `simulate` or `job fetch` wrote, or "
            "fetch the job again."
        ) from None
    return validate(Job, evidence.job, results / EVIDENCE_FILE), summary


def _require_model(reference: str, job: Job, summary: Summary) -> None:
    if not (isinstance(job.task, TableTask) and job.trains):
        raise InputError(f'{reference} trained no table model. Name a job of kind "table".')
    if not summary.ended:
        raise InputError(
            f"{reference} is {summary.state}. Wait until it ends, and fetch any folder again."
        )
    if not summary.rounds:
        raise InputError(f"{reference} {summary.state} before its first round, so has no model.")
