"""Reading a job file, and putting into an `evaluate` job the model that it names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from blindsum.models.trained import Remote, TrainedModel, trained_model, training_history
from blindsum_common.algorithms.validation.task import EvaluateTask, Trained
from blindsum_common.errors import InputError
from blindsum_common.job.load import read_job
from blindsum_common.job.spec import Job
from blindsum_common.settings.defaults import task_kind
from blindsum_common.settings.toml import validate
from blindsum_common.tasks.start import TrainingData

# A job file's path, or a dict of the same keys.
JobSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def folder_of(source: JobSource) -> Path:
    """Return the folder that a job's paths start from. For a dict it is the current one."""
    return Path() if isinstance(source, Mapping) else Path(source).parent


def load_with_model(
    source: JobSource,
    overrides: Mapping[str, Any] | None = None,
    remote: Remote | None = None,
    *,
    simulated: bool | None = False,
) -> Job:
    """Load a job of any kind. `simulated` says where it will run, and None means nowhere."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"A job is a file's path or a dict, and not a {type(source).__name__}.")
    raw = read_job(source if isinstance(source, Mapping) else Path(source), overrides)
    path = "The job" if isinstance(source, Mapping) else Path(source)
    task = raw.get("task")
    if not (isinstance(task, dict) and task_kind(task) == "evaluate"):
        return validate(Job, raw, path)
    if not (isinstance(reference := task.get("model"), str) and reference):
        raise InputError(
            f'{path}: add model = "..." under [task]: a job\'s id or a results folder.'
        )
    model = trained_model(reference, folder_of(source), remote)
    raw = _as_trained(raw, model.job)
    trained = _carried(model, raw["dataset"], simulated)
    job = validate(
        Job, raw | {"task": task | {"model": model.summary.id, "trained": trained}}, path
    )
    if isinstance(job.task, EvaluateTask) and simulated is False:
        why = job.task.trained.why_none_held_out
        if why and job.task.trainers(job) and not job.sites:
            raise InputError(
                f"{path}: {why}. Only sites that did not train it can score it, so list at least "
                f"one of those in sites = [...], among {job.min_sites} or more."
            )
    if simulated:
        _require_same_persons(job, model.job)
    return job


def held_out_warning(job: Job, sites: Mapping[str, Path]) -> str | None:
    """What must hold for a simulation to find a model's held-out units."""
    task = job.task
    if not (isinstance(task, EvaluateTask) and job.training.validation):
        return None
    if not any(site in sites for site in task.trainers(job)):
        return None
    return (
        "Sites find their held-out units only if they are given as in training: the same files, "
        "or the same --data and --split."
    )


def _carried(model: TrainedModel, dataset: object, simulated: bool | None) -> dict[str, Any]:
    """The job's `Trained`. A site that trained a starting model has trained this one too."""
    history = training_history(model.job, model.summary)
    if simulated is None:  # A job that will not run is taken to be where the model was trained.
        simulated = history[-1].split == "simulation"
    here = "simulation" if simulated else "sites"
    jobs = _jobs_on(dataset, history, here) or _jobs_on(model.job.dataset, history, here)
    why = {"sites": "not simulated", "simulation": "simulated"}
    lost = [it.split for it in jobs if it.split != here]
    return {
        "preprocessing": model.preprocessing.model_dump(mode="json"),
        "weights": Trained.encoded(model.preprocessing, model.tensors),
        "dataset": jobs[-1].dataset,
        "sites": sorted({site for it in jobs for site in it.sites}),
        "validation": min(it.validation for it in jobs),
        "split_lost": why.get(lost[0], lost[0]) if lost else "",
    }


def _jobs_on(dataset: object, history: list[TrainingData], here: str) -> list[TrainingData]:
    """The jobs that trained on a dataset, as far as they concern the sites that will score it.

    A simulated site is taken for a real one, or the reverse, only if they have the same name.
    """
    jobs = [it for it in history if it.dataset == dataset]
    alike = [it for it in jobs if (it.split == "simulation") == (here == "simulation")]
    sites = {site for it in [*alike, *jobs[-1:]] for site in it.sites}
    return [it for it in jobs if sites.intersection(it.sites)]


def _as_trained(raw: dict[str, Any], trained: Job) -> dict[str, Any]:
    """Take from the model's job what the file leaves unsaid: the rows, and whose they are."""
    raw = {"dataset": trained.dataset, "seed": trained.seed} | raw
    privacy = raw.get("privacy", {})
    if isinstance(privacy, dict) and trained.privacy.unit == "person" and "unit" not in privacy:
        raw["privacy"] = {"unit": "person", "person": trained.privacy.person} | privacy
    return raw


def _require_same_persons(job: Job, trained: Job) -> None:
    """A simulated site knows of persons only from the job, and holds out whole persons."""
    now, then = (
        it.privacy.person if it.privacy.unit == "person" else None for it in (job, trained)
    )
    if now != then and job.training.validation and job.dataset == trained.dataset:
        wanted = f"--person {then} and person privacy" if then else "no --person"
        raise InputError(
            f"To find the units that were held out, simulate with {wanted}, as in training."
        )
