"""The mean of a value over the validation examples, with its variance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import (
    TOO_FEW,
    TOO_NOISY,
    Estimate,
    ValidationCount,
    Z,
    score_interval,
)

# A square goes in the slot for its power of 2^16, so that a huge one does not coarsen the sum's
# fixed-point scale.
_SQUARE_SCALES = 2.0 ** (16 * np.arange(-4, 16))
_CLIP_WEIGHT = 0.5  # Of the coordinate that counts clipped values.
_ROW_NORM = math.hypot(1, _CLIP_WEIGHT)  # The largest norm of a row with that coordinate.
_MOST_CLIPPED = 0.05  # If a larger share of the values is clipped, the mean is withheld.


@dataclass(frozen=True)
class BoundedMean:
    """Estimates the mean of a bounded value under DP.

    Each value is clipped and mapped to u in [-1, 1], and contributes (u, 1 - u^2) to the total.
    """

    low: float
    high: float
    length = 2

    def rows(self, values: Floats) -> Floats:
        u = 2 * (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low) - 1
        return np.column_stack([u, 1 - u * u])

    def read(self, total: Floats, noise: float, sample: ValidationCount) -> Estimate:
        mean, noise = min(max(total[0] / sample.count, -1.0), 1.0), noise / sample.count
        # The variance of u, which is taken to be no less than its own noise.
        variance = max(1 - total[1] / sample.count - mean**2, noise)
        variance = min(variance, 1 - mean**2)
        return bounded_estimate(
            (1 + mean) / 2, variance / 4, noise / 2, sample, self.low, self.high
        )


@dataclass(frozen=True)
class DeclaredMean:
    """A `BoundedMean` whose bounds are the job's, and may be wrong. It counts what it clips."""

    name: str
    mean: BoundedMean
    length = 3

    def rows(self, values: Floats) -> Floats:
        outside = (values < self.mean.low - 1e-6) | (values > self.mean.high + 1e-6)
        return np.column_stack([self.mean.rows(values), _CLIP_WEIGHT * outside]) / _ROW_NORM

    def read(self, total: Floats, noise: float, sample: ValidationCount) -> Estimate:
        total, noise = total * _ROW_NORM, noise * _ROW_NORM
        estimate = self.mean.read(total, noise, sample)
        if (total[2] - 3 * noise) / _CLIP_WEIGHT <= _MOST_CLIPPED * sample.count:
            return estimate
        bounds = f"{self.mean.low:g} to {self.mean.high:g}"
        why = f"many values are outside {bounds}. Widen task.metrics.{self.name}"
        return replace(estimate, withheld=why)


@dataclass(frozen=True)
class ExactMean:
    """Estimates a mean without DP, and so clips nothing.

    `bounds`, if given, are those within which the values should lie, and shape the interval.
    """

    bounds: tuple[float, float] | None = None
    is_positive: bool = False
    length = 1 + len(_SQUARE_SCALES)

    def rows(self, values: Floats) -> Floats:
        squares = np.minimum(np.abs(values), math.sqrt(_SQUARE_SCALES[-1])) ** 2
        slots = np.searchsorted(_SQUARE_SCALES, squares)
        rows = np.zeros((len(values), self.length))
        rows[:, 0] = values
        rows[np.arange(len(values)), 1 + slots] = squares / _SQUARE_SCALES[slots]
        return rows

    def read(self, total: Floats, noise: float, sample: ValidationCount) -> Estimate:
        mean = float(total[0]) / sample.count
        variance = max(float(total[1:] @ _SQUARE_SCALES) / sample.count - mean * mean, 0.0)
        if self.bounds and self.bounds[0] <= mean <= self.bounds[1]:
            low, high = self.bounds
            share, spread = (mean - low) / (high - low), variance / (high - low) ** 2
            if spread <= share * (1 - share) + 1e-9:  # Or else some are outside the bounds.
                return bounded_estimate(share, spread, 0.0, sample, low, high)
        if sample.size < 2:
            return Estimate.without_value(TOO_FEW)
        error = math.sqrt(variance / (sample.size - 1))
        if self.is_positive and mean > 0:
            below, above = skewed_margins(mean, error)
            return Estimate(mean, mean - below, mean + above, sampling=error)
        return Estimate(mean, mean - Z * error, mean + Z * error, sampling=error)


def skewed_margins(mean: float, error: float) -> tuple[float, float]:
    """How far below and above a mean of positive values its interval ends.

    A sample that lacks the largest values understates both the mean and its error. So the upper
    end takes the error to grow with the true mean, up to ten times the estimate.
    """
    relative = Z * error / mean
    return -mean * math.expm1(-relative), mean / (1 - min(relative, 0.9)) - mean


def bounded_estimate(
    share: float, variance: float, noise: float, sample: ValidationCount, low: float, high: float
) -> Estimate:
    """Estimate a mean that lies between `low` and `high`, with its score interval.

    `share` and `variance` are the mean and variance of the values after mapping them to [0, 1], and
    `noise` is the standard deviation of the privacy noise in `share`.
    """
    # The variance over the most that such a mean allows. With little evidence it is near 1.
    dispersion = (sample.size * variance + 0.25) / (sample.size * share * (1 - share) + 0.25)

    def sampling_variance(true: float) -> float:
        return dispersion * true * (1 - true) / sample.size

    def noise_variance(true: float) -> float:
        return noise**2 + ((true - 0.5) * sample.noise / sample.count) ** 2

    ends = score_interval(share, lambda true: sampling_variance(true) + noise_variance(true))
    if ends[1] - ends[0] > 0.5:
        return Estimate.without_value(
            TOO_NOISY if noise_variance(0.5) > sampling_variance(0.5) else TOO_FEW
        )
    width = high - low
    value, least, most = (min(low + width * it, high) for it in (share, *ends))
    noise, sampling = (width * math.sqrt(it(share)) for it in (noise_variance, sampling_variance))
    return Estimate(value, least, most, noise, sampling)
