"""Robustly adding up several groups' vectors of counts, of which a few may be false.

Coordinate 0 of a group's total counts its rows. Dividing by it gives the group's shares.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from blindsum_common.algorithms.robust import rules
from blindsum_common.arrays import Floats

# Computes centres and spreads from a vector of shares and the standard deviation of its noise.
Moments: TypeAlias = Callable[[Floats, float], tuple[Floats, Floats]]

# A count is used as a divisor only if it exceeds this many standard deviations of its noise.
_LEAST_SIGNAL_TO_NOISE = 5.0
# No group weighs more than this many times the (f + 1)th largest, which f liars cannot inflate.
_MAX_WEIGHT_RATIO = 3.0
# All groups are kept if their total is within this many deviations of their median.
_KEEP_ALL_DISTANCE = 0.1
# This is added to each share when distances are scaled, so that rare ones do not dominate.
_RARE_SHARE = 0.01
_MOST_TRIALS = 100


def robust_total(
    totals: Floats, noises: Floats, tolerate: int, moments: Moments
) -> tuple[Floats, float]:
    """Return a robust sum of the rows of `totals`, and the standard deviation of its noise.

    Up to f = `tolerate` rows may be false, and there must be at least 2f + 1. Groups are kept or
    left out whole: a variance is a small difference between two coordinates, so a median taken in
    each coordinate would let a bad group make it negative.
    """
    groups, counts = len(totals), totals[:, 0]
    # A median is noisier than a mean, by this much at most.
    inefficiency = math.sqrt(1 + (math.pi - 2) * tolerate / max(groups - 1, 1))
    typical, typical_noise = float(np.median(counts)), float(np.median(noises))
    if typical <= max(_LEAST_SIGNAL_TO_NOISE * typical_noise, 1e-6):
        return groups * rules.trimmed_mean(totals, tolerate), inefficiency * math.hypot(*noises)

    largest = float(np.sort(counts)[-tolerate - 1])
    sizes = counts.clip(0, _MAX_WEIGHT_RATIO * largest)
    weights = np.divide(sizes, counts, out=np.zeros(groups), where=counts > 0)
    shares = totals / np.maximum(counts, np.maximum(noises, 1e-6))[:, None]
    shares[:, 0] = 1
    error = typical_noise / typical
    low, high = _share_bounds(shares, tolerate, error)
    distance = _distance_from_median(shares, error, moments)

    def without(left_out: tuple[int, ...]) -> Floats:
        kept = np.delete(np.arange(groups), left_out)
        pooled: Floats = weights[kept] @ totals[kept] / sizes[kept].sum()
        return pooled.clip(low, high)

    left_out: tuple[int, ...] = ()
    if distance(without(())) > _KEEP_ALL_DISTANCE:
        trials = _trials(np.array([distance(own) for own in shares]), tolerate)
        possible = (trial for trial in trials if np.delete(sizes, trial).any())
        left_out = min(possible, key=lambda trial: distance(without(trial)), default=())
    kept_size = float(np.delete(sizes, left_out).sum())
    size = kept_size + float(np.minimum(sizes[list(left_out)], largest).sum())
    noise = math.hypot(*np.delete(weights * noises, left_out)) * size / kept_size
    return size * without(left_out), inefficiency * noise


def _share_bounds(shares: Floats, tolerate: int, error: float) -> tuple[Floats, Floats]:
    """Return the lowest and highest value that each pooled share may take.

    Each bound is what more than `tolerate` groups reach, widened by half of the part that stands
    clear of noise. So a few groups can neither erase a rare class, nor report a fault that no other
    group has.
    """
    ends = np.sort(shares, axis=0)[[tolerate, -tolerate - 1]]
    room = np.maximum(np.abs(ends) - 3 * error, 0) / 2
    return ends[0] - room[0], ends[1] + room[1]


def _distance_from_median(
    shares: Floats, error: float, moments: Moments
) -> Callable[[Floats], float]:
    """Return a function that measures how far a vector of shares is from the groups' median.

    The distance is the largest scaled difference in any share, centre or logarithm of a spread.
    """
    middle = rules.median(shares)
    centre, spread = np.median([moments(own, error) for own in shares], axis=0)
    deviation = np.sqrt(np.abs(middle) + _RARE_SHARE + (10 * error) ** 2)

    def distance(own: Floats) -> float:
        centres, spreads = moments(own, error)
        gaps = (own - middle) / deviation, (centres - centre) / spread, np.log(spreads / spread)
        return float(np.abs(np.concatenate(gaps)).max())

    return distance


def _trials(distances: Floats, tolerate: int) -> Iterator[tuple[int, ...]]:
    """Yield each way to leave out `tolerate` groups, among the furthest if there are too many."""
    suspects = len(distances)
    while math.comb(suspects, tolerate) > _MOST_TRIALS:
        suspects -= 1
    return itertools.combinations(np.argsort(-distances)[:suspects].tolist(), tolerate)
