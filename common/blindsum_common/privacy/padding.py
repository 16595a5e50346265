"""Public bounds on how many units a site works on, from its declared size alone.

A site pads its work to these, so that its running time says nothing of its true size, and a sum's
ring is as wide as they require. Each upper bound lies eight standard deviations out, so a count
exceeds it less than once in 10^14 times. All of its units are then still processed.
"""

import math

_DEVIATIONS = 8
# The lower bound can be looser: when it fails, it only tells a small site from a smaller one.
_DEVIATIONS_BELOW = 6
# An extra margin, since the normal approximation is poor for a count whose mean is near zero.
_SMALL_COUNT_MARGIN = 12


def most_training_units(declared: int, noise: float) -> int:
    """Return an upper bound on a site's true number of training units.

    `noise` is the standard deviation of the noise with which the `declared` size was released.
    """
    return math.ceil(declared + _DEVIATIONS * noise)


def fewest_training_units(declared: int, noise: float) -> float:
    """Return a lower bound on a site's true number of training units."""
    return declared - _DEVIATIONS_BELOW * noise


def most_validation_units(training_units: int, share: float) -> int:
    """Return an upper bound on the units that are held out beside this many training units.

    Each unit is held out independently with probability `share`, so the count is negative binomial.
    """
    mean = (training_units + 1) * share / (1 - share)
    return math.ceil(mean + _DEVIATIONS * math.sqrt(mean / (1 - share)) + _SMALL_COUNT_MARGIN)


def most_sampled(units: int, rate: float) -> int:
    """Return an upper bound on the size of a Poisson sample of `units` at this rate."""
    mean = units * rate
    return min(
        units, math.ceil(mean + _DEVIATIONS * math.sqrt(mean * (1 - rate)) + _SMALL_COUNT_MARGIN)
    )
