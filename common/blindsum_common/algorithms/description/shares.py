"""Shares from noisy counts, and the standardised difference between two groups' shares."""

import math
from dataclasses import dataclass

import numpy as np

from blindsum_common.algorithms.description.withholding import TOO_NOISY, too_few
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Estimate, Z

# A standardised difference is withheld if noise alone would give its square this much.
_MOST_NOISE = 0.25


@dataclass(frozen=True)
class Shares:
    """Some counts over one total, with the variances of their noise."""

    counts: Floats
    total: float
    count_variance: float
    total_variance: float
    covariance: float = 0.0  # Of each count with the total.

    @property
    def withheld(self) -> str:
        return too_few(self.total, math.sqrt(self.total_variance))

    def estimates(self) -> list[Estimate]:
        """Each share with Wilson's interval, which noise widens as in Fieller's theorem."""
        if why := self.withheld:
            return [Estimate.without_value(why)] * len(self.counts)
        counts, total = self.counts.clip(0, self.total), self.total
        # The ends solve (count - p total)^2 = Z^2 (total p (1 - p) + the noise's variance at p).
        square = total**2 + Z**2 * (total - self.total_variance)
        middle = (counts * total + Z**2 * (total / 2 - self.covariance)) / square
        constant = (counts**2 - Z**2 * self.count_variance) / square
        margin = np.sqrt(np.maximum(middle**2 - constant, 0))
        values = counts / total
        lows, highs = (middle - margin).clip(0, values), (middle + margin).clip(values, 1)
        lows[lows < 1e-12] = 0
        return [Estimate(*it) for it in np.column_stack([values, lows, highs]).tolist()]

    def difference(self, first: "Shares") -> Estimate:
        """Yang and Dalton's standardised difference from the first group, which has no sign.

        Its square is d / (1 - d / 4), where d adds up each squared difference of shares over their
        mean. What noise is expected to add to d is taken away.
        """
        if why := self.withheld:
            return Estimate.without_value(why)
        if why := first.withheld:
            return Estimate.without_value(f"in the first group, {why}")
        own, other = self.counts / self.total, first.counts / first.total
        noise = self._noise() + first._noise()
        # A mean share that is lost in noise would be no safe divisor.
        means = np.maximum((own + other) / 2, np.sqrt(noise))
        seen = means > 0
        if np.count_nonzero(seen) < 2:
            return Estimate.without_value("no variation is seen within the two groups")
        means = means[seen]
        distance = float(np.sum((own - other)[seen] ** 2 / means))
        from_noise = float(np.sum(noise[seen] / means))
        if from_noise > _MOST_NOISE:
            return Estimate.without_value(TOO_NOISY)
        if distance - from_noise > 4 - 1e-9:
            return Estimate.without_value("the two groups have no category in common")

        # The distance is about a multiple of a noncentral chi-squared, whose root is about normal.
        errors = (noise + self._sampling() + first._sampling())[seen] / means
        freedom = max(errors.sum() ** 2 / np.sum(errors**2) * (1 - 1 / len(errors)), 1)
        scale = errors.sum() / freedom
        root, central = math.sqrt(distance / scale), freedom - 1
        value = distance - from_noise
        low = scale * (max(root - Z, 0) ** 2 - central)
        high = scale * max((root + Z) ** 2 - central, Z**2)
        value, low, high = map(_standardised, (value, min(low, value), max(high, value)))
        return Estimate(value, low, high)

    def _noise(self) -> Floats:
        """The variance that noise gives each share."""
        shares = (self.counts / self.total).clip(0, 1)
        from_total = shares**2 * self.total_variance - 2 * shares * self.covariance
        variance: Floats = (self.count_variance + from_total) / self.total**2
        return variance

    def _sampling(self) -> Floats:
        """The variance that sampling gives each share, which a count of zero does not rule out."""
        shares = (self.counts.clip(0, self.total) + 0.5) / (self.total + 1)
        variance: Floats = shares * (1 - shares) / self.total
        return variance


def _standardised(distance: float) -> float:
    return math.sqrt(max(distance, 0) / (1 - distance / 4)) if distance < 4 else math.inf
