"""Running a task's code on a model without leaving any change in the model or the task."""

import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.func import functional_call

from blindsum_client.executors.pytorch.model.generators import is_task_code
from blindsum_common.tasks.api import Task

Measure: TypeAlias = Callable[[nn.Module, Any], torch.Tensor]

# A task may hold its whole dataset, which is too much to copy for each call.
_MOST_TASK_VALUES = 4096
# How far to look into its containers and helpers, and the longest container to look into.
_DEPTH, _MOST_ITEMS = 4, 64
_CONTAINERS = list, dict, set, deque, defaultdict, OrderedDict, Counter


class _Measured(nn.Module):
    """A module whose forward pass is `measure(model, batch)`.

    `functional_call` runs only a forward method, while a task may use any part of its model.
    """

    def __init__(self, model: nn.Module, measure: Measure) -> None:
        super().__init__()
        self.model = model
        self._measure = measure

    def forward(self, batch: Any) -> torch.Tensor:
        return self._measure(self.model, batch)


class ScratchModel:
    """Calls `measure` on fresh copies of the tensors, and undoes its writes to layers and task.

    Otherwise a layer that writes to a buffer, a weight or an attribute could carry one unit's data
    into the next unit's gradient, or into the update, outside the clipping.
    """

    def __init__(self, task: Task, model: nn.Module, measure: Measure) -> None:
        self._task = task
        self._model = model
        self._measured = _Measured(model, measure)
        self._zeros = False

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a detached copy of a tensor, or zeros within `on_zeros`."""
        return torch.zeros_like(tensor) if self._zeros else tensor.detach().clone()

    @contextlib.contextmanager
    def on_zeros(self) -> Iterator[None]:
        """Make every copy zero within this context, whatever weights the coordinator has sent."""
        self._zeros = True
        try:
            yield
        finally:
            self._zeros = False

    def __call__(self, given: Mapping[str, torch.Tensor], batch: Any) -> torch.Tensor:
        """Measure a batch. `given` replaces some parameters by name, and must hold copies too."""
        own = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        tensors = {
            f"model.{name}": given[name] if name in given else self.copy(tensor)
            for name, tensor in own.items()
        }
        with temporary_attributes(self._task, self._model):
            result: torch.Tensor = functional_call(self._measured, tensors, (batch,))
        return result


@contextlib.contextmanager
def temporary_attributes(task: Task, model: nn.Module | None = None) -> Iterator[None]:
    """Give the task, its helpers and each layer copies of their attributes, and restore them after.

    The parameters and buffers of `model` are left for `functional_call` to replace, which keeps
    tied ones tied.
    """
    inside = set(map(id, model.modules())) if model is not None else set()
    held = [model, *_held_by(task)]
    layers = [layer for root in held if isinstance(root, nn.Module) for layer in root.modules()]
    saved = {id(it): (it, dict(vars(it))) for it in (task, *filter(is_helper, held), *layers)}
    try:
        for key, (owner, attributes) in saved.items():
            replaced = ("_parameters", "_buffers") if key in inside else ()
            copy = _copy if isinstance(owner, nn.Module) else _copy_if_small
            copies = {
                name: dict(value) if name in replaced else copy(value)
                for name, value in attributes.items()
            }
            if not isinstance(owner, nn.Module):
                copies = _class_containers(type(owner)) | copies
            vars(owner).update(copies)
        yield
    finally:
        for owner, attributes in saved.values():
            vars(owner).clear()
            vars(owner).update(attributes)


def _held_by(task: Task) -> list[Any]:
    """Return the task's attributes, and what its helpers and short containers hold in turn."""
    found: list[Any] = []
    level = [*vars(task).values()]
    for _ in range(_DEPTH):
        found += level
        level = [item for value in level for item in _items(value)]
    return found


def _items(value: Any) -> Iterable[Any]:
    if type(value) in (*_CONTAINERS, tuple) and len(value) <= _MOST_ITEMS:
        return value.values() if isinstance(value, dict) else value
    return vars(value).values() if is_helper(value) and not isinstance(value, nn.Module) else ()


def is_helper(value: Any) -> bool:
    """Return whether a value is an object with attributes, of a class in the task's own code."""
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return has_attributes and is_task_code(type(value).__module__)


def _class_containers(kind: type) -> dict[str, Any]:
    """Return copies of the lists, dictionaries and sets that an object shares with its class."""
    shared = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    return {
        name: _copy_if_small(value)
        for name, value in shared.items()
        if type(value) in _CONTAINERS and not name.startswith("__")
    }


def _copy_if_small(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) is torch.Tensor:
        return value.clone() if value.numel() <= _MOST_TASK_VALUES else value
    if type(value) is np.ndarray:
        return value.copy() if value.size <= _MOST_TASK_VALUES else value
    if type(value) not in _CONTAINERS or len(value) > _MOST_TASK_VALUES:
        return value
    copy = value.copy()
    if depth and len(value) <= _MOST_ITEMS and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            copy[key] = _copy_if_small(value[key], depth - 1)
    return copy


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is torch.Tensor:
        return value.clone()
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list:
        return [_copy(item) for item in value]
    return value.copy() if kind in (set, deque, np.ndarray) else value
