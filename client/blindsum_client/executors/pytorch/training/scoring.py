"""A site's sum of validation scores, for a task in torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.model.batches import per_example
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource, clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.per_example import PerExampleGradients
from blindsum_client.executors.pytorch.training.plain_steps import even_chunks
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.metrics import Scorecard

_CPU = torch.device("cpu")


class Scorer:
    """Computes a task's loss and metrics on held-out examples, as the rows of a Scorecard."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self._names = context.job.task.metric_names
        self._per_example = PerExampleGradients(context, self._stacked, len(self._names))

    @torch.no_grad()
    def score(self, units: Units, card: Scorecard, out: Floats, most_units: int = 0) -> None:
        """Fill `out` with the scores. `most_units` is a public bound on the units, or zero."""
        context = self._context
        context.model.eval()
        if not context.job.privacy.per_example:
            out[:], count = 0, 0
            for values in self._in_batches(units.examples):
                out += (found := card.rows(values)).sum(axis=0)
                count += len(found)
            if context.job.privacy.unit == "site":  # The whole site is one unit.
                out /= max(count, 1)
            card.note_persons(out, np.ones(count, np.int64))
            return

        def rows(indices: Indices, seats: int) -> Iterator[Piece]:
            for piece in self._per_example.rows(indices, seats):
                columns = dict(zip(self._names, piece.rows.cpu().numpy().T, strict=True))
                yield Piece.of_rows(piece.places, torch.from_numpy(card.rows(columns)))

        source = RowSource(rows, card.length, _CPU)
        out[:] = clipped_sum(
            source, units, card.bound, context.seats(most_units), mean=True
        ).numpy()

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
        workers = context.job.training.loader_workers
        for members, batch in context.examples.indexed_batches(plan, workers):
            try:
                found = [self._values(context.model, batch, len(members))]
            except TASK_ERRORS:
                found = list(self._one_by_one(members, batch))
            for values in found:
                yield {name: value.cpu().numpy() for name, value in values.items()}

    def _one_by_one(self, indices: list[int], batch: Any) -> Iterator[dict[str, torch.Tensor]]:
        """Score each example alone, for a loss that averages or a batch that one example spoils."""
        for place in range(len(indices)):
            try:
                single = self._context.examples.one_of(indices, batch, place)
                yield self._values(self._context.model, single, 1)
            except TASK_ERRORS as error:
                self._context.tolerate(error, 1)
