"""A noisy table of counts, and the interval of any smooth function of it.

Every figure of an evaluation is such a function. Its gradient by the counts gives both of its
variances: that of sampling, since the counts are multinomial, and that of the privacy noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.metrics.estimates import Estimate, Z, score_interval

# A count is clear of the noise if it is this many of its standard deviations.
CLEAR = 3.0
# The widest interval, for a share, that says anything.
_WIDEST = 0.5
_TOO_FEW = "there are too few units"
TOO_NOISY = "there are too few units for this much privacy noise"
_LEAST_COUNT = 1e-6
# No end of an interval is looked for further than this many standard deviations from its value.
_FARTHEST = 30


@dataclass(frozen=True, eq=False)
class Counts:
    """How many units are in each cell of a table. With noise, some counts are negative."""

    cells: Floats
    # The covariance of the noise is the Kronecker product of these two. None without noise.
    covariance: tuple[Floats, Floats] | None = None
    # How many independent examples a counted one is worth: less than 1 if people have many rows.
    examples_each: float = 1.0

    @property
    def noisy(self) -> bool:
        return self.covariance is not None

    @cached_property
    def size(self) -> float:
        return float(self.cells.sum())

    def total(self, weights: Array | float) -> float:
        """The sum over units of a value that is given for each cell, or broadcast to them."""
        return float(np.sum(self.cells * weights))

    def noise(self, weights: Array | float, others: Array | float | None = None) -> float:
        """The variance of the noise in a total, or its covariance with that in another."""
        if self.covariance is None:
            return 0.0
        left, right = self.covariance
        spread = left @ (weights * np.ones_like(self.cells)) @ right
        return float(np.sum(spread * (weights if others is None else others)))

    def coarser(self, joined: int) -> Self:
        """The same counts, with each run of so many columns added up."""
        runs = np.arange(self.cells.shape[1]) // joined
        join = np.eye(runs[-1] + 1)[runs]
        noise = self.covariance and (self.covariance[0], join.T @ self.covariance[1] @ join)
        return replace(self, cells=self.cells @ join, covariance=noise)

    def sampling(self, gradient: Array) -> float:
        """The sampling variance of a figure with this gradient, which scaling all counts keeps."""
        return max(self.total(np.square(gradient)), 0.0) / self.examples_each

    def clear(self, weights: Array | float) -> bool:
        """Whether a total of values that are not negative is clearly more than zero."""
        return self.total(weights) > max(CLEAR * math.sqrt(self.noise(weights)), _LEAST_COUNT)

    def too_few(self, what: str) -> Estimate:
        """Withhold a figure, since the units of some kind are not `clear`."""
        if self.noisy:
            return Estimate.without_value(f"{what} are too few for this much privacy noise")
        return Estimate.without_value(f"there are no {what}")

    def share(self, among: Array | float, of: Array | float, what: str) -> Estimate:
        """The share `of` the units `among` which it is taken, with Wilson's score interval."""
        if not self.clear(among):
            return self.too_few(what)
        size = self.total(among)
        examples, chosen = size * self.examples_each, np.multiply(among, of, dtype=float)
        noise = self._ratio_noise(chosen, among)
        found = estimate(
            self.total(chosen) / size, lambda true: true * (1 - true) / examples, noise, 0.0, 1.0
        )
        return self.unless_vague(found, 0.25 / examples, noise(0.5))

    def ratio(self, values: Array, per: Array | float = 1.0, *, positive: bool) -> Estimate:
        """One total over another, which must be `clear`. By default it is the mean of `values`.

        A sample that lacks the largest `positive` values understates both their mean and their
        variance, so the variance is then taken to grow with the true mean.
        """
        size = self.total(per)
        mean = self.total(values) / size
        variance = self.sampling((values - mean * per) / size)
        noise = self._ratio_noise(values, per)
        if not positive:
            return estimate(mean, lambda _: variance, noise)
        return estimate(mean, lambda true: variance * true / mean if mean > 0 else 0.0, noise, 0.0)

    def unless_wider(self, found: Estimate, widest: float) -> Estimate:
        """Withhold a noisy figure whose interval is too wide. An exact one is always given."""
        if self.noisy and not found.withheld and not found.high - found.low <= widest:
            return Estimate.without_value(TOO_NOISY if found.noise > found.sampling else _TOO_FEW)
        return found

    def unless_vague(self, found: Estimate, sampling: float, noise: float) -> Estimate:
        """Withhold a noisy share if one of a half, with these variances, would say nothing.

        Its own interval cannot decide. That is narrowest near 0 and 1, so of figures that are
        mostly withheld, those that were given would be the ones that chance had pushed there.
        """
        if self.noisy and not found.withheld and not 2 * Z * math.sqrt(sampling + noise) <= _WIDEST:
            return Estimate.without_value(TOO_NOISY if noise > sampling else _TOO_FEW)
        return found

    def _ratio_noise(self, values: Array, per: Array | float) -> Callable[[float], float]:
        """The variance that noise gives a ratio of totals, at each true value, after Fieller."""
        above, between, below = self.noise(values), self.noise(values, per), self.noise(per)
        size = self.total(per)
        return lambda true: max(above - 2 * true * between + true * true * below, 0.0) / size**2


def estimate(
    value: float,
    sampling: Callable[[float], float],
    noise: Callable[[float], float],
    least: float = -math.inf,
    most: float = math.inf,
) -> Estimate:
    """A value with its score interval, given its two variances at each true value."""
    value = min(max(value, least), most)
    reach = _FARTHEST * math.sqrt(sampling(value) + noise(value))
    if not math.isfinite(value + reach):
        return Estimate.without_value("some values are too large to compute with")
    if most == math.inf:
        least, most = max(least, value - reach), value + reach
    if not (width := most - least):
        return Estimate(value, value, value)

    def variance(place: float) -> float:
        true = least + place * width
        return (sampling(true) + noise(true)) / width / width

    low, high = (least + it * width for it in score_interval((value - least) / width, variance))
    return Estimate(value, low, high, math.sqrt(noise(value)), math.sqrt(sampling(value)))
