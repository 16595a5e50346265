"""A site's vector for the sums that train nothing: a table's statistics, and validation scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.model.batches import per_example, pick
from blindsum_client.executors.pytorch.table import TableModel
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource, clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.per_example import PerExampleGradients
from blindsum_client.executors.pytorch.training.plain_steps import even_chunks
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.metrics import Scorecard

_CPU = torch.device("cpu")


def statistics(context: TrainingContext, units: Units, bound: float, out: Floats) -> None:
    table = context.examples.table
    if table is None:
        raise InputError("Only a table has statistics.")
    if context.job.privacy.per_example:

        def rows(indices: Indices) -> Iterator[Piece]:
            for places in even_chunks(np.arange(len(indices)), context.chunk):
                yield Piece(places, torch.from_numpy(table.statistics(indices[places])))

        source = RowSource(rows, len(out), _CPU)
        out[:] = clipped_sum(source, units, bound, mean=True).numpy()
    else:
        _pool(context, map(table.statistics, even_chunks(units.examples, context.chunk)), out)


def _pool(context: TrainingContext, pieces: Iterator[Floats], out: Floats) -> int:
    """The sum of all rows; or their mean, when the whole site is one unit. Returns how many."""
    out[:] = 0
    count = 0
    for rows in pieces:
        out += rows.sum(axis=0)
        count += len(rows)
    if context.job.privacy.unit == "site":
        out /= max(count, 1)
    return count


class Scorer:
    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        task = context.task
        self._names = task.scores if isinstance(task, TableModel) else context.job.metric_names
        self._isolated = PerExampleGradients(context, self._stacked, len(self._names))

    @torch.no_grad()
    def score(self, units: Units, card: Scorecard, bound: float, out: Floats) -> None:
        context = self._context
        context.model.eval()
        if not context.job.privacy.per_example:
            count = _pool(context, map(card.rows, self._in_batches(units.examples)), out)
            sizes = np.ones(count, np.int64)
            if (table := context.examples.table) is not None:
                sizes = table.rows_of_each_person(units.examples)
            card.note_persons(out, sizes)
            return

        def rows(indices: Indices) -> Iterator[Piece]:
            for places, values, _ in self._isolated.rows(indices, units.weights is not None):
                columns = dict(zip(self._names, values.cpu().numpy().T, strict=True))
                yield Piece(places, torch.from_numpy(card.rows(columns)))

        source = RowSource(rows, card.length, _CPU)
        out[:] = clipped_sum(source, units, bound, mean=True).numpy()

    def _values(self, model: torch.nn.Module, batch: Any, size: int) -> dict[str, torch.Tensor]:
        task = self._context.task
        values = {"loss": per_example(task.loss(model, batch), size, "Task.loss")}
        metrics = task.metrics(model, batch)
        for name in self._names:
            if name in metrics:
                values[name] = per_example(metrics[name], size, f"The metric {name!r}")
            elif name != "loss":
                raise InputError(
                    f"[task.metrics] lists {name!r}, but Task.metrics does not return it. "
                    "Return it, or remove it from the job file."
                )
        return {
            name: value.to(self._context.device, torch.float64) for name, value in values.items()
        }

    def _stacked(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        values = self._values(model, batch, 1)
        return torch.cat([values[name] for name in self._names])

    def _in_batches(self, indices: Indices) -> Iterator[dict[str, Floats]]:
        context = self._context
        plan = even_chunks(indices, context.chunk)
        for size, batch in context.examples.batches(plan, context.job.training.loader_workers):
            try:
                found = [self._values(context.model, batch, size)]
            except TASK_ERRORS:
                found = list(self._one_by_one(batch, size))
            for values in found:
                yield {name: value.cpu().numpy() for name, value in values.items()}

    def _one_by_one(self, batch: Any, size: int) -> Iterator[dict[str, torch.Tensor]]:
        """For a loss that averages its batch, or a batch that one example spoils."""
        for place in range(size):
            try:
                yield self._values(self._context.model, pick(batch, place), 1)
            except TASK_ERRORS as error:
                self._context.tolerate(error, 1)
