"""One rank's share of a gradient. Rank 0 computes its own in the same way."""

import numpy as np
import torch

from blindsum_client.executors.failures import TASK_ERRORS, failing
from blindsum_client.executors.interface import Failure, WorkError
from blindsum_client.executors.pytorch.model.roles import named_tensors
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.ranks import wire
from blindsum_client.executors.pytorch.training import per_example
from blindsum_client.executors.pytorch.training.clipping import clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.plain_steps import even_chunks
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Indices


class RankGradients:
    """Computes the sum of gradients over the examples assigned to one rank."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self._source = per_example.gradients(context).source
        self.weights = list(context.weights.trainable.values())
        # The layout of an unclipped sum: each weight's gradient, the number of examples used, and
        # for each weight the number of chunks that gave it a gradient.
        self.sizes = [*(weight.numel() for weight in self.weights), 1, len(self.weights)]

    def synchronise(self, order: wire.RankRequest) -> None:
        """Copy rank 0's weights to every rank. All ranks must call this together."""
        model = self._context.model
        wire.broadcast([*named_tensors(model).values()] if order.everything else self.weights)
        self._context.weights.renew_vectors()
        model.train()

    def compute(self, order: wire.RankRequest) -> tuple[torch.Tensor, wire.RankReply]:
        """Return the sum of the order's gradients, and whether computing it failed.

        The sum has no noise and is not averaged. After a failure it is zero.
        """
        units = Units(np.array(order.examples, np.int64), np.array(order.starts, np.int64))
        try:
            with (
                failing("task", "The task failed"),
                seeded(order.seed, self._context.device, self._context.generators),
                self._context.guarded(),
            ):
                if order.bound is None:
                    return self._plain_sum(units.examples), wire.RankReply()
                total = clipped_sum(self._source, units, order.bound, order.seats, mean=False)
                return total, wire.RankReply()
        except WorkError as error:
            zero = self._zeros() if order.bound is None else self._source.zeros()
            return zero, wire.RankReply(failure=Failure.of(error))

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(sum(self.sizes), dtype=torch.float64, device=self._context.device)

    def _plain_sum(self, indices: Indices) -> torch.Tensor:
        """Return the unclipped sum of gradients, followed by the counts that `sizes` lays out."""
        context = self._context
        total = self._zeros()
        *parts, used, reached = total.split(self.sizes)
        # A loader would have to start afresh for each local step.
        workers = 0 if context.job.training.is_local else context.job.training.loader_workers
        for size, batch in context.examples.batches(even_chunks(indices, context.chunk), workers):
            try:
                loss = context.task.loss(context.model, batch).float().mean()
                found = torch.autograd.grad(loss, self.weights, allow_unused=True)
            except TASK_ERRORS as error:
                context.tolerate(error, size)
                continue
            for place, gradient in enumerate(found):
                if gradient is not None:
                    parts[place].add_(gradient.to_dense().reshape(-1), alpha=size)
                    reached[place] += 1
            used += size
        if not context.job.privacy.enabled:
            context.examples.require_readable()
        return total
