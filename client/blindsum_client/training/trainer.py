"""A site's vector for a round of training, by the job's algorithm and unit of privacy."""

import numpy as np
import torch
from torch.optim import Optimizer

from blindsum.arrays import Floats, all_finite
from blindsum.privacy.calibration import DEFAULT_BATCH_SIZE
from blindsum_client.ranks.team import Team
from blindsum_client.training import isolation
from blindsum_client.training.clipping import clipped_sum
from blindsum_client.training.kept import Kept
from blindsum_client.training.optimising import make_optimizer
from blindsum_client.training.pace import Pace
from blindsum_client.training.plain_steps import (
    RoundBatches,
    add_mean_gradient,
    descend,
    planned_steps,
)
from blindsum_client.training.private_steps import noisy_descent, sampled_gradient
from blindsum_client.training.seeding import seeded
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import Request, WorkError


class Trainer:
    def __init__(self, bench: Workbench, units: Units, team: Team | None = None) -> None:
        self._bench = bench
        self._units = units
        self._team = team
        self._gradients = isolation.gradients(bench).source
        self._pace = Pace(bench.job.training.round_seconds)

    def train(self, request: Request, start: Kept | None, out: Floats) -> Kept | None:
        """Fill `out`, and return what the site should keep if it is released."""
        bench = self._bench
        count = sum(weight.numel() for weight in bench.weights.shared.values())
        optimizer = self._begin(request, start)
        kept = None
        if optimizer is None:
            self._one_gradient(request, out[:count], out)
        elif self._local_steps(request, start, optimizer):
            bench.weights.write_change(out)
            keeps_state = bench.job.training.keep_optimizer_state
            state = optimizer.state_dict()["state"] if keeps_state else {}
            kept = Kept.copy_of(bench.weights.local(), state)
        else:
            out[:] = 0
        bench.model.zero_grad(set_to_none=True)
        if all_finite(out) and not (kept and kept.has_nan()):
            return kept
        if not bench.job.privacy.enabled:
            raise WorkError(
                "not finite",
                f"Round {request.round} gave values that are not finite. Look for missing or "
                "extreme values in the data, or ask for a lower learning rate.",
            )
        bench.skipped.add(ArithmeticError("the update was not finite"), len(self._units.examples))
        out[:] = 0
        return None

    def warm_up(self, blank: Units) -> None:
        """Pay for torch's first calls, on units that hold no data."""
        self._clipped(blank, 1.0)
        if self._bench.job.training.is_local:
            make_optimizer(self._bench, 1)

    def _begin(self, request: Request, start: Kept | None) -> Optimizer | None:
        bench = self._bench
        bench.weights.restore(start.local if start else None)
        bench.model.train()
        if not bench.job.training.is_local:
            return None
        return make_optimizer(bench, request.round, start.optimizer if start else None)

    def _one_gradient(self, request: Request, weights: Floats, out: Floats) -> None:
        bench, privacy = self._bench, self._bench.job.privacy
        if not privacy.per_example:
            gradient = np.zeros_like(weights)
            if self._team:
                self._team.add_mean_gradient(self._units.examples, gradient)
            else:
                add_mean_gradient(bench, self._units.examples, gradient)
            bench.weights.write_change(out)
            np.negative(gradient, out=weights)
        elif privacy.sample_rate is None:
            raise WorkError("crash", "The job has no sample rate.")
        else:
            rate, padding = privacy.sample_rate, bench.padding(request)
            total = sampled_gradient(self._clipped, self._units, rate, request.bound, padding)
            torch.from_numpy(out).copy_(total.neg_())

    def _local_steps(self, request: Request, start: Kept | None, optimizer: Optimizer) -> bool:
        bench, indices = self._bench, self._units.examples
        if bench.job.privacy.per_example:
            if request.local_noise is None:
                raise WorkError("crash", "Local steps under this privacy unit need their noise.")
            terms = request.local_noise, request.bound, bench.padding(request)
            noisy_descent(bench, self._clipped, self._units, optimizer, *terms)
            return True

        def rehearse(steps: int) -> None:
            with seeded(0, bench.device):
                self._descend(RoundBatches(bench, indices, steps), make_optimizer(bench, 1))
            bench.weights.restore(start.local if start else None)
            bench.model.train()

        steps, training = planned_steps(bench, len(indices)), bench.job.training
        if not bench.job.privacy.enabled:
            steps = self._pace.steps(steps, rehearse)
        elif training.round_seconds and (speed := request.examples_per_second):
            fitting = training.round_seconds * speed / (training.batch_size or DEFAULT_BATCH_SIZE)
            steps = min(steps, max(int(fitting), 1))
        if not steps:
            return True
        with self._pace.timing(steps):
            batches = RoundBatches(bench, indices, steps, bench.job.training.loader_workers)
            finished = self._descend(batches, optimizer)
            if bench.device.type == "cuda":
                torch.cuda.synchronize(bench.device)
        return finished

    def _clipped(self, sample: Units, bound: float) -> torch.Tensor:
        if self._team is None:
            return clipped_sum(self._gradients, sample, bound, mean=False)
        return self._team.clipped_sum(sample, bound)

    def _descend(self, batches: RoundBatches, optimizer: Optimizer) -> bool:
        if self._team is None:
            return descend(self._bench, batches, optimizer)
        self._team.descend(batches, optimizer)
        return True
