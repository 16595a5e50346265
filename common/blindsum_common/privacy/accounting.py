"""Renyi differential privacy of the sampled Gaussian mechanism, computed by dp-accounting.

That library takes seconds to import, so it is imported on first use.
"""

import functools
import logging
import math
from dataclasses import dataclass

from blindsum_common.errors import InputError

ORDERS = (
    *(tenths / 10 for tenths in range(11, 110)),
    *range(11, 64),
    *(64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024),
)
_MIN_NOISE, _MAX_NOISE = 1e-3, 1e8


@dataclass(frozen=True)
class Gaussian:
    """Some releases, each over a fresh Poisson sample, with noise of `sigma` sensitivities."""

    sigma: float
    rate: float = 1.0
    steps: int = 1

    def divergence(self, order: float) -> float:
        return self.steps * _divergence(self.sigma, self.rate, order)


@functools.lru_cache(4096)
def _divergence(sigma: float, rate: float, order: float) -> float:
    import dp_accounting

    # It warns when the series for a fractional order does not converge, and gives infinity.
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
    """The epsilon of a Renyi divergence at one order."""
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon([order], [divergence], delta)[0])


def best_epsilon(mechanism: Gaussian, delta: float) -> float:
    return min(epsilon(mechanism.divergence(order), order, delta) for order in ORDERS)


def max_rdp(target: float, order: float, delta: float) -> float:
    """The largest divergence at this order whose epsilon is `target`; negative if there is none."""
    return target - conversion_term(order, delta) - 1e-9


def conversion_term(order: float, delta: float) -> float:
    """What epsilon exceeds the divergence by (Canonne, Kamath and Steinke 2020, proposition 12).

    It is dp-accounting's, written out so that showing a budget need not import that.
    """
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def gaussian_order(target: float, delta: float) -> float:
    """The order at which the most Gaussian releases fit within an epsilon and delta."""
    return max(ORDERS, key=lambda order: max_rdp(target, order, delta) / order)


def least_noise(divergence: float, order: float, rate: float = 1.0, steps: int = 1) -> float:
    """The smallest noise multiplier whose releases stay within a divergence."""
    low, high = _MIN_NOISE, _MAX_NOISE
    if not Gaussian(high, rate, steps).divergence(order) <= divergence:
        raise InputError(
            "No amount of noise fits this many steps into the job's budget. "
            "Raise privacy.epsilon, or ask for fewer rounds or local steps."
        )
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        if Gaussian(middle, rate, steps).divergence(order) <= divergence:
            high = middle
        else:
            low = middle
    return high
