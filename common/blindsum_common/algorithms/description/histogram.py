"""A noisy histogram of one number in one group, and the quartiles that it gives."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.algorithms.description.withholding import too_few
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Estimate, Z

QUARTILES = {"median": 0.5, "q1": 0.25, "q3": 0.75}
SITES_CHANGED = "the sites changed between the job's sums. List them in sites = [...]"

# Interpolation is trusted within a bin that holds up to so many standard errors of a rank.
_LIGHT_BIN = 2.5
# Without noise, three sums narrow a quartile's bin to less than this share of the bounds.
_EXACT_WIDTH = 2e-6


@dataclass(frozen=True)
class Histogram:
    """Counts of the values above `lows`, up to and including `highs`.

    The first bin holds the lower bound alone, and the last the upper bound alone.
    """

    lows: Floats
    highs: Floats
    counts: Floats
    noise: float  # The standard deviation of each count.

    @classmethod
    def of(cls, edges: Floats, counts: Floats, noise: float, most: float) -> Self:
        """Leave out the bins between equal edges, which hold nothing but noise."""
        lows, highs = np.r_[edges[0], edges], np.r_[edges, most]
        real = np.r_[True, np.diff(edges) > 0, True]
        return cls(lows[real], highs[real], counts[real], noise)

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.highs[0]), float(self.highs[-1])

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def bin_of(self, rank: float) -> int:
        """The bin of the value with this rank, counted from 1. The counts must have no noise."""
        return min(int(np.searchsorted(np.cumsum(self.counts), rank - 0.5)), len(self.counts) - 1)

    def quantile(self, level: float, whole: bool) -> Estimate:
        """A quantile, with the interval between the order statistics that enclose it."""
        if why := too_few(self.total, self.noise * math.sqrt(len(self.counts))):
            return Estimate.without_value(why)
        return self._noisy(level, whole) if self.noise else self._exact(level)

    def _exact(self, level: float) -> Estimate:
        least, most = self.bounds
        lowest, before, after, highest = map(self.bin_of, exact_ranks(self.total, level))
        if max(self.highs[it] - self.lows[it] for it in (before, after)) > max(
            _EXACT_WIDTH * (most - least), 4 * math.ulp(max(-least, most))
        ):
            return Estimate.without_value(SITES_CHANGED)
        low, first, second, high = (
            _roundest(self.lows[it], self.highs[it]) for it in (lowest, before, after, highest)
        )
        value = first + (second - first) * ((self.total - 1) * level % 1)
        # In a small group, even the least or the greatest value may not enclose the quantile.
        if (1 - level) ** self.total > 0.025:
            low = least
        if level**self.total > 0.025:
            high = most
        return Estimate(value, low, high)

    def _noisy(self, level: float, whole: bool) -> Estimate:
        total, raw = self.total, np.r_[0, np.cumsum(self.counts)].clip(0, self.total)
        ranks = (np.maximum.accumulate(raw) + np.minimum.accumulate(raw[::-1])[::-1]) / 2

        def bin_at(rank: float) -> int:
            return int(np.clip(np.searchsorted(ranks, rank) - 1, 0, len(self.counts) - 1))

        below = bin_at(level * total) + 0.5
        cells = below * (1 - level) ** 2 + (len(self.counts) - below) * level**2
        error = math.sqrt(total * level * (1 - level) + cells * self.noise**2)

        def value_at(side: int) -> float:
            rank = level * total + side * Z * error
            place = bin_at(rank)
            low, high = self.lows[place], self.highs[place]
            count = ranks[place + 1] - ranks[place]
            part = np.clip((rank - ranks[place]) / max(count, 1e-9), 0, 1)
            if side and count > _LIGHT_BIN * error:  # Its values may be tied, anywhere in it.
                part = side > 0
            value = low + part * (high - low)
            if whole:
                value = min(max(math.ceil(value), math.floor(low) + 1), high)
            return float(high if place == len(self.counts) - 1 else value)

        return Estimate(value_at(0), value_at(-1), value_at(1))


def exact_ranks(count: float, level: float) -> tuple[int, int, int, int]:
    """The ranks of an interval's low end, of the two values around a quantile, and of its high end.

    The quantile lies between the two as in R's type 7, which is NumPy's default.
    """
    from scipy.special import bdtrik  # Slow to import, and of no use to a site.

    count = max(round(count), 1)
    place = 1 + (count - 1) * level
    low, outside = (math.ceil(np.nan_to_num(bdtrik(0.025, count, p))) for p in (level, 1 - level))
    before, after = math.floor(place), math.ceil(place)
    return min(max(low, 1), before), before, after, max(min(count + 1 - outside, count), after)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits above `low`, up to `high`."""
    if low < 0 <= high:
        return 0.0
    middle = (low + high) / 2
    for digits in range(16):
        for value in (middle, high):
            if low < (rounded := float(f"{value:.{digits}e}")) <= high:
                return rounded
    return float(high)
