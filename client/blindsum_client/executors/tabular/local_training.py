"""A round of local steps on a table: SGD, or under record and person privacy DP-SGD."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.executors.local_steps import (
    FOR_TRAINING,
    Pace,
    batch_cuts,
    round_seed,
    shuffled_batches,
)
from blindsum_client.executors.tabular.answering import RowQuery
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices
from blindsum_common.privacy.query import Parameters
from blindsum_common.privacy.randomness import secret_generator
from blindsum_common.settings.job import JobSettings


class LocalTraining:
    """Takes steps along a query's rows, whose vectors point downhill from the input `model`."""

    def __init__(self, job: JobSettings, site: str, model: str) -> None:
        self._job = job
        self._site = site
        self._model = model
        self._pace = Pace(job)

    def change(self, rows: RowQuery, units: Units, request: Request, given: Parameters) -> Floats:
        """The change in the weights over one round."""
        if self._job.privacy.per_example:
            return self._dp_sgd(rows, units, request, given)
        examples = units.examples
        seed = round_seed(self._job.seed, self._site, FOR_TRAINING, given.round)
        cuts = batch_cuts(self._job.training, len(examples))

        def descend(steps: int) -> Floats:
            batches = shuffled_batches(examples, cuts, steps, seed)
            return self._descend(given, batches, rows.mean)

        steps = self._pace.steps(len(cuts) + 1, request, descend)
        with self._pace.timing(steps):
            return descend(steps if len(examples) else 0)

    def _dp_sgd(self, rows: RowQuery, units: Units, request: Request, given: Parameters) -> Floats:
        """The steps see only noisy sums, so whatever they make of them is post-processing."""
        if (noise := request.local_noise) is None:
            raise WorkError("crash", "Local steps under this privacy unit need their noise.")

        def direction(_: Indices, now: Parameters) -> Floats:
            total = rows.clipped_sum(units, noise.rate, request, now)
            total += secret_generator().normal(0.0, noise.sigma * given.clip, len(total))
            return total / noise.expected_units

        return self._descend(given, [units.examples] * noise.steps, direction)

    def _descend(
        self,
        given: Parameters,
        batches: Iterable[Indices],
        direction: Callable[[Indices, Parameters], Floats],
    ) -> Floats:
        training, start = self._job.training, given.inputs[self._model].view("<f4")
        pull = training.mu if training.algorithm == "fedprox" else 0.0
        change = np.zeros(len(start))
        for batch in batches:
            weights = (start + change).astype("<f4").view(np.uint8)
            now = replace(given, inputs={**given.inputs, self._model: weights})
            change += training.learning_rate * (direction(batch, now) - pull * change)
        return change
