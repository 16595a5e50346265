"""One rank's share of a gradient. Rank 0 computes its own in the same way."""

import numpy as np
import torch

from blindsum.arrays import Indices
from blindsum_client.ranks import wire
from blindsum_client.training import isolation
from blindsum_client.training.clipping import clipped_sum
from blindsum_client.training.failures import TASK_ERRORS, failing
from blindsum_client.training.plain_steps import even_chunks
from blindsum_client.training.roles import named_tensors
from blindsum_client.training.seeding import seeded
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import Failure, WorkError


class Share:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._source = isolation.gradients(bench).source
        self.weights = list(bench.weights.trainable.values())
        # A plain sum ends with the examples used, and for each weight the chunks that reached it.
        self.sizes = [*(weight.numel() for weight in self.weights), 1, len(self.weights)]

    def synchronise(self, order: wire.Order) -> None:
        model = self._bench.model
        wire.broadcast([*named_tensors(model).values()] if order.everything else self.weights)
        self._bench.weights.renew_vectors()
        model.train()

    def compute(self, order: wire.Order) -> tuple[torch.Tensor, wire.Outcome]:
        """A sum with no noise and no normaliser, which is zero after a failure."""
        units = Units(np.array(order.examples, np.int64), np.array(order.starts, np.int64))
        try:
            with (
                failing("task", "The task failed"),
                seeded(order.seed, self._bench.device, self._bench.generators),
                self._bench.guarded(),
            ):
                if order.bound is None:
                    return self._plain_sum(units.examples), wire.Outcome()
                return clipped_sum(self._source, units, order.bound, mean=False), wire.Outcome()
        except WorkError as error:
            zero = self._zeros() if order.bound is None else self._source.zeros()
            return zero, wire.Outcome(failure=Failure.of(error))

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(sum(self.sizes), dtype=torch.float64, device=self._bench.device)

    def _plain_sum(self, indices: Indices) -> torch.Tensor:
        bench, total = self._bench, self._zeros()
        *parts, used, reached = total.split(self.sizes)
        # A loader would have to start afresh for each local step.
        workers = 0 if bench.job.training.is_local else bench.job.training.loader_workers
        for size, batch in bench.examples.batches(even_chunks(indices, bench.chunk), workers):
            try:
                loss = bench.task.loss(bench.model, batch).float().mean()
                found = torch.autograd.grad(loss, self.weights, allow_unused=True)
            except TASK_ERRORS as error:
                bench.tolerate(error, size)
                continue
            for place, gradient in enumerate(found):
                if gradient is not None:
                    parts[place].add_(gradient.to_dense().reshape(-1), alpha=size)
                    reached[place] += 1
            used += size
        if not bench.job.privacy.enabled:
            bench.examples.require_readable()
        return total
