"""A gradient or a score for each example, which no other example can change.

Whether an example goes through `vmap` or a loop depends on its form alone. Under `vmap` it keeps
the slot that it drew, in a batch of one size, also while a failure is halved until it is alone.
"""

import contextlib
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.func import grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.model.batches import (
    count_elements,
    form,
    map_tensors,
    per_example,
    to_device,
)
from blindsum_client.executors.pytorch.model.scratch import Measure, ScratchModel
from blindsum_client.executors.pytorch.training import ghost
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.ghost import GradientLayout
from blindsum_client.executors.pytorch.training.slots import assign_random_slots
from blindsum_common.arrays import Indices

_MAX_FORMS = 10_000
# Slots fill more evenly the more examples are dealt at once.
_READ_AHEAD_VALUES = 2**24


def gradients(context: TrainingContext) -> "PerExampleGradients":
    """Rows are gradients of the loss, over `Weights.trainable` in its order."""

    def loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        return per_example(context.task.loss(model, batch), 1, "Task.loss")[0]

    trainable = context.weights.trainable
    return PerExampleGradients(
        context, loss, sum(tensor.numel() for tensor in trainable.values()), trainable
    )


class _SharedTablesOnly(TorchFunctionMode):
    """Fails under `vmap` if an embedding table is computed from the example.

    `vmap` joins such tables end to end, so an index out of range would reach a neighbour's.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "embedding" in getattr(func, "__name__", ""):
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    value.detach()[:1].sum().item()  # Raises if it differs between examples.
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Method:
    """How all examples of one form are computed."""

    slots: int  # One means a loop.
    ghosts: Mapping[str, nn.Linear] = field(default_factory=dict)
    packing: GradientLayout | None = None


class PerExampleGradients:
    """Rows of `measure`, or of its gradient by some tensors. A failed example's row is NaN."""

    def __init__(
        self,
        context: TrainingContext,
        measure: Measure,
        width: int,
        by: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._context = context
        self._run = ScratchModel(context.task, context.model, measure)
        self._by = by or {}
        self._methods: dict[Hashable, _Method] = {}
        self.source = RowSource(self.rows, width, context.device)

    def rows(self, indices: Indices) -> Iterator[Piece]:
        if (whole := self._context.examples.whole) and len(indices):
            first = whole(indices[:1])
            method = self._method(form(first), first)
            for places, slots in assign_random_slots(len(indices), method.slots):
                yield Piece(
                    places, self._compute(method, whole(indices[places]), slots), method.packing
                )
            return
        groups: dict[Hashable, dict[int, Any]] = {}
        held = 0
        for place, index in enumerate(indices.tolist()):
            try:
                single = self._context.examples.alone(index)
                groups.setdefault(form(single), {})[place] = single
                held += count_elements(single) + 1
            except TASK_ERRORS as error:
                yield Piece(np.array([place]), self._failed(error, self.source.width))
            if held > _READ_AHEAD_VALUES or place == len(indices) - 1:
                for key, group in groups.items():
                    yield from self._group_rows(key, np.array([*group]), [*group.values()])
                groups, held = {}, 0

    def _group_rows(self, key: Hashable, places: Indices, singles: list[Any]) -> Iterator[Piece]:
        method = self._method(key, singles[0])
        for chosen, slots in assign_random_slots(len(singles), method.slots):
            batch = singles[chosen[0]]
            if len(chosen) > 1:
                batch = map_tensors(default_collate([singles[at] for at in chosen]), _unnested)
            yield Piece(places[chosen], self._compute(method, batch, slots), method.packing)

    def _method(self, key: Hashable, single: Any) -> _Method:
        """Tried with zeros for data and weights, so that who brought the form, or when, is moot."""
        if key not in self._methods:
            if len(self._methods) >= _MAX_FORMS:
                self._methods.clear()
            self._methods[key] = _Method(1)
            with contextlib.suppress(*TASK_ERRORS), self._run.on_zeros():
                blank = map_tensors(single, torch.zeros_like)
                if (method := self._vectorised(blank)).slots > 1:
                    # Also as it will really run, since a mode turns off some of torch's fast paths.
                    for mode in (_SharedTablesOnly(), contextlib.nullcontext()):
                        with mode:
                            self._together(replace(method, slots=1), blank, np.arange(1))
                    self._methods[key] = method
        return self._methods[key]

    def _vectorised(self, blank: Any) -> _Method:
        context, ghosts = self._context, ghost.large_linear_layers(self._context.model, self._by)
        # A person's rows are added before their norm is taken, so they have to be written out.
        if ghosts and context.job.privacy.unit == "record":
            ghosts = ghost.factorable(
                ghosts, lambda it: self._run(it, to_device(blank, context.device))
            )
            blocks = (tuple(t.shape) if n in ghosts else (t.numel(),) for n, t in self._by.items())
            packing = GradientLayout(tuple(blocks))
            if ghosts:
                return _Method(context.slots(sum(packing.widths)), ghosts, packing)
        return _Method(context.slots(sum(t.numel() for t in context.weights.trainable.values())))

    def _compute(self, method: _Method, batch: Any, slots: Indices) -> torch.Tensor:
        try:
            return self._together(method, batch, slots) if method.slots > 1 else self._alone(batch)
        except TASK_ERRORS as error:
            if len(slots) == 1:
                packing = method.packing
                return self._failed(error, sum(packing.widths) if packing else self.source.width)
        halves = slice(len(slots) // 2), slice(len(slots) // 2, None)
        return torch.cat(
            [self._compute(method, map_tensors(batch, itemgetter(h)), slots[h]) for h in halves]
        )

    def _together(self, method: _Method, batch: Any, slots: Indices) -> torch.Tensor:
        ghosts, device = method.ghosts, self._context.device
        taken = torch.from_numpy(slots).to(device)

        def seated(column: torch.Tensor) -> torch.Tensor:
            """Each example as a batch of one, in its slot, among zeros.

            One seat is always empty: if zeros raise, they must do so for a full batch too.
            """
            seats = column.new_zeros((method.slots + 1, *column.shape[1:]))
            return seats.index_copy_(0, taken, column).unsqueeze(1)

        def tapped(given: dict[str, torch.Tensor], batch: Any) -> Any:
            with ghost.tapped(ghosts, given) as inputs:
                return self._run({k: v for k, v in given.items() if k not in ghosts}, batch), inputs

        given = {
            name: (tensor.new_zeros(len(tensor)) if name in ghosts else self._run.copy(tensor))
            for name, tensor in self._by.items()
        }
        function = grad(tapped, has_aux=True) if self._by else tapped
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            found, inputs = vmap(function, in_dims=(None, 0), randomness="different")(
                given, map_tensors(to_device(batch, device), seated)
            )
        parts = [] if self._by else [found]
        for name in self._by:
            parts += [found[name], inputs[name]] if name in ghosts else [found[name]]
        return _joined([part.index_select(0, taken) for part in parts], len(slots))

    def _alone(self, single: Any) -> torch.Tensor:
        given = {name: self._run.copy(it).requires_grad_() for name, it in self._by.items()}
        found = self._run(given, to_device(single, self._context.device))
        if not given:
            return _joined([found], 1)
        parts = torch.autograd.grad(found, list(given.values()), materialize_grads=True)
        return _joined([part.to_dense() for part in parts], 1)

    def _failed(self, error: BaseException, width: int) -> torch.Tensor:
        self._context.skipped.add(error)
        return torch.full((1, width), math.nan, dtype=torch.float64, device=self._context.device)


def _unnested(column: torch.Tensor) -> torch.Tensor:
    return column[:, 0]


def _joined(parts: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    widths = [part.numel() // count for part in parts]
    rows = parts[0].new_empty((count, sum(widths)), dtype=torch.float64)
    for part, columns in zip(parts, rows.split(widths, dim=1), strict=True):
        columns.copy_(part.detach().reshape(columns.shape))
    return rows
