"""Rank 0's side: assigning examples to the ranks, and adding up what they return."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from blindsum_client.executors.failures import TASK_ERRORS, failing, summary
from blindsum_client.executors.interface import Setup, WorkError
from blindsum_client.executors.pytorch.opening import OpenedTask
from blindsum_client.executors.pytorch.ranks import wire
from blindsum_client.executors.pytorch.ranks.fitness import single_rank_reason
from blindsum_client.executors.pytorch.ranks.launch import launch
from blindsum_client.executors.pytorch.ranks.share import RankGradients
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import enforcing_constraints, proximal
from blindsum_client.executors.pytorch.training.plain_steps import RoundBatches
from blindsum_client.executors.pytorch.training.slots import UNBOUNDED, draw_seats
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices


class RankGroup:
    """Computes a site's gradients across all its ranks, from rank 0."""

    def __init__(self, context: TrainingContext, size: int, stack: contextlib.ExitStack) -> None:
        self._context = context
        self._size = size
        self._share = RankGradients(context)
        self._first = True
        self.close = stack.close

    def clipped_sum(self, sample: Units, bound: float, seats: int) -> torch.Tensor:
        """Return the sum of the units' gradients, each clipped to the norm `bound`.

        Each unit goes whole to the rank that holds the seat it draws, so no unit affects where
        another goes. If the sample fits all the seats, then each rank's part fits its own.
        """
        seats_each = math.ceil(seats / self._size)
        owners = draw_seats(len(sample), seats_each * self._size) % self._size
        assignments = [sample.select(np.flatnonzero(owners == rank)) for rank in range(self._size)]
        return self._total(assignments, bound, seats_each)

    def add_mean_gradient(self, indices: Indices, out: Floats) -> None:
        """Add the unclipped mean gradient of these examples to `out`."""
        parts = torch.from_numpy(out).split(self._share.sizes[:-2])
        for part, gradient in zip(parts, self._mean_gradient(indices), strict=True):
            if gradient is not None:
                part.add_(gradient.cpu())

    def descend(self, batches: RoundBatches, optimizer: Optimizer) -> None:
        """Take the local steps that a single rank would, dividing each batch among all ranks."""
        with proximal(self._context), enforcing_constraints(self._context):
            for indices in batches.plan():
                found = self._mean_gradient(indices)
                if all(gradient is None for gradient in found):
                    continue
                for weight, gradient in zip(self._share.weights, found, strict=True):
                    weight.grad = None
                    if gradient is not None:
                        weight.grad = torch.empty_like(weight).copy_(gradient.view(weight.shape))
                try:
                    optimizer.step()
                except TASK_ERRORS as error:
                    self._context.tolerate(error, len(indices))

    def _mean_gradient(self, indices: Indices) -> list[torch.Tensor | None]:
        """Return each weight's mean gradient over these examples.

        It is None for a weight that the loss did not use, which an optimiser then leaves alone.
        """
        assignments = [
            Units(part, np.arange(len(part) + 1)) for part in np.array_split(indices, self._size)
        ]
        *parts, used, reached = self._total(assignments, None).split(self._share.sizes)
        return [p / used if any_ else None for p, any_ in zip(parts, reached.tolist(), strict=True)]

    def _total(
        self, assignments: Sequence[Units], bound: float | None, seats: int = UNBOUNDED
    ) -> torch.Tensor:
        """Send each rank its units, compute rank 0's own, and return the sum over all ranks."""
        own, *others = (
            wire.RankRequest(
                examples=units.examples.tolist(),
                starts=units.starts.tolist(),
                bound=bound,
                seats=seats,
                seed=int(torch.randint(2**62, ())) if bound is None else None,
                everything=self._first,
            )
            for units in assignments
        )
        with _communicating():
            for rank, order in enumerate(others, 1):
                wire.send(order, rank)
            self._share.synchronise(own)
        self._first = False
        total, outcome = self._share.compute(own)
        with (
            _communicating()
        ):  # Also after a failure, so that the ranks are in step for the next round.
            outcomes = [outcome, *(wire.receive(wire.RankReply, r) for r in range(1, self._size))]
            dist.reduce(total, 0)
        for rank, outcome in enumerate(outcomes):
            if failure := outcome.failure:
                raise WorkError(failure.kind, f"Rank {rank}: {failure.message}", failure.trace)
        return total


def start_ranks(setup: Setup, opened: OpenedTask) -> RankGroup | None:
    """Start the site's ranks, or return None and add a warning if the job must use only one."""
    why = single_rank_reason(opened.context)
    if why is None:
        with failing("crash", "Cannot start the ranks"), contextlib.ExitStack() as stack:
            if launch(setup, opened, stack):
                opened.prepared.report.append(f"{setup.ranks.size} ranks share the training")
                return RankGroup(opened.context, setup.ranks.size, stack.pop_all())
        why = "the ranks do not read the same examples in the same order"
    opened.prepared.warnings.append(f"This job trains on one rank, since {why}.")
    return None


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    """Report a failure to reach a rank as a crash, after which the daemon restarts all ranks."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise WorkError(
            "crash", f"A rank has ended, or cannot be reached. {summary(error)}"
        ) from None
