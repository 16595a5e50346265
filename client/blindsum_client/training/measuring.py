"""A site's vector for the sums that train nothing: a table's statistics, and validation scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from blindsum.arrays import Floats, Indices
from blindsum.errors import InputError
from blindsum.metrics import Scorecard
from blindsum_client.training.batches import per_example, pick
from blindsum_client.training.clipping import Piece, RowSource, clipped_sum
from blindsum_client.training.failures import TASK_ERRORS
from blindsum_client.training.isolation import Isolated
from blindsum_client.training.plain_steps import even_chunks
from blindsum_client.training.table import TableModel
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench

_CPU = torch.device("cpu")


def statistics(bench: Workbench, units: Units, bound: float, out: Floats) -> None:
    table = bench.examples.table
    if table is None:
        raise InputError("Only a table has statistics.")
    if bench.job.privacy.per_example:

        def rows(indices: Indices) -> Iterator[Piece]:
            for places in even_chunks(np.arange(len(indices)), bench.chunk):
                yield Piece(places, torch.from_numpy(table.statistics(indices[places])))

        source = RowSource(rows, len(out), _CPU)
        out[:] = clipped_sum(source, units, bound, mean=True).numpy()
    else:
        _pool(bench, map(table.statistics, even_chunks(units.examples, bench.chunk)), out)


def _pool(bench: Workbench, pieces: Iterator[Floats], out: Floats) -> int:
    """The sum of all rows; or their mean, when the whole site is one unit. Returns how many."""
    out[:] = 0
    count = 0
    for rows in pieces:
        out += rows.sum(axis=0)
        count += len(rows)
    if bench.job.privacy.unit == "site":
        out /= max(count, 1)
    return count


class Scorer:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        task = bench.task
        self._names = task.scores if isinstance(task, TableModel) else bench.job.metric_names
        self._isolated = Isolated(bench, self._stacked, len(self._names))

    @torch.no_grad()
    def score(self, units: Units, card: Scorecard, bound: float, out: Floats) -> None:
        bench = self._bench
        bench.model.eval()
        if not bench.job.privacy.per_example:
            count = _pool(bench, map(card.rows, self._in_batches(units.examples)), out)
            sizes = np.ones(count, np.int64)
            if (table := bench.examples.table) is not None:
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
        task = self._bench.task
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
        return {name: value.to(self._bench.device, torch.float64) for name, value in values.items()}

    def _stacked(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        values = self._values(model, batch, 1)
        return torch.cat([values[name] for name in self._names])

    def _in_batches(self, indices: Indices) -> Iterator[dict[str, Floats]]:
        bench = self._bench
        plan = even_chunks(indices, bench.chunk)
        for size, batch in bench.examples.batches(plan, bench.job.training.loader_workers):
            try:
                found = [self._values(bench.model, batch, size)]
            except TASK_ERRORS:
                found = list(self._one_by_one(batch, size))
            for values in found:
                yield {name: value.cpu().numpy() for name, value in values.items()}

    def _one_by_one(self, batch: Any, size: int) -> Iterator[dict[str, torch.Tensor]]:
        """For a loss that averages its batch, or a batch that one example spoils."""
        for place in range(size):
            try:
                yield self._values(self._bench.model, pick(batch, place), 1)
            except TASK_ERRORS as error:
                self._bench.tolerate(error, 1)
