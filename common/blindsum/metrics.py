"""Validation metrics as a private sum: a bounded vector for each example, and reading the total."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from blindsum.arrays import Array, Floats
from blindsum.job.python import PythonTask
from blindsum.job.spec import Job
from blindsum.job.yolo import YoloTask

_PYTHON_LOSS_BOUNDS = (0.0, 10.0)
_MOST_BINS = 512
# Without noise, a count below this is rounding error. Averaging makes real counts fractional.
_LEAST_COUNT = 1e-9


@dataclass(frozen=True)
class Estimate:
    """A metric, or None where it is undefined, and the deviation that privacy noise gives it."""

    value: float | None
    noise: float


_UNDEFINED = Estimate(None, 0.0)


def higher_is_better(job: Job, name: str) -> bool:
    if isinstance(job.task, PythonTask) and name in job.task.metrics:
        bounds = job.task.metrics[name]
        if name != "loss" or "better" in bounds.model_fields_set:
            return bounds.better == "higher"
    return name not in ("loss", "rmse")


class Scorecard:
    """What each validation example adds to a job's metrics, and what their sum says.

    An example's vector has up to three parts:

    - each averaged value, which under DP is clipped to public bounds and centred between them;
    - a tally: for a classifier one slot for right and one for wrong, otherwise a plain count;
    - for two classes, a histogram of scores for each class, from which the AUC follows.

    `resolution` is the expected number of validation units over the noise in the total of a
    vector of norm 1. It is public, and trades the bias of bins and bounds against that noise.
    """

    def __init__(self, job: Job, resolution: float) -> None:
        task = job.task
        self._private = job.privacy.enabled
        self._target_range: float | None = None
        self._classifies = False
        self._bins = 0
        resolution = max(resolution, 1.0)
        if isinstance(task, PythonTask | YoloTask):
            given = {name: (bounds.min, bounds.max) for name, bounds in task.metrics.items()}
            self._averaged = {"loss": _PYTHON_LOSS_BOUNDS} | given
        elif task.classes is None:
            low, high = task.outcome.bounds
            self._target_range = high - low
            self._averaged = {"squared_error": (0.0, min(1.0, 0.05 * math.sqrt(resolution) + 0.1))}
        else:
            self._classifies = True
            most = math.log(len(task.classes)) + min(1.0 + math.log(resolution) / 2, 10.0)
            self._averaged = {"log_loss": (0.0, most)}
            if len(task.classes) == 2:
                self._bins = 2 * round(min(max(0.65 * resolution**0.4, 2), _MOST_BINS / 2))

        self._tally = slice(len(self._averaged), len(self._averaged) + 1 + self._classifies)
        # The AUC is the noisiest metric, so its histogram gets the largest part of the norm.
        self._histogram_weight = math.sqrt(2) if self._private else 1.0
        self.length: int = self._tally.stop + 2 * self._bins
        squared = len(self._averaged) + 1 + (self._histogram_weight**2 if self._bins else 0)
        self.bound: float = math.sqrt(squared) if self._private else math.inf

    def rows(self, values: Mapping[str, Array]) -> Floats:
        """One vector for each example. That of an example with a non-finite value is zero."""
        names = ["loss", *self._averaged]
        names += ["correct"] * self._classifies + ["score", "positive"] * bool(self._bins)
        given = {name: np.asarray(values[name], np.float64).reshape(-1) for name in names}
        usable = np.flatnonzero(np.isfinite(np.stack(list(given.values()))).all(axis=0))
        rows = np.zeros((len(given["loss"]), self.length))
        given = {name: column[usable] for name, column in given.items()}

        for index, (name, (low, high)) in enumerate(self._averaged.items()):
            column = given[name]
            if self._private:
                column = 2 * (np.clip(column, low, high) - low) / (high - low) - 1
            rows[usable, index] = column
        rows[usable, self._tally.start + (given["correct"] <= 0 if self._classifies else 0)] = 1
        if self._bins:
            # Equal slices of a Cauchy law: fine near the prior, and still apart far from it.
            place = (np.arctan(given["score"]) / math.pi + 0.5) * self._bins
            slot = np.clip(place.astype(np.int64), 0, self._bins - 1)
            slot += self._bins * (given["positive"] > 0)
            rows[usable, self._tally.stop + slot] = self._histogram_weight
        return rows

    def read(self, total: Floats, noise: float) -> dict[str, Estimate]:
        """The metrics, from a sum of `rows` with noise of this deviation in each coordinate."""
        # Only ratios matter, and a total of size 1 cannot overflow in forming them.
        size = max(float(np.abs(total).max()), noise, 1.0)
        total, noise, least = total / size, noise / size, max(_LEAST_COUNT / size, 1e-100)
        tally = total[self._tally]
        histogram = total[self._tally.stop :] / self._histogram_weight

        # The tally and the histogram each add up to the count; weigh them by their precision.
        count, precision = float(tally.sum()), 1 / len(tally)
        if self._bins:
            more = self._histogram_weight**2 / len(histogram)
            count = (precision * count + more * float(histogram.sum())) / (precision + more)
            precision += more
        count_noise = noise / math.sqrt(precision)

        def ratio(part: float, part_noise: float, low: float, high: float) -> Estimate:
            """The mean of values that were mapped from [low, high] to [-1, 1]."""
            if count <= max(count_noise, least):
                return _UNDEFINED
            mean, half = min(max(part / count, -1.0), 1.0), (high - low) / 2
            spread = math.hypot(part_noise, mean * count_noise) / count
            return Estimate(min(low + half * (1 + mean), high), half * spread)

        def average(part: float, low: float, high: float) -> Estimate:
            if self._private:
                return ratio(part, noise, low, high)
            return Estimate(part / count, 0.0) if count > least else _UNDEFINED

        means = {
            name: average(float(total[index]), *bounds)
            for index, (name, bounds) in enumerate(self._averaged.items())
        }
        if self._target_range is not None:
            return _errors(means["squared_error"], self._target_range)
        if not self._classifies:
            return means
        accuracy = ratio(float(tally[0] - tally[1]), noise * math.sqrt(2), 0.0, 1.0)
        metrics = {"loss": means["log_loss"], "accuracy": accuracy}
        if self._bins:
            negatives, positives = histogram.reshape(2, -1)
            metrics["auc"] = _auc(negatives, positives, noise / self._histogram_weight, least)
        return metrics


def _errors(squared: Estimate, target_range: float) -> dict[str, Estimate]:
    """The mean squared error and its root, from units of the target's range to its own."""
    if squared.value is None:
        return {"loss": _UNDEFINED, "rmse": _UNDEFINED}
    mean, noise = max(squared.value, 0.0), squared.noise
    # Half the width of the root's interval; the derivative would be infinite at zero.
    root_noise = (math.sqrt(mean + noise) - math.sqrt(max(mean - noise, 0.0))) / 2
    return {
        "loss": Estimate(mean * target_range**2, noise * target_range**2),
        "rmse": Estimate(math.sqrt(mean) * target_range, root_noise * target_range),
    }


def _auc(negatives: Floats, positives: Floats, noise: float, least: float) -> Estimate:
    """The chance that a positive outranks a negative, counting half where they share a bin.

    Noisy counts stay negative where they are, since raising them would pull the result to 0.5.
    """
    negative_count, positive_count = float(negatives.sum()), float(positives.sum())
    if min(negative_count, positive_count) <= max(noise * math.sqrt(len(positives)), least):
        return _UNDEFINED
    beaten = (np.cumsum(negatives) - negatives / 2) / negative_count
    beating = 1 - (np.cumsum(positives) - positives / 2) / positive_count
    auc = min(max(float(beaten @ positives) / positive_count, 0.0), 1.0)
    slopes = np.concatenate(
        [(beaten.clip(0, 1) - auc) / positive_count, (beating.clip(0, 1) - auc) / negative_count]
    )
    return Estimate(auc, noise * float(np.linalg.norm(slopes)))
