"""Reading a job file, and putting into an `evaluate` job the model that it names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blindsum.models.trained import SIMULATOR, Remote, TrainedModel, trained_model
from blindsum_common.algorithms.validation.task import EvaluateTask, Trained
from blindsum_common.errors import InputError
from blindsum_common.job.load import read_job
from blindsum_common.job.spec import Job
from blindsum_common.settings.defaults import task_kind
from blindsum_common.settings.toml import validate


def load_with_model(
    path: Path,
    overrides: Mapping[str, Any] | None = None,
    remote: Remote | None = None,
    *,
    simulated: bool | None = False,
) -> Job:
    """Load a job of any kind. `simulated` says where it will run, and None means nowhere."""
    raw = read_job(path, overrides)
    task = raw.get("task")
    if not (isinstance(task, dict) and task_kind(task) == "evaluate"):
        return validate(Job, raw, path)
    if not (isinstance(reference := task.get("model"), str) and reference):
        raise InputError(
            f'{path}: add model = "..." under [task]: a job\'s id or a results folder.'
        )
    model = trained_model(reference, path.parent, remote)
    raw["task"] = task | {"model": model.summary.id, "trained": _carried(model, simulated)}
    job = validate(Job, _as_trained(raw, model.job), path)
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


def held_out_warning(job: Job, sites: Mapping[str, Path], split: str | None) -> str | None:
    """What must hold for a simulation to find a model's held-out units. Raises if it cannot."""
    task = job.task
    if not (isinstance(task, EvaluateTask) and job.training.validation):
        return None
    if not any(site in sites for site in task.trainers(job)):
        return None
    if split and task.columns and job.privacy.unit != "person":
        raise InputError(
            f"--split copies only the job's columns, so with {task.by!r} among them it would not "
            "hold out the units that training did. Train and evaluate with a file for each site."
        )
    return (
        "Sites find their held-out units only if they are given as in training: the same files, "
        "or the same --data and --split."
    )


def _carried(model: TrainedModel, simulated: bool | None) -> dict[str, Any]:
    lost = ""
    if not model.summary.holds_out_by_coins:
        lost = "earlier release"
    elif simulated is not None and simulated != (model.summary.submitter == SIMULATOR):
        lost = "not simulated" if simulated else "simulated"
    return {
        "preprocessing": model.preprocessing.model_dump(mode="json"),
        "weights": Trained.encoded(model.preprocessing, model.tensors),
        "dataset": model.job.dataset,
        "sites": model.summary.sites,
        "validation": model.job.training.validation,
        "split_lost": lost,
    }


def _as_trained(raw: dict[str, Any], trained: Job) -> dict[str, Any]:
    """Take from the model's job what the file leaves unsaid: the rows, and whose they are."""
    raw = {"dataset": trained.dataset, "seed": trained.seed} | raw
    privacy, data = raw.get("privacy", {}), raw.get("data", {})
    if isinstance(privacy, dict) and trained.privacy.unit == "person" and "unit" not in privacy:
        raw["privacy"] = {"unit": "person", "person": trained.privacy.person} | privacy
    earlier = trained.model_dump(mode="json", exclude_none=True).get("data")
    if earlier and isinstance(data, dict) and isinstance(own := data.get("derive", {}), dict):
        derived = earlier.get("derive", {})
        for name in derived.keys() & own.keys():
            if derived[name] != own[name]:
                raise InputError(
                    f"The model derives {name!r} itself. Remove it from [data.derive]."
                )
        raw["data"] = earlier | data | {"derive": derived | own}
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
