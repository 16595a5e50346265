"""A site's vector for a round of training, by the job's algorithm and unit of privacy."""

import numpy as np
import torch
from torch.optim import Optimizer

from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.executors.pace import Pace
from blindsum_client.executors.pytorch.model.local_state import Kept
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.ranks.team import Team
from blindsum_client.executors.pytorch.training import per_example
from blindsum_client.executors.pytorch.training.clipping import clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.dp_sgd import noisy_descent, sampled_gradient
from blindsum_client.executors.pytorch.training.optimising import make_optimizer
from blindsum_client.executors.pytorch.training.plain_steps import (
    RoundBatches,
    add_mean_gradient,
    descend,
    planned_steps,
)
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, all_finite
from blindsum_common.privacy.calibration import DEFAULT_BATCH_SIZE


class Trainer:
    def __init__(self, context: TrainingContext, units: Units, team: Team | None = None) -> None:
        self._context = context
        self._units = units
        self._team = team
        self._gradients = per_example.gradients(context).source
        self._pace = Pace(context.job.training.round_seconds)

    def train(self, request: Request, start: Kept | None, out: Floats) -> Kept | None:
        """Fill `out`, and return what the site should keep if it is released."""
        context = self._context
        count = sum(weight.numel() for weight in context.weights.shared.values())
        optimizer = self._begin(request, start)
        kept = None
        if optimizer is None:
            self._one_gradient(request, out[:count], out)
        elif self._local_steps(request, start, optimizer):
            context.weights.write_change(out)
            keeps_state = context.job.training.keep_optimizer_state
            state = optimizer.state_dict()["state"] if keeps_state else {}
            kept = Kept.copy_of(context.weights.local(), state)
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
        context.skipped.add(ArithmeticError("the update was not finite"), len(self._units.examples))
        out[:] = 0
        return None

    def warm_up(self, blank: Units) -> None:
        """Pay for torch's first calls, on units that hold no data."""
        self._clipped(blank, 1.0)
        if self._context.job.training.is_local:
            make_optimizer(self._context, 1)

    def _begin(self, request: Request, start: Kept | None) -> Optimizer | None:
        context = self._context
        context.weights.restore(start.local if start else None)
        context.model.train()
        if not context.job.training.is_local:
            return None
        return make_optimizer(context, request.round, start.optimizer if start else None)

    def _one_gradient(self, request: Request, weights: Floats, out: Floats) -> None:
        context, privacy = self._context, self._context.job.privacy
        if not privacy.per_example:
            gradient = np.zeros_like(weights)
            if self._team:
                self._team.add_mean_gradient(self._units.examples, gradient)
            else:
                add_mean_gradient(context, self._units.examples, gradient)
            context.weights.write_change(out)
            np.negative(gradient, out=weights)
        elif privacy.sample_rate is None:
            raise WorkError("crash", "The job has no sample rate.")
        else:
            rate, padding = privacy.sample_rate, context.padding(request)
            total = sampled_gradient(self._clipped, self._units, rate, request.bound, padding)
            torch.from_numpy(out).copy_(total.neg_())

    def _local_steps(self, request: Request, start: Kept | None, optimizer: Optimizer) -> bool:
        context, indices = self._context, self._units.examples
        if context.job.privacy.per_example:
            if request.local_noise is None:
                raise WorkError("crash", "Local steps under this privacy unit need their noise.")
            terms = request.local_noise, request.bound, context.padding(request)
            noisy_descent(context, self._clipped, self._units, optimizer, *terms)
            return True

        def rehearse(steps: int) -> None:
            with seeded(0, context.device):
                self._descend(RoundBatches(context, indices, steps), make_optimizer(context, 1))
            context.weights.restore(start.local if start else None)
            context.model.train()

        steps, training = planned_steps(context, len(indices)), context.job.training
        if not context.job.privacy.enabled:
            steps = self._pace.steps(steps, rehearse)
        elif training.round_seconds and (speed := request.examples_per_second):
            fitting = training.round_seconds * speed / (training.batch_size or DEFAULT_BATCH_SIZE)
            steps = min(steps, max(int(fitting), 1))
        if not steps:
            return True
        with self._pace.timing(steps):
            batches = RoundBatches(context, indices, steps, context.job.training.loader_workers)
            finished = self._descend(batches, optimizer)
            if context.device.type == "cuda":
                torch.cuda.synchronize(context.device)
        return finished

    def _clipped(self, sample: Units, bound: float) -> torch.Tensor:
        if self._team is None:
            return clipped_sum(self._gradients, sample, bound, mean=False)
        return self._team.clipped_sum(sample, bound)

    def _descend(self, batches: RoundBatches, optimizer: Optimizer) -> bool:
        if self._team is None:
            return descend(self._context, batches, optimizer)
        self._team.descend(batches, optimizer)
        return True
