"""Finding what a task's layers store in training, which record and person privacy discard."""

from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.checks.dry_run import DryRun
from blindsum_client.executors.pytorch.checks.synthetic import Pool
from blindsum_client.executors.pytorch.model.scratch import is_helper

_TORCHS_OWN = set(vars(nn.Module()))
_DEPTH, _MOST_ITEMS = 3, 64
_TASK = "The task"
# A stored value's owner (a layer or the task), its name, and whether it is in the state dict.
_Place = tuple[str, str, bool]


def find_layer_state(dry: DryRun, pool: Pool) -> dict[str, list[str]]:
    """Return, by layer, the names of the state that training writes and that matters later.

    Such state is a tensor of the state dict, an attribute that goes on changing, or anything that
    changes a later loss. A cache, or a copy of the last output, is none of these.
    """
    half = len(pool) // 2

    def loss(first: int, training: bool, seed: int) -> torch.Tensor:
        found, _ = dry.call(dry.task.loss, pool.batch(range(first, first + half)), training, seed)
        return torch.as_tensor(found).detach().cpu().double()

    def twice() -> list[dict[_Place, Hashable]]:
        states = [_state(dry)]
        for _ in range(2):
            loss(0, True, 1)
            states.append(_state(dry))
        return states

    def matters(training: bool) -> bool:
        fresh, again = (dry.on_copy(lambda: loss(half, training, 0)) for _ in range(2))
        later = dry.on_copy(lambda: (loss(0, True, 1), loss(half, training, 0))[1])
        moved = (later - fresh).abs() > dry.tolerance(fresh, later)
        return torch.equal(fresh, again) and bool(moved.any())

    try:
        before, once, again = dry.on_copy(twice)
        written = [place for place in once if once[place] != before.get(place)]
        needed = [
            place
            for place in written
            if place[0] != _TASK and (place[2] or once[place] != again.get(place))
        ]
        if written and not needed and (matters(True) or matters(False)):
            needed = written
    except TASK_ERRORS:
        return {}
    found: dict[str, list[str]] = {}
    for holder, name, _ in needed:
        found.setdefault(holder, []).append(name)
    return found


def _state(dry: DryRun) -> dict[_Place, Hashable]:
    """Return a fingerprint of every attribute, parameter and buffer of the task and its layers."""
    state: dict[_Place, Hashable] = {}
    layers = dict(dry.model.named_modules())
    inside = set(layers.values())
    for name, value in vars(dry.task).items():
        if not isinstance(value, nn.Module):
            state[_TASK, name, False] = _fingerprint(vars(value) if is_helper(value) else value)
            continue
        layers |= {  # A loss may be a module of its own.
            path: layer
            for path, layer in value.named_modules(prefix=f"Task.{name}")
            if layer not in inside
        }
    for path, layer in layers.items():
        holder = f"{path or 'The model'} ({type(layer).__name__})"
        for name, tensor in (layer._parameters | layer._buffers).items():
            state[holder, name, name not in layer._non_persistent_buffers_set] = _fingerprint(
                tensor
            )
        for name, value in vars(layer).items():
            if name not in _TORCHS_OWN:
                state[holder, name, False] = _fingerprint(value)
    return state


def _fingerprint(value: Any, depth: int = _DEPTH) -> Hashable:
    """Return a small fingerprint of a value, which almost surely changes after any write to it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(np.float64))
    if isinstance(value, torch.Tensor):
        values = value.detach().to_dense().flatten().float().nan_to_num(0, 0, 0)
        return value.shape, repr([float(it.sum()) for it in (values, values[::2], values.square())])
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | deque | set):
        items = list(value)[-_MOST_ITEMS:] if depth else []
        return len(value), *(_fingerprint(item, depth - 1) for item in items)
    return None
