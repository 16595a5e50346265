"""Public bounds on how many units a site works on, from its declared size alone.

A site pads its work on a table to these, so that its running time says nothing of its true size.
They also give the width of a sum's ring, and the number of seats among which a sample is placed at
random. If a count exceeds its bound, all of its units are still processed, but their places may
then depend on each other.

That chance is paid from delta: `accounting.py` takes `OVERFLOW_DELTA` off every delta before it
finds an epsilon. Each bound fails at most once in 10^30 uses, so this covers 10^13 of them, and the
longest job has 10^11 steps. Whether a bound holds turns only on the declared size and the other
units, and the Gaussian analysis holds given those. So the chance counts once, not e^epsilon times.
"""

import math

OVERFLOW_DELTA = 1e-17

_DEVIATIONS = 11.5  # A normal value lies further out with less than `_OVERFLOW_CHANCE`.
# The lower bound can be looser: when it fails, it only tells a small site from a smaller one.
_DEVIATIONS_BELOW = 6
_OVERFLOW_CHANCE = 1e-30


def most_training_units(declared: int, noise: float) -> int:
    """Return an upper bound on a site's true number of training units, and on a neighbour's.

    `noise` is the standard deviation of the noise with which the `declared` size was released.
    """
    return math.ceil(declared + _DEVIATIONS * noise) + 1


def fewest_training_units(declared: int, noise: float) -> float:
    """Return a lower bound on a site's true number of training units."""
    return declared - _DEVIATIONS_BELOW * noise


def most_validation_units(training_units: int, share: float) -> int:
    """Return an upper bound on the units that are held out beside this many training units.

    Each unit is held out independently with probability `share`. So this looks for a number of
    units among which the training ones would surely be too many.
    """
    held_out = 0
    while (most := _binomial_bound(training_units + held_out, share)) > held_out:
        held_out = most
    return held_out


def most_sampled(units: int, rate: float) -> int:
    """Return an upper bound on the size of a Poisson sample of `units` at this rate."""
    return min(units, _binomial_bound(units, rate))


def _binomial_bound(trials: int, rate: float) -> int:
    """Return a count that is reached with at most the chance allowed, by Bernstein's inequality."""
    exponent, variance = -math.log(_OVERFLOW_CHANCE), trials * rate * (1 - rate)
    excess = exponent / 3 + math.sqrt((exponent / 3) ** 2 + 2 * exponent * variance)
    return math.ceil(trials * rate + excess)
