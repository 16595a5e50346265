"""The area under the ROC curve, from each class's distribution of scores."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.metrics.estimates import Estimate, ValidationCount, score_interval

# The share of an example's squared norm that goes to the coordinate that counts it.
_COUNT_PART: Final = 0.3
# How far the true variance may be from Newcombe's formula, as a fraction of that.
_MODEL_ERROR: Final = 0.3


class ScoreDistributions:
    """Encodes each class's distribution of scores as a sum, and estimates the AUC from that.

    In its own class's half of the vector, an example gives a count, and a sign for its side of each
    threshold. The total is then the cumulative distribution function itself. A histogram would have
    a separate noise in each bin, and for a rare class those swamp the AUC.
    """

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self.length = 2 * bins
        self._count, self._side = math.sqrt(_COUNT_PART), math.sqrt((1 - _COUNT_PART) / (bins - 1))

    def rows(self, scores: Floats, positive: Array) -> Floats:
        """Return each example's vector, of norm 1."""
        # The bins are quantiles of a Cauchy distribution: narrow near the prior, wide in the tails.
        place = (np.arctan(scores) / math.pi + 0.5) * self._bins
        own = np.where(place[:, None] < np.arange(self._bins), self._side, -self._side)
        own[:, 0] = self._count
        return np.hstack([own * ~positive[:, None], own * positive[:, None]])

    def count(self, total: Floats, noise: float) -> tuple[float, float]:
        """Return the count of both classes together, and the standard deviation of its noise."""
        return float(total[:: self._bins].sum()) / self._count, noise * math.sqrt(2) / self._count

    def read(self, total: Floats, noise: float, sample: ValidationCount) -> Estimate:
        """Estimate the AUC from a total whose noise has standard deviation `noise`.

        It is the chance that a positive outranks a negative, counting half where they share a bin.
        """
        negatives, positives = map(self._histogram, total.reshape(2, -1))
        counts = float(negatives.sum()), float(positives.sum())
        if min(counts) <= max(2 * noise / self._count, 1e-6 * sample.count):
            few = "few or none" if noise else "none"
            return Estimate.without_value(f"{few} of the validation units are of one class")

        def noise_variance(gradient: Floats) -> float:
            return noise**2 * sum(float(it @ it) for it in map(self._slopes, gradient))

        found = area_under_curve(negatives, positives, noise_variance, sample.examples_each)
        low, high = found.low, found.high
        if noise:  # Then bins are few, and scores that crowd into them pull the AUC towards 0.5.
            tied = min(max(float(negatives @ positives) / counts[0] / counts[1], 0.0), 1.0)
            lost = 2 * tied**2 * ((found.value or 0.0) - 0.5)
            low, high = max(min(low, low + lost), 0.0), min(max(high, high + lost), 1.0)
        if high - low > 0.5:
            why = "too few validation units are of one class"
            if found.noise > found.sampling:
                why += " for this much privacy noise"
            return Estimate.without_value(why)
        return replace(found, low=low, high=high)

    def _histogram(self, total: Floats) -> Floats:
        """Recover one class's histogram from its half of the total.

        Noisy counts may stay negative: raising them to zero would pull the AUC towards 0.5.
        """
        count = total[0] / self._count
        below = (count + total[1:] / self._side) / 2
        histogram: Floats = np.diff(below, prepend=0.0, append=count)
        return histogram

    def _slopes(self, by_bin: Floats) -> Floats:
        """Convert a gradient by one class's histogram into the gradient by its coordinates."""
        by_count = (by_bin[0] + by_bin[-1]) / 2 / self._count
        return np.append(by_count, -np.diff(by_bin) / 2 / self._side)


def area_under_curve(
    negatives: Floats, positives: Floats, noise: Callable[[Floats], float], examples_each: float
) -> Estimate:
    """The AUC of two histograms of scores, each with a positive total, and its score interval.

    `noise` gives the variance of a figure whose gradient by the two histograms is its argument.
    """
    counts = float(negatives.sum()), float(positives.sum())
    # For each bin, the share of the other class that an example there is rightly ranked with.
    beaten = (np.cumsum(negatives) - negatives / 2) / counts[0]
    beating = 1 - (np.cumsum(positives) - positives / 2) / counts[1]
    auc = min(max(float(beaten @ positives) / counts[1], 0.0), 1.0)
    classes = [(negatives, beating, counts[0]), (positives, beaten, counts[1])]
    # The gradient is linear in the true AUC, so three values settle the variance at any other.
    at_0, at_half, at_1 = (
        noise(np.stack([(ranks - true) / count for _, ranks, count in classes]))
        for true in (0.0, 0.5, 1.0)
    )

    def noise_variance(true: float) -> float:
        bend = 4 * at_half - 2 * at_0 - 2 * at_1
        return max(at_0 + (at_1 - at_0) * true + bend * true * (1 - true), 0.0)

    sizes = [max(count * examples_each, 1.0) for count in counts]
    # DeLong's variance is free of assumptions, but it is itself uncertain for a small class.
    delong = sum(
        max(float(histogram @ (ranks - auc) ** 2) / count, 0.0) / size
        for (histogram, ranks, count), size in zip(classes, sizes, strict=True)
    )
    doubt = 4 / min(sizes) + 100 * noise_variance(auc)
    trust = _MODEL_ERROR**2 / (_MODEL_ERROR**2 + doubt)
    assumed = _newcombe(auc, *sizes)
    correction = 1 + trust * (delong / assumed - 1) if assumed else 1.0

    def sampling_variance(true: float) -> float:
        return correction * _newcombe(true, *sizes)

    low, high = score_interval(auc, lambda true: sampling_variance(true) + noise_variance(true))
    deviations = math.sqrt(noise_variance(auc)), math.sqrt(sampling_variance(auc))
    return Estimate(auc, low, high, *deviations)


def _newcombe(auc: float, negatives: float, positives: float) -> float:
    """The sampling variance of Hanley and McNeil (1982), as Newcombe (2006) made it symmetric."""
    pairs = (1 - auc) / (2 - auc) + auc / (1 + auc)
    return auc * (1 - auc) * (1 + ((negatives + positives) / 2 - 1) * pairs) / negatives / positives
