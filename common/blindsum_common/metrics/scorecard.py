"""What each validation example adds to a job's metrics, and what their sum says."""

import math
from collections.abc import Mapping

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.metrics.auc import ScoreDistributions
from blindsum_common.metrics.errors import SquaredErrors, mse_and_rmse
from blindsum_common.metrics.estimates import TOO_NOISY, Estimate, ValidationCount
from blindsum_common.metrics.means import BoundedMean, DeclaredMean, ExactMean, bounded_estimate
from blindsum_common.settings.job import JobSettings
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import Target
from blindsum_common.tasks.yolo import YoloTask

_PYTHON_LOSS_BOUNDS = (0.0, 10.0)
_MOST_BINS = 512
# Without noise, a count below this is rounding error. Averaging makes real counts fractional.
_LEAST_COUNT = 1e-6
# The names of parts that are no metric's own. A metric's name has no space.
_COUNT, _CORRECT, _AUC, _PAIRS = "the count", "if correct", "the scores", "the pairs"


def higher_is_better(job: JobSettings, name: str) -> bool:
    if isinstance(job.task, PythonTask) and name in job.task.metrics:
        bounds = job.task.metrics[name]
        if name != "loss" or "better" in bounds.model_fields_set:
            return bounds.better == "higher"
    return name not in ("loss", "rmse")


class Scorecard:
    """An example's vector has several parts, each of norm at most 1 before it is weighted.

    `resolution` is the expected number of validation units over the noise in the total of a
    vector of norm 1. It is public, and trades the bias of bins and bounds against that noise.
    """

    def __init__(self, job: JobSettings, resolution: float) -> None:
        task, private, resolution = job.task, job.privacy.enabled, max(resolution, 1.0)
        self._means: dict[str, BoundedMean | DeclaredMean | ExactMean | SquaredErrors] = {}
        self._scores: ScoreDistributions | None = None
        self._target_range = 0.0
        # Each part's share of the squared norm. The metrics that noise hurts most get the most.
        shares: dict[str, float]
        if isinstance(task, PythonTask | YoloTask):
            given = {name: (bounds.min, bounds.max) for name, bounds in task.metrics.items()}
            for name, bounds in ({"loss": _PYTHON_LOSS_BOUNDS} | given).items():
                exact = ExactMean(None if name == "loss" else bounds)
                self._means[name] = DeclaredMean(name, BoundedMean(*bounds)) if private else exact
            shares = dict.fromkeys([*self._means, _COUNT], 1.0)
        elif not isinstance(task, Target):
            raise TypeError("this kind of task has no validation scores")
        elif task.classes is None:
            low, high = task.outcome.bounds
            self._target_range = high - low
            exact = ExactMean(is_positive=True)
            self._means["squared_error"] = SquaredErrors() if private else exact
            shares = {"squared_error": 9, _COUNT: 1}
        else:
            most = math.log(len(task.classes)) + min(1.0 + math.log(resolution) / 2, 10.0)
            exact = ExactMean(is_positive=True)
            self._means["log_loss"] = BoundedMean(0.0, most) if private else exact
            shares = {"log_loss": 1, _CORRECT: 1, _COUNT: 1}
            if len(task.classes) == 2:
                self._scores = ScoreDistributions(
                    2 * round(min(resolution**0.4 + 2, _MOST_BINS / 2))
                )
                shares = {"log_loss": 1, _CORRECT: 1, _AUC: 6}
        self._by_site = job.privacy.unit == "site"
        if not job.privacy.per_example:
            shares[_PAIRS] = sum(shares.values()) / 20

        lengths = {name: mean.length for name, mean in self._means.items()}
        lengths[_AUC] = self._scores.length if self._scores else 0
        self._spans: dict[str, slice] = {}
        self.length = 0
        for name in shares:
            self._spans[name] = slice(self.length, end := self.length + lengths.get(name, 1))
            self.length = end
        whole = sum(shares.values())
        self._weights = {k: math.sqrt(it / whole) if private else 1.0 for k, it in shares.items()}
        self.bound: float = 1.0 if private else math.inf

    def rows(self, values: Mapping[str, Array]) -> Floats:
        """One vector for each example. That of an example with a non-finite value is zero."""
        names = ["loss", *self._means]
        if _CORRECT in self._spans:
            names.append("correct")
        if self._scores:
            names += ["score", "positive"]
        given = {name: np.asarray(values[name], np.float64).reshape(-1) for name in names}
        usable = np.asarray(np.isfinite(np.stack(list(given.values()))).all(axis=0))
        given = {name: np.where(usable, column, 0.0) for name, column in given.items()}

        parts = {name: mean.rows(given[name]) for name, mean in self._means.items()}
        if _COUNT in self._spans:
            parts[_COUNT] = np.ones((len(usable), 1))
        if _CORRECT in self._spans:
            parts[_CORRECT] = np.where(given["correct"] > 0, 1.0, -1.0)[:, None]
        if self._scores:
            parts[_AUC] = self._scores.rows(given["score"], given["positive"] > 0)
        rows = np.zeros((len(usable), self.length))
        for name, part in parts.items():
            rows[:, self._spans[name]] = part * (self._weights[name] * usable[:, None])
        return rows

    def note_persons(self, vector: Floats, sizes: Indices) -> None:
        """Complete a site's sum of rows, or its mean, with how many pairs of them are one person's.

        `sizes` has each person's number of rows. It is for site privacy, or none.
        """
        pairs = float(np.square(sizes, dtype=np.float64).sum())
        if self._by_site:
            pairs /= max(float(sizes.sum()), 1.0) ** 2
        vector[self._spans[_PAIRS]] = self._weights[_PAIRS] * pairs

    def read(self, total: Floats, noise: float) -> dict[str, Estimate]:
        """The metrics, from a sum of `rows` with noise of this deviation in each coordinate."""
        total = np.clip(total, -1e50, 1e50)
        parts = {
            name: (total[span] / self._weights[name], noise / self._weights[name])
            for name, span in self._spans.items()
        }
        count, count_noise = (
            self._scores.count(*parts[_AUC])
            if self._scores
            else (float(parts[_COUNT][0][0]), parts[_COUNT][1])
        )
        if count <= max(2 * count_noise, _LEAST_COUNT):
            why = TOO_NOISY if noise else "there are no validation units"
            names = [*self._means, _CORRECT, _AUC]
            return self._named(dict.fromkeys(names, Estimate.without_value(why)))

        sample = ValidationCount(count, count_noise)
        if _PAIRS in parts:  # One person's rows are taken to be worth one example.
            (pairs,), error = parts[_PAIRS]
            if self._by_site:
                pairs = min(max(float(pairs), error, count * 1e-9), count)
            else:
                pairs = max(float(pairs), count)
            sample = ValidationCount(count, count_noise, count / pairs)
        found = {name: mean.read(*parts[name], sample) for name, mean in self._means.items()}
        if _CORRECT in parts:
            (lead,), error = parts[_CORRECT]
            right = min(max((1 + float(lead) / count) / 2, 0.0), 1.0)
            terms = right, right * (1 - right), error / count / 2
            found[_CORRECT] = bounded_estimate(*terms, sample, 0.0, 1.0)
        if self._scores:
            found[_AUC] = self._scores.read(*parts[_AUC], sample)
        return self._named(found)

    def _named(self, found: Mapping[str, Estimate]) -> dict[str, Estimate]:
        """Give the estimates the names that the task reports them by."""
        if self._target_range:
            return mse_and_rmse(found["squared_error"], self._target_range)
        if _CORRECT in self._spans:
            named = {"loss": found["log_loss"], "accuracy": found[_CORRECT]}
            return named | {"auc": found[_AUC]} if self._scores else named
        return {name: found[name] for name in self._means}
