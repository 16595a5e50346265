"""The mean squared error under DP, and its root."""

import math

import numpy as np

from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import TOO_NOISY, Estimate, ValidationCount, Z
from blindsum_common.metrics.means import skewed_margins

# The grid of squared errors, in units of the square of the target's range.
_KNOTS = np.append(0.0, 2.0 ** np.arange(-23, 1))
# A knot is taken to be in use if its count exceeds this many standard deviations of the noise.
_LEAST_SIGNAL_TO_NOISE = 3.0
_KNOTS_BEYOND = 2
_ONE_SIDED = 1.645


class SquaredErrors:
    """Encodes squared errors as weights on a grid of knots, and estimates their mean under DP.

    Each error is split between the two knots around it, so that its mean is kept. The noise in the
    mean comes from the largest knots, which few errors reach. So the estimate goes only a little
    beyond the knots that are in use, and the interval allows for the rest.
    """

    length = len(_KNOTS)

    def rows(self, values: Floats) -> Floats:
        values = np.clip(values, 0.0, 1.0)
        above = np.maximum(np.searchsorted(_KNOTS, values), 1)
        upper = (values - _KNOTS[above - 1]) / (_KNOTS[above] - _KNOTS[above - 1])
        rows = np.zeros((len(values), self.length))
        examples = np.arange(len(values))
        rows[examples, above], rows[examples, above - 1] = upper, 1 - upper
        return rows

    def read(self, total: Floats, noise: float, sample: ValidationCount) -> Estimate:
        shares, noise = total / sample.count, noise / sample.count
        if not len(in_use := np.flatnonzero(shares > _LEAST_SIGNAL_TO_NOISE * noise)):
            return Estimate.without_value(TOO_NOISY)
        knots = _KNOTS[: in_use[-1] + 1 + _KNOTS_BEYOND]
        least = float(knots[: in_use[-1] + 1] @ shares[: in_use[-1] + 1])
        mean = min(max(float(knots @ shares[: len(knots)]), least / 2, _KNOTS[1]), 1.0)
        variance = float(knots**2 @ shares[: len(knots)]) - mean**2
        sampling = math.sqrt(max(variance, mean**2) / sample.size)
        below, above = skewed_margins(mean, sampling)
        count_noise = mean * sample.noise / sample.count
        near, far = (
            math.hypot(noise * float(np.linalg.norm(it)), count_noise) for it in (knots, _KNOTS)
        )
        unbiased = float(_KNOTS @ shares)
        high = max(unbiased + math.hypot(above, Z * far), mean + math.hypot(above, Z * near) / 4)
        # The more that the unused knots widen the upper end, the less often it is too low. The
        # lower end takes over that part of the 5%.
        lean = 1 - (1 - _ONE_SIDED / Z) * (1 - (near / far) ** 2 if far else 0.0)
        low = max(mean - lean * math.hypot(below, Z * near), 0.0)
        return Estimate(mean, low, min(high, 1.0), near, sampling)


def mse_and_rmse(squared: Estimate, target_range: float) -> dict[str, Estimate]:
    """Convert a mean squared error in units of the target's range into `loss` and `rmse`."""
    if squared.value is None:
        return {"loss": squared, "rmse": squared}
    ends = squared.value, squared.low, squared.high
    deviations = squared.noise, squared.sampling
    slope = 0.5 / math.sqrt(squared.value) if squared.value > 0 else 0.0
    loss = [it * target_range**2 for it in (*ends, *deviations)]
    root = [math.sqrt(max(it, 0.0)) for it in ends] + [it * slope for it in deviations]
    rmse = [it * target_range for it in root]
    return {
        name: Estimate(value, low, high, noise, sampling)
        for name, (value, low, high, noise, sampling) in {"loss": loss, "rmse": rmse}.items()
    }
