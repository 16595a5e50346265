"""A gradient or a score for each example, which no other example can change.

Whether an example goes through `vmap` or a loop depends on its form alone. Under `vmap` it keeps
the slot that it drew, in a batch of one size, also while a failure is halved until it is alone.
"""

import contextlib
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.func import grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from blindsum.arrays import Indices
from blindsum_client.training.batches import form, map_tensors, per_example, to_device
from blindsum_client.training.clipping import Piece, RowSource
from blindsum_client.training.failures import TASK_ERRORS
from blindsum_client.training.scratch import Measure, ScratchModel
from blindsum_client.training.slots import deal
from blindsum_client.training.workbench import Workbench

_MAX_FORMS = 10_000


def gradients(bench: Workbench) -> "Isolated":
    """Rows are gradients of the loss, over `Weights.trainable` in its order."""

    def loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        return per_example(bench.task.loss(model, batch), 1, "Task.loss")[0]

    trainable = bench.weights.trainable
    return Isolated(bench, loss, sum(tensor.numel() for tensor in trainable.values()), trainable)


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


class Isolated:
    """Rows of `measure`, or of its gradient by some tensors. A failed example's row is NaN."""

    def __init__(
        self,
        bench: Workbench,
        measure: Measure,
        width: int,
        by: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._bench = bench
        self._run = ScratchModel(bench.task, bench.model, measure)
        self._by = by or {}
        self._vectorises: dict[Hashable, bool] = {}
        self._size = bench.slots
        self.source = RowSource(self.rows, width, bench.device)

    def rows(self, indices: Indices) -> Iterator[Piece]:
        table = self._bench.examples.table
        for places, slots in deal(len(indices), self._size):
            if table is None:
                yield places, self._by_form(indices[places], slots)
            else:
                yield (
                    places,
                    self._together(self._seated(table.take(indices[places]), slots), slots),
                )

    def _seated(self, batch: Any, slots: Indices) -> Any:
        def seat(column: torch.Tensor) -> torch.Tensor:
            seats = column.new_zeros((self._size, *column.shape[1:]))
            return seats.index_copy_(0, torch.from_numpy(slots), column).unsqueeze(1)

        return map_tensors(batch, seat)

    def _by_form(self, indices: Indices, slots: Indices) -> torch.Tensor:
        groups: dict[Hashable, dict[int, Any]] = {}
        for slot, index in zip(slots.tolist(), indices.tolist(), strict=True):
            try:
                single = self._bench.examples.alone(index)
                groups.setdefault(form(single), {})[slot] = single
            except TASK_ERRORS as error:
                self._bench.skipped.add(error)
        found = []
        for key, group in groups.items():
            if self._can_vectorise(key, next(iter(group.values()))):
                found.append(self._halving(group))
            else:
                found.append(self._looping(list(group.values())))
        if len(found) == 1 and len(found[0]) == len(slots):
            return found[0]
        rows = self.source.zeros(len(slots)).fill_(math.nan)
        for group, part in zip(groups.values(), found, strict=True):
            rows[np.searchsorted(slots, list(group))] = part
        return rows

    def _can_vectorise(self, key: Hashable, single: Any) -> bool:
        """Tried on zeros, so that no example's values decide it for the others."""
        if self._size == 1:
            return False
        if key not in self._vectorises:
            if len(self._vectorises) >= _MAX_FORMS:
                self._vectorises.clear()
            try:
                blank = map_tensors(single, torch.zeros_like)
                # Also as it will really run, since a mode turns off some of torch's fast paths.
                for mode in (_SharedTablesOnly(), contextlib.nullcontext()):
                    with mode:
                        self._together(default_collate([blank, blank]), np.arange(2))
                self._vectorises[key] = True
            except TASK_ERRORS:
                self._vectorises[key] = False
        return self._vectorises[key]

    def _halving(self, group: dict[int, Any]) -> torch.Tensor:
        seated = list(group.items())
        try:
            blank = map_tensors(seated[0][1], torch.zeros_like)
            stacked = default_collate([group.get(slot, blank) for slot in range(self._size)])
            return self._together(stacked, np.array(list(group)))
        except TASK_ERRORS as error:
            if len(group) == 1:
                return self._failed(error)
        half = len(seated) // 2
        return torch.cat([self._halving(dict(seated[:half])), self._halving(dict(seated[half:]))])

    def _together(self, stacked: Any, slots: Indices) -> torch.Tensor:
        function = grad(self._run) if self._by else self._run
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            found: Any = vmap(function, in_dims=(None, 0), randomness="different")(
                self._copies(), to_device(stacked, self._bench.device)
            )
        parts = [found[name] for name in self._by] if self._by else [found]
        taken = torch.from_numpy(slots).to(self._bench.device)
        return self._joined([part.index_select(0, taken) for part in parts], len(slots))

    def _looping(self, singles: list[Any]) -> torch.Tensor:
        rows = [self._alone(single) for single in singles]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _alone(self, single: Any) -> torch.Tensor:
        try:
            given = {name: copy.requires_grad_() for name, copy in self._copies().items()}
            found = self._run(given, to_device(single, self._bench.device))
            if not given:
                return self._joined([found], 1)
            parts = torch.autograd.grad(found, list(given.values()), materialize_grads=True)
            return self._joined([part.to_dense() for part in parts], 1)
        except TASK_ERRORS as error:
            return self._failed(error)

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self._by.items()}

    def _failed(self, error: BaseException) -> torch.Tensor:
        self._bench.skipped.add(error)
        return self.source.zeros(1).fill_(math.nan)

    def _joined(self, parts: Sequence[torch.Tensor], count: int) -> torch.Tensor:
        shape = count, self.source.width
        rows = torch.empty(shape, dtype=torch.float64, device=self._bench.device)
        widths = [part.numel() // count for part in parts]
        for part, columns in zip(parts, rows.split(widths, dim=1), strict=True):
            columns.copy_(part.detach().reshape(columns.shape))
        return rows
