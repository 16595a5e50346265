"""A gradient or a score for each example, which no other example can change.

Whether an example goes through `vmap` or a loop depends on its form alone, and a chunk that fails
is halved until the failure is alone. So what an example gives never depends on its neighbours.
"""

import contextlib
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.func import grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from blindsum.arrays import Indices
from blindsum_client.training.batches import form, map_tensors, per_example, to_device
from blindsum_client.training.clipping import RowSource
from blindsum_client.training.failures import TASK_ERRORS
from blindsum_client.training.scratch import Measure, ScratchModel
from blindsum_client.training.workbench import Workbench

# How many values of rows to hold at once.
_CPU_VALUES, _GPU_VALUES = 2**21, 2**27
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
        values = _CPU_VALUES if bench.device.type == "cpu" else _GPU_VALUES
        chunk = min(max(values // width, 1), 2 * bench.chunk)
        self.source = RowSource(self.rows, width, chunk, bench.device)

    def rows(self, indices: Indices) -> torch.Tensor:
        bench = self._bench
        rows = torch.empty(
            (len(indices), self.source.width), dtype=torch.float64, device=bench.device
        )
        if bench.examples.table is not None:
            batch = bench.examples.table.take(indices)
            self._together(map_tensors(batch, lambda tensor: tensor.unsqueeze(1)), rows)
            return rows
        groups: dict[Hashable, dict[int, Any]] = {}
        for place, index in enumerate(indices.tolist()):
            try:
                single = bench.examples.alone(index)
                groups.setdefault(form(single), {})[place] = single
            except TASK_ERRORS as error:
                self._fail(rows[place], error)
        for key, group in groups.items():
            part = rows if len(group) == len(rows) else rows[: len(group)].clone()
            singles = list(group.values())
            if self._can_vectorise(key, singles[0]):
                self._halving(singles, part)
            else:
                self._looping(singles, part)
            if part is not rows:
                rows[list(group)] = part
        return rows

    def _can_vectorise(self, key: Hashable, single: Any) -> bool:
        """Tried on zeros, so that no example's values decide it for the others."""
        if self.source.chunk == 1:
            return False
        if key not in self._vectorises:
            if len(self._vectorises) >= _MAX_FORMS:
                self._vectorises.clear()
            try:
                blank = map_tensors(single, torch.zeros_like)
                # Also as it will really run, since a mode turns off some of torch's fast paths.
                for mode in (_SharedTablesOnly(), contextlib.nullcontext()):
                    with mode:
                        self._together(default_collate([blank, blank]), self.source.zeros(2))
                self._vectorises[key] = True
            except TASK_ERRORS:
                self._vectorises[key] = False
        return self._vectorises[key]

    def _halving(self, singles: list[Any], rows: torch.Tensor) -> None:
        try:
            self._together(default_collate(singles), rows)
            return
        except TASK_ERRORS as error:
            if len(singles) == 1:
                self._fail(rows, error)
                return
        half = len(singles) // 2
        self._halving(singles[:half], rows[:half])
        self._halving(singles[half:], rows[half:])

    def _together(self, stacked: Any, rows: torch.Tensor) -> None:
        function = grad(self._run) if self._by else self._run
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            found: Any = vmap(function, in_dims=(None, 0), randomness="different")(
                self._copies(), to_device(stacked, self._bench.device)
            )
        _write([found[name] for name in self._by] if self._by else [found], rows)

    def _looping(self, singles: list[Any], rows: torch.Tensor) -> None:
        for single, row in zip(singles, rows.split(1), strict=True):
            try:
                given = {name: copy.requires_grad_() for name, copy in self._copies().items()}
                found = self._run(given, to_device(single, self._bench.device))
                if given:
                    parts = torch.autograd.grad(found, list(given.values()), materialize_grads=True)
                    _write([part.to_dense() for part in parts], row)
                else:
                    _write([found], row)
            except TASK_ERRORS as error:
                self._fail(row, error)

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self._by.items()}

    def _fail(self, rows: torch.Tensor, error: BaseException) -> None:
        rows.fill_(math.nan)
        self._bench.skipped.add(error)


def _write(parts: Sequence[torch.Tensor], rows: torch.Tensor) -> None:
    widths = [part.numel() // len(rows) for part in parts]
    for part, columns in zip(parts, rows.split(widths, dim=1), strict=True):
        columns.copy_(part.detach().reshape(columns.shape))
