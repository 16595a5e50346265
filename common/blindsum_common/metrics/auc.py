"""The area under the ROC curve, from each class's distribution of scores."""

import math
from typing import Final

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.metrics.estimates import Estimate, Sample, score_interval

# The part of an example's squared norm that counts it.
_COUNT_PART: Final = 0.3
# How far the true variance may be from Newcombe's formula, as a fraction of that.
_MODEL_ERROR: Final = 0.3


class ScoreDistributions:
    """For its own class, an example gives a count, and its side of each of some thresholds.

    That is the distribution function itself. A histogram would have a separate noise in each bin,
    and for a rare class those swamp the AUC.
    """

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self.length = 2 * bins
        self._count, self._side = math.sqrt(_COUNT_PART), math.sqrt((1 - _COUNT_PART) / (bins - 1))

    def rows(self, scores: Floats, positive: Array) -> Floats:
        # Equal slices of a Cauchy law: fine near the prior, and still apart far from it.
        place = (np.arctan(scores) / math.pi + 0.5) * self._bins
        own = np.where(place[:, None] < np.arange(self._bins), self._side, -self._side)
        own[:, 0] = self._count
        return np.hstack([own * ~positive[:, None], own * positive[:, None]])

    def count(self, total: Floats, noise: float) -> tuple[float, float]:
        """Of both classes, and the noise in that."""
        return float(total[:: self._bins].sum()) / self._count, noise * math.sqrt(2) / self._count

    def read(self, total: Floats, noise: float, sample: Sample) -> Estimate:
        """The chance that a positive outranks a negative, counting half where they share a bin."""
        negatives, positives = map(self._histogram, total.reshape(2, -1))
        counts = float(negatives.sum()), float(positives.sum())
        if min(counts) <= max(2 * noise / self._count, 1e-6 * sample.count):
            few = "few or none" if noise else "none"
            return Estimate.without_value(f"{few} of the validation units are of one class")
        # For each bin, the share of the other class that an example there is rightly ranked with.
        beaten = (np.cumsum(negatives) - negatives / 2) / counts[0]
        beating = 1 - (np.cumsum(positives) - positives / 2) / counts[1]
        auc = min(max(float(beaten @ positives) / counts[1], 0.0), 1.0)
        classes = [(negatives, beating, counts[0]), (positives, beaten, counts[1])]

        def of_noise(true: float) -> float:
            slopes = (self._slopes((ranks - true) / count) for _, ranks, count in classes)
            return noise**2 * sum(float(it @ it) for it in slopes)

        sizes = [max(count * sample.examples_each, 1.0) for count in counts]
        # DeLong's variance is free of assumptions, but it is itself uncertain for a small class.
        delong = sum(
            max(float(histogram @ (ranks - auc) ** 2) / count, 0.0) / size
            for (histogram, ranks, count), size in zip(classes, sizes, strict=True)
        )
        doubt = 4 / min(sizes) + 100 * of_noise(auc)
        trust = _MODEL_ERROR**2 / (_MODEL_ERROR**2 + doubt)
        assumed = _newcombe(auc, *sizes)
        correction = 1 + trust * (delong / assumed - 1) if assumed else 1.0

        def of_sampling(true: float) -> float:
            return correction * _newcombe(true, *sizes)

        low, high = score_interval(auc, lambda true: of_sampling(true) + of_noise(true))
        if noise:  # Then bins are few, and scores that crowd into them pull the AUC towards 0.5.
            tied = min(max(float(negatives @ positives) / counts[0] / counts[1], 0.0), 1.0)
            lost = 2 * tied**2 * (auc - 0.5)
            low, high = max(min(low, low + lost), 0.0), min(max(high, high + lost), 1.0)
        if high - low > 0.5:
            cause = " for this much privacy noise" * (of_noise(auc) > of_sampling(auc))
            return Estimate.without_value(f"too few validation units are of one class{cause}")
        return Estimate(auc, low, high, math.sqrt(of_noise(auc)), math.sqrt(of_sampling(auc)))

    def _histogram(self, total: Floats) -> Floats:
        """Noisy counts stay negative where they are: raising them would pull the AUC to 0.5."""
        count = total[0] / self._count
        below = (count + total[1:] / self._side) / 2
        histogram: Floats = np.diff(below, prepend=0.0, append=count)
        return histogram

    def _slopes(self, by_bin: Floats) -> Floats:
        """A function's derivatives by one class's coordinates, from those by its histogram."""
        by_count = (by_bin[0] + by_bin[-1]) / 2 / self._count
        return np.append(by_count, -np.diff(by_bin) / 2 / self._side)


def _newcombe(auc: float, negatives: float, positives: float) -> float:
    """The sampling variance of Hanley and McNeil (1982), as Newcombe (2006) made it symmetric."""
    pairs = (1 - auc) / (2 - auc) + auc / (1 + auc)
    return auc * (1 - auc) * (1 + ((negatives + positives) / 2 - 1) * pairs) / negatives / positives
