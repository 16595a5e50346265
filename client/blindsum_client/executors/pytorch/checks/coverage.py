"""Checks that a task's code and model can do what the job asks of them. They read no data."""

import inspect
from collections.abc import Iterator
from typing import get_origin, get_type_hints

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.pooling import _MaxPoolNd
from torch.utils.data import DataLoader, IterableDataset

from blindsum_client.executors.pytorch.checks.behaviour import TaskChecker, needs_behaviour_checks
from blindsum_client.executors.pytorch.model.normalisation import (
    FixedStatistics,
    Norm,
    has_statistics,
)
from blindsum_client.executors.pytorch.model.pooling import may_miss_the_input
from blindsum_client.executors.pytorch.model.roles import build_manifest
from blindsum_common.algorithms.training.queries import assesses
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.python import PythonTask
from blindsum_common.text import count_of, listing

NEEDS_INDEXING = (
    "Task.data must return a dataset with __len__ and __getitem__, not an iterable dataset or a "
    "DataLoader: each site draws its own samples, so a custom sampler cannot be used."
)
_KEEP_STATISTICS = (
    "To keep pretrained statistics, fixed, call .eval() on the model or these layers in Task.model."
)


def overrides(task: Task, method: str) -> bool:
    """Return whether the task replaces this method of `Task` with its own."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in model.modules())


def require_dp_compatible(task: Task, model: nn.Module, job: Job) -> None:
    """Raise InputError, listing every problem, if record or person DP cannot cover the task."""
    if not job.privacy.per_example:
        return
    problems = [*_normalisation_problems(model), *_layer_problems(model)]
    if overrides(task, "train"):
        problems.append(
            "Task.train is overridden, so gradients would not be clipped. Remove it; "
            "Task.optimizer and Task.schedule still apply."
        )
    if _returns_a_stream(task):
        problems.append(NEEDS_INDEXING)
    if not problems and needs_behaviour_checks(job):
        build_manifest(model, job)  # Refuses a model that cannot be federated, before it is run.
        problems = TaskChecker(task, model, job, torch.device("cpu")).from_code()
    if problems:
        raise InputError(uncovered(job, problems))


def uncovered(job: Job, problems: list[str]) -> str:
    """Return the error message for a task that the job's unit of privacy cannot cover."""
    return (
        f'Differential privacy with privacy.unit = "{job.privacy.unit}" cannot cover this task:\n'
        + "".join(f"  - {problem}\n" for problem in problems)
        + 'Change these, or use privacy.unit = "site".'
    )


def require_task_methods(task: Task, job: Job) -> None:
    """Raise InputError if `Task.data` is a stream, or the job needs a method the task lacks."""
    if _returns_a_stream(task):
        raise InputError(NEEDS_INDEXING)
    if isinstance(job.task, PythonTask) and assesses(job) and not overrides(task, "histograms"):
        raise InputError(
            "The job lists [task.histograms], but the task has no histograms method. Add one that "
            "returns each example's bin under each name."
        )
    if not isinstance(job.task, PythonTask) or not job.training.validation:
        return
    if (listed := sorted(job.task.metrics.keys() - {"loss"})) and not overrides(task, "metrics"):
        raise InputError(
            f"[task.metrics] lists {', '.join(listed)}, but the task has no metrics method. "
            "Add one that returns a value for each example under each name."
        )


def require_persons(task: Task, job: Job) -> None:
    """Raise InputError if the job protects persons and the task has no `persons` method."""
    if job.privacy.unit == "person" and not overrides(task, "persons"):
        raise InputError(
            'privacy.unit = "person" needs the person of each example. Add a persons method to '
            "the task."
        )


def _normalisation_problems(model: nn.Module) -> Iterator[str]:
    """Yield one problem for all the layers that are refused for the same reason."""
    training: dict[str, Norm] = {}
    bare: dict[str, Norm] = {}
    instance: dict[str, Norm] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, FixedStatistics):
            continue
        what = _described(name, layer)
        if isinstance(layer, Norm) and isinstance(layer, LazyModuleMixin):
            yield f"{what} is a lazy layer. Give it its sizes, or run the model once in Task.model."
        elif isinstance(layer, _BatchNorm):
            (training if has_statistics(layer) else bare)[what] = layer
        elif isinstance(layer, _InstanceNorm) and layer.track_running_stats:
            instance[what] = layer
    if training:
        yield (
            f"{count_of(len(training), 'BatchNorm layer')} in training mode would mix the examples "
            f"of a batch: {listing([*training], 3)}. {_KEEP_STATISTICS} To train from scratch, "
            f"{_group_norm_remedy(training)}"
        )
    if bare:
        yield (
            f"{count_of(len(bare), 'BatchNorm layer')} without running statistics in the state "
            f"dict would mix the examples of a batch: {listing([*bare], 3)}. Use pretrained ones, "
            f"with track_running_stats=True and in eval mode, or {_group_norm_remedy(bare)}"
        )
    if instance:
        yield (
            f"{count_of(len(instance), 'InstanceNorm layer')} would keep statistics of the data: "
            f"{listing([*instance], 3)}. {_KEEP_STATISTICS} To train from scratch, use "
            "track_running_stats=False."
        )


def _group_norm_remedy(layers: dict[str, Norm]) -> str:
    channels = next(iter(layers.values())).num_features
    groups = max((g for g in range(2, 33) if channels % g == 0 and channels > g), default=1)
    return f"replace each with GroupNorm, such as nn.GroupNorm({groups}, {channels}) for the first."


def _described(name: str, layer: nn.Module) -> str:
    return f"{name or 'The model'} ({type(layer).__name__})"


def _layer_problems(model: nn.Module) -> Iterator[str]:
    for name, layer in model.named_modules():
        what = _described(name, layer)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            yield f"{what} rewrites the rows that the data look up. Give it max_norm=None."
        elif isinstance(layer, _MaxPoolNd) and may_miss_the_input(layer.padding, layer.dilation):
            yield f"{what} can reach into the next example. Pad before it, and give it padding=0."
        elif isinstance(layer, torch.jit.ScriptModule | nn.DataParallel):
            yield f"{what} hides its layers from these checks. Use the plain module."


def _returns_a_stream(task: Task) -> bool:
    """Return whether `Task.data` is a generator, or is annotated to return an iterable.

    That is all that can be told without opening data. Each site checks the dataset itself.
    """
    if inspect.isgeneratorfunction(task.data):
        return True
    try:
        declared = get_type_hints(task.data).get("return")
    except (NameError, TypeError, AttributeError, SyntaxError):
        return False
    declared = get_origin(declared) or declared
    return isinstance(declared, type) and issubclass(declared, IterableDataset | DataLoader)
