"""Public bounds on how many units a site works on, from its declared size alone.

A site pads its work to these, so that the time which it takes says nothing of its true size. Each
bound lies eight deviations out, so a count passes it less than once in 10^14 times. It is then
worked on whole.
"""

import math

_DEVIATIONS = 8
# A lower bound that fails only tells a small site from a smaller one.
_DEVIATIONS_BELOW = 6
# The normal law is a poor guide to a count whose mean is near zero.
_FEW = 12


def most_training_units(declared: int, noise: float) -> int:
    """`noise` is the standard deviation that the declared size was released with."""
    return math.ceil(declared + _DEVIATIONS * noise)


def fewest_training_units(declared: int, noise: float) -> float:
    return declared - _DEVIATIONS_BELOW * noise


def most_validation_units(training_units: int, share: float) -> int:
    """Each unit is held out by a coin, so their count beside so many is negative binomial."""
    mean = (training_units + 1) * share / (1 - share)
    return math.ceil(mean + _DEVIATIONS * math.sqrt(mean / (1 - share)) + _FEW)


def most_sampled(units: int, rate: float) -> int:
    """In a Poisson sample of so many units."""
    mean = units * rate
    return min(units, math.ceil(mean + _DEVIATIONS * math.sqrt(mean * (1 - rate)) + _FEW))
