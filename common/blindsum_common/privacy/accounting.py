"""Renyi differential privacy of the sampled Gaussian mechanism, computed by dp-accounting.

That library takes seconds to import, so it is imported on first use.

Every conversion to an epsilon first sets aside the part of delta that pays for a sample outgrowing
its public bound (see `padding.py`).
"""

import functools
import logging
import math
import sys
from dataclasses import dataclass

from blindsum_common.errors import InputError
from blindsum_common.privacy.padding import OVERFLOW_DELTA

ORDERS = (
    *(tenths / 10 for tenths in range(11, 110)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)
_MIN_NOISE, _MAX_NOISE = 1e-3, 1e8
_TOLERANCE = 1e-9  # The relative precision to which noise is calibrated.


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian mechanism with noise multiplier `sigma`, run on `steps` Poisson samples."""

    sigma: float
    rate: float = 1.0
    steps: int = 1

    def divergence(self, order: float) -> float:
        """Return the Renyi divergence of all the steps together."""
        return self.steps * _divergence(self.sigma, self.rate, order)


@functools.lru_cache(4096)
def _divergence(sigma: float, rate: float, order: float) -> float:
    import dp_accounting

    # If the series for a fractional order does not converge, the library warns and gives infinity.
    # Neither sampling nor a lower order can raise the divergence, so two other bounds hold.
    logging.getLogger("absl").setLevel(logging.ERROR)
    accountant = dp_accounting.rdp.RdpAccountant([order, math.ceil(order)])
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    )
    bounds = [float(bound) for bound in accountant.rdp if not math.isnan(bound)]
    return max(0.0, min([order / (2 * sigma**2), *bounds]))


@functools.lru_cache(16)
def epsilon(divergence: float, order: float, delta: float) -> float:
    """Convert a Renyi divergence at one order to an epsilon."""
    from dp_accounting.rdp import compute_epsilon

    if delta <= OVERFLOW_DELTA:
        return math.inf
    return float(compute_epsilon([order], [divergence], delta - OVERFLOW_DELTA)[0])


def best_epsilon(mechanism: Gaussian, delta: float) -> float:
    """Return the mechanism's smallest epsilon over all the orders."""
    return min(epsilon(mechanism.divergence(order), order, delta) for order in ORDERS)


def max_rdp(target: float, order: float, delta: float) -> float:
    """Return the largest divergence at this order whose epsilon is within `target`.

    The result is negative if there is none.
    """
    return target - conversion_term(order, delta) - 1e-9


def conversion_term(order: float, delta: float) -> float:
    """Return how far epsilon exceeds the divergence (Canonne, Kamath and Steinke 2020, prop. 12).

    dp-accounting uses the same term. It is repeated here so that showing a budget stays fast.
    """
    if delta <= OVERFLOW_DELTA:
        return math.inf
    return math.log1p(-1 / order) - math.log((delta - OVERFLOW_DELTA) * order) / (order - 1)


def gaussian_order(target: float, delta: float) -> float:
    """Return the order at which the most Gaussian releases fit within an epsilon and delta."""
    return max(ORDERS, key=lambda order: max_rdp(target, order, delta) / order)


def least_noise(divergence: float, order: float, rate: float = 1.0, steps: int = 1) -> float:
    """Return the smallest noise multiplier that keeps the releases within a Renyi divergence.

    The result may be too large by a few parts in a billion, but is never too small.

    `dp_accounting.calibrate_dp_mechanism` does not fit here. It aims at an accountant's epsilon,
    which is zero for all small divergences, and it would miss the bounds that `_divergence` falls
    back on.
    """
    from scipy.optimize import brentq

    # Aiming just below the limit leaves room for rounding in the logarithms.
    target = divergence * (1 - _TOLERANCE)
    if not (target > 0 and Gaussian(_MAX_NOISE, rate, steps).divergence(order) < target):
        raise InputError(
            "No amount of noise fits this many steps into the job's budget. "
            "Raise privacy.epsilon, or ask for fewer rounds or local steps."
        )
    if Gaussian(_MIN_NOISE, rate, steps).divergence(order) <= divergence:
        return _MIN_NOISE
    sufficient = [_MAX_NOISE]

    def excess(log_sigma: float) -> float:
        sigma = math.exp(log_sigma)
        found = Gaussian(sigma, rate, steps).divergence(order)
        if found <= divergence:
            sufficient.append(sigma)
        return math.log(max(found, sys.float_info.min)) - math.log(target)

    # On logarithmic axes the curve is nearly straight, so Brent's method needs few steps. Its root
    # may lie on either side of the true one, so the answer is the best noise that was seen to fit.
    brentq(excess, math.log(_MIN_NOISE), math.log(_MAX_NOISE), xtol=_TOLERANCE, disp=False)
    return min(sufficient)
