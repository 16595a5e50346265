"""Means, standard deviations and their differences, from sums of Bernstein polynomials.

A value's place in its range, from 0 to 1, gives three polynomials of degree 2, whose norm is at
most 1. Their sums hold the count, the mean and the variance, for the noise of one histogram. Those
of degree 4 give the fourth moment, which only sets the width of a standard deviation's interval.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.algorithms.description.withholding import too_few
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Estimate, Z
from blindsum_common.secagg.aggregate import NoisyTotal

# The middle polynomials are small, so they can be magnified, which lessens their noise. In degree
# 2 the squared norm is then 1 - 4p + 16p^2, where p = u(1 - u) is at most 1/4.
_GAINS = {2: np.array([1, math.sqrt(3.5), 1]), 4: np.array([1, 1.5, 1.5, 1.5, 1])}
# A sum of squares below this, in units of the squared range, is the rounding of the totals.
_ROUNDING = 1e-8
_SWAMPED = "privacy noise is as large as the {}. Narrow min and max, or raise epsilon"


def basis(places: Floats, degree: int) -> Floats:
    """The polynomials of each place from 0 to 1."""
    rising, falling = [np.ones_like(places)], [np.ones_like(places)]
    for _ in range(degree):  # Unlike a power, a product takes the same time for every value.
        rising.append(rising[-1] * places)
        falling.append(falling[-1] * (1 - places))
    terms = [math.comb(degree, k) * rising[k] * falling[degree - k] for k in range(degree + 1)]
    rows: Floats = np.stack(terms, axis=1) * _GAINS[degree]
    return rows


@dataclass(frozen=True)
class Moments:
    """The mean and the variance of one number in one group."""

    mean: Estimate
    sd: Estimate
    variance: Estimate  # Noise can make it negative.

    @classmethod
    def withheld(cls, why: str) -> Self:
        return cls(*[Estimate.without_value(why)] * 3)

    @classmethod
    def of(
        cls,
        second: NoisyTotal,
        fourth: NoisyTotal,
        ranges: Floats,
        bounds: tuple[float, float],
        spread: float,
    ) -> Self:
        """Pool the sums of some strata, each with its range.

        `spread` is a guess at the standard deviation whose noise is independent of these sums'.
        """
        sums = second.values / _GAINS[2]

        def noise_of(coefficients: Floats) -> float:
            return second.noise * float(np.linalg.norm(coefficients / _GAINS[2]))

        count = float(sums.sum()) if second.noise else round(sums.sum())
        if why := too_few(count, noise_of(np.ones_like(sums))):
            return cls.withheld(why)
        mean = float(ranges[0, 0] + np.sum(sums * _linear(ranges - ranges[0, 0])) / count)
        if count < 1.5:
            alone = Estimate.without_value("there is only one value")
            return cls(Estimate(float(np.clip(mean, *bounds)), *bounds), alone, alone)

        ends = ranges - mean
        squares = _power(ends, 2)
        total = float(np.sum(sums * squares))
        widths = np.ptp(ranges, axis=1) * sums.any(axis=1)
        if not second.noise and total < _ROUNDING * widths.max() ** 2:
            total = 0.0
        mean_noise = noise_of(_linear(ends)) / count
        # Squares about a noisy mean fall short by that mean's own variance.
        variance = total / (count - 1) + mean_noise**2
        noise = noise_of(squares - total / count) / (count - 1)

        positive = max(variance, 0.0)
        peak = float(np.sum(fourth.values / _GAINS[4] * _power(ends, 4))) / count
        least = positive**2 * (2 if second.noise else 1)
        peak = max(min(peak, positive * float(np.max(ends**2))), least)
        sampling = math.sqrt((peak - positive**2 * (count - 3) / (count - 1)) / count)

        # Noise may have hidden a variance that the quartiles show.
        plausible = max(positive, min(spread**2, positive + Z * noise))
        mean_sampling, t = math.sqrt(plausible / count), _student(count - 1)
        margin = math.hypot(t * mean_sampling, Z * mean_noise)
        value, low, high = np.clip([mean, mean - margin, mean + margin], *bounds).tolist()
        average = Estimate(value, low, high, mean_noise, mean_sampling)
        if second.noise and spread and value != mean:  # Values that vary have no mean at a bound.
            average = Estimate.without_value(_SWAMPED.format("mean"))
        doubtful = noise > spread**2 / 2
        if variance < (5 if doubtful else 1) * noise and noise:
            swamped = Estimate.without_value(_SWAMPED.format("variance"))
            return cls(average, swamped, swamped)
        # One that has only just passed that test was probably helped by its noise.
        below = 2 * Z if doubtful and variance < 7 * noise else Z
        # A variance's sampling error grows with it, so that part is symmetric in its logarithm.
        factor = math.exp(min(t * sampling / positive, 20)) if positive else 1.0
        low = positive - math.hypot(positive * (1 - 1 / factor), below * noise)
        high = positive + math.hypot(positive * (factor - 1), Z * noise)
        largest = max((bounds[1] - bounds[0]) ** 2 / 4, positive)
        sd = Estimate(*np.sqrt(np.clip([positive, low, high], 0, largest)).tolist())
        return cls(average, sd, Estimate(variance, low, high, noise, sampling))

    def difference(self, first: "Moments") -> Estimate:
        """The difference of means from the first group's, over the root of the mean variance."""
        means, variances = (self.mean, first.mean), (self.variance, first.variance)
        if why := self.variance.withheld or self.mean.withheld:
            return Estimate.without_value(why)
        if why := first.variance.withheld or first.mean.withheld:
            return Estimate.without_value(f"in the first group, {why}")
        pooled = sum(it.value or 0.0 for it in variances) / 2
        if pooled <= math.hypot(*(it.noise for it in variances)):
            return Estimate.without_value("no variation is seen within the two groups")
        value = ((self.mean.value or 0.0) - (first.mean.value or 0.0)) / math.sqrt(pooled)
        of_means, of_variances = (
            sum(it.noise**2 + it.sampling**2 for it in pair) for pair in (means, variances)
        )
        margin = Z * math.sqrt(of_means / pooled + of_variances * (value / pooled / 4) ** 2)
        return Estimate(value, value - margin, value + margin)


def _linear(ends: Floats) -> Floats:
    """The coefficients, in degree 2, of the line that has these values at each range's ends."""
    return np.stack([ends[:, 0], ends.mean(axis=1), ends[:, 1]], axis=1)


def _power(ends: Floats, degree: int) -> Floats:
    """The coefficients of that line's power, in the power's own degree."""
    exponents = np.arange(degree + 1)
    coefficients: Floats = ends[:, :1] ** (degree - exponents) * ends[:, 1:] ** exponents
    return coefficients


def _student(freedom: float) -> float:
    from scipy.special import stdtrit  # Slow to import, and of no use to a site.

    return float(stdtrit(freedom, 0.975))
