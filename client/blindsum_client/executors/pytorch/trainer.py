"""A site's vector for a round of training, by the job's algorithm and unit of privacy."""

import functools

import numpy as np
import torch
from torch.optim import Optimizer

from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.executors.local_steps import Pace
from blindsum_client.executors.pytorch.model.local_state import LocalTrainingState
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.ranks.team import RankGroup
from blindsum_client.executors.pytorch.training import per_example
from blindsum_client.executors.pytorch.training.clipping import clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.dp_sgd import dp_sgd
from blindsum_client.executors.pytorch.training.optimising import make_optimizer
from blindsum_client.executors.pytorch.training.plain_steps import (
    RoundBatches,
    add_mean_gradient,
    descend,
    epoch_cuts,
)
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, all_finite


class Trainer:
    """Computes a site's model update: one gradient, or the change from local steps."""

    def __init__(self, context: TrainingContext, team: RankGroup | None = None) -> None:
        self._context = context
        self._team = team
        self.gradients = per_example.gradients(context).source
        self._pace = Pace(context.job)

    def train(
        self, units: Units, request: Request, start: LocalTrainingState | None, out: Floats
    ) -> LocalTrainingState | None:
        """Fill `out`, and return what the site should keep if it is released."""
        context = self._context
        count = sum(weight.numel() for weight in context.weights.shared.values())
        optimizer = self._begin(request, start)
        kept = None
        if optimizer is None:
            self._one_gradient(units, request, out[:count], out)
        elif self._local_steps(units, request, start, optimizer):
            context.weights.write_change(out)
            keeps_state = context.job.training.keep_optimizer_state
            state = optimizer.state_dict()["state"] if keeps_state else {}
            kept = LocalTrainingState.copy_of(context.weights.local(), state)
        else:
            out[:] = 0
        context.model.zero_grad(set_to_none=True)
        if all_finite(out) and not (kept and kept.has_nan()):
            return kept
        if not context.job.privacy.enabled:
            raise WorkError(
                "not finite",
                f"Round {request.round} gave values that are not finite. Look for missing or "
                "extreme values in the data, or ask for a lower learning rate.",
            )
        context.skipped.add(ArithmeticError("the update was not finite"), len(units.examples))
        out[:] = 0
        return None

    def _begin(self, request: Request, start: LocalTrainingState | None) -> Optimizer | None:
        context = self._context
        context.weights.restore(start.local if start else None)
        context.model.train()
        if not context.job.training.is_local:
            return None
        return make_optimizer(context, request.round, start.optimizer if start else None)

    def _one_gradient(self, units: Units, request: Request, weights: Floats, out: Floats) -> None:
        context, privacy = self._context, self._context.job.privacy
        if not privacy.per_example:
            gradient = np.zeros_like(weights)
            if self._team:
                self._team.add_mean_gradient(units.examples, gradient)
            else:
                add_mean_gradient(context, units.examples, gradient)
            context.weights.write_change(out)
            np.negative(gradient, out=weights)
        elif privacy.sample_rate is None:
            raise WorkError("crash", "The job has no sample rate.")
        else:
            total = self._clipped(units, request, privacy.sample_rate)
            torch.from_numpy(out).copy_(total.neg_())

    def _local_steps(
        self, units: Units, request: Request, start: LocalTrainingState | None, optimizer: Optimizer
    ) -> bool:
        context, indices = self._context, units.examples
        if context.job.privacy.per_example:
            if request.local_noise is None:
                raise WorkError("crash", "Local steps under this privacy unit need their noise.")
            clipped = functools.partial(self._clipped, units, request)
            dp_sgd(context, clipped, optimizer, request.local_noise, request.clip)
            return True

        def trial(steps: int) -> None:
            with seeded(0, context.device):
                self._descend(RoundBatches(context, indices, steps), make_optimizer(context, 1))
            context.weights.restore(start.local if start else None)
            context.model.train()

        if not len(indices):
            return True
        steps = self._pace.steps(len(epoch_cuts(context, len(indices))) + 1, request, trial)
        with self._pace.timing(steps):
            batches = RoundBatches(context, indices, steps, context.job.training.loader_workers)
            finished = self._descend(batches, optimizer)
            if context.device.type == "cuda":
                torch.cuda.synchronize(context.device)
        return finished

    def _clipped(self, units: Units, request: Request, rate: float) -> torch.Tensor:
        """Return the sum of the clipped gradients of a fresh Poisson sample of the units."""
        sample, seats = units.sample(rate), self._context.seats(request.padded_units, rate)
        if self._team is None:
            return clipped_sum(self.gradients, sample, request.clip, seats, mean=False)
        return self._team.clipped_sum(sample, request.clip, seats)

    def _descend(self, batches: RoundBatches, optimizer: Optimizer) -> bool:
        if self._team is None:
            return descend(self._context, batches, optimizer)
        self._team.descend(batches, optimizer)
        return True
