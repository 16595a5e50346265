"""Training that clips no single example: for site privacy, or none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.local_steps import batch_cuts, shuffled_batches
from blindsum_client.executors.pytorch.checks.coverage import has_batch_norm, overrides
from blindsum_client.executors.pytorch.model.batches import per_example
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import enforcing_constraints, proximal
from blindsum_common.arrays import Floats, Indices


def even_chunks(indices: Indices, most: int) -> list[Indices]:
    """Cut into chunks of about one size, since BatchNorm cannot train on a last chunk of one."""
    return np.array_split(indices, math.ceil(len(indices) / most)) if len(indices) else []


def add_mean_gradient(context: TrainingContext, indices: Indices, out: Floats) -> None:
    """Add to `out`, which is zero, the mean gradient of the examples that can be used."""
    weights = list(context.weights.shared.values())
    parts = torch.from_numpy(out).split([weight.numel() for weight in weights])
    used = 0
    plan = even_chunks(indices, context.chunk)
    for size, batch in context.examples.batches(plan, context.job.training.loader_workers):
        try:
            losses = per_example(context.task.loss(context.model, batch), size, "Task.loss")
            # A mean stays within half precision where a sum may not.
            found = torch.autograd.grad(losses.float().mean(), weights, materialize_grads=True)
        except TASK_ERRORS as error:
            context.tolerate(error, size)
            continue
        for part, gradient in zip(parts, found, strict=True):
            part.add_(gradient.to_dense().reshape(-1).cpu(), alpha=size)
        used += size
    out /= max(used, 1)


def epoch_cuts(context: TrainingContext, count: int) -> range:
    """Where an epoch is cut into batches. BatchNorm cannot train on a last batch of one."""
    return batch_cuts(context.job.training, count, no_lone_example=has_batch_norm(context.model))


@dataclass(frozen=True, eq=False)
class RoundBatches:
    """What `Task.train` iterates over: shuffled epochs, cut off after a number of steps."""

    context: TrainingContext
    indices: Indices
    steps: int
    workers: int = 0

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Any]:
        return (batch for _, batch in self.sized())

    def sized(self) -> Iterator[tuple[int, Any]]:
        return self.context.examples.batches(self.plan(), self.workers)

    def plan(self) -> Iterator[Indices]:
        cuts = epoch_cuts(self.context, len(self.indices))
        # A seed of its own, so that a loader reading ahead does not change the order.
        return shuffled_batches(self.indices, cuts, self.steps, int(torch.randint(2**62, ())))


def descend(context: TrainingContext, batches: RoundBatches, optimizer: Optimizer) -> bool:
    """Take the steps. False means that a task's own loop failed part-way under site privacy."""
    task, model = context.task, context.model
    with proximal(context), enforcing_constraints(context):
        if overrides(task, "train"):
            try:
                task.train(model, batches, optimizer)
            except TASK_ERRORS as error:
                context.tolerate(error, len(batches.indices))
                return False
            return True
        for size, batch in batches.sized():
            try:
                task.train(model, [batch], optimizer)
            except TASK_ERRORS as error:
                context.tolerate(error, size)
    return True
