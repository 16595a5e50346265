"""Running a task's code on a model without leaving any change in the model or the task."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.func import functional_call

from blindsum_common.tasks.api import Task

Measure: TypeAlias = Callable[[nn.Module, Any], torch.Tensor]

# A task may hold its whole dataset, which is too much to copy for each call.
_MOST_TASK_VALUES = 4096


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
        with self._temporary_attributes():
            result: torch.Tensor = functional_call(self._measured, tensors, (batch,))
        return result

    @contextlib.contextmanager
    def _temporary_attributes(self) -> Iterator[None]:
        """Give the task and each layer copies of their attributes, and restore them afterwards."""
        task, held = self._task, vars(self._task)
        roots = [self._model, *(value for value in held.values() if isinstance(value, nn.Module))]
        saved = {id(layer): (layer, vars(layer)) for root in roots for layer in root.modules()}
        inside = set(map(id, self._model.modules()))
        try:
            for key, (layer, attributes) in saved.items():
                # `functional_call` replaces the model's own, and keeps tied ones tied.
                replaced = ("_parameters", "_buffers") if key in inside else ()
                layer.__dict__ = {
                    name: dict(value) if name in replaced else _copy(value)
                    for name, value in attributes.items()
                }
            task.__dict__ = {name: _copy_if_small(value) for name, value in held.items()}
            yield
        finally:
            task.__dict__ = held
            for layer, attributes in saved.values():
                layer.__dict__ = attributes


def _copy_if_small(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value.clone() if value.numel() <= _MOST_TASK_VALUES else value
    if type(value) is np.ndarray:
        return value.copy() if value.size <= _MOST_TASK_VALUES else value
    small = type(value) in (list, dict, set, deque) and len(value) <= _MOST_TASK_VALUES
    return value.copy() if small else value


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is torch.Tensor:
        return value.clone()
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list:
        return [_copy(item) for item in value]
    return value.copy() if kind in (set, deque, np.ndarray) else value
