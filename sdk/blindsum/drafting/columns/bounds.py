"""Choosing round numbers as the public bounds of a numeric column."""

import math
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

LARGEST = 1e29
# The 99th percentile over the median. It is 6.6 for an exponential distribution.
_HEAVY_TAIL = 8
# On smaller numbers than this, log(1 + x) changes too little.
_LEAST_TAIL = 20
_LEAST_VALUES = 30


def is_heavy_tailed(counts: Mapping[float, int]) -> bool:
    """Return whether the sizes of a column's values, zeros aside, span orders of magnitude."""
    numbers = sorted(counts.keys() - {0}, key=abs)
    if len(numbers) < _LEAST_VALUES:
        return False
    ranks = np.cumsum([counts[number] for number in numbers])
    total = int(ranks[-1])
    places = np.searchsorted(ranks, [total / 2, total - max(1, total // 100)])
    median, tail = (abs(numbers[place]) for place in places.tolist())
    return bool(tail >= max(_HEAVY_TAIL * median, _LEAST_TAIL))


def round_bounds(counts: Mapping[float, int], *, keep_tails: bool = False) -> tuple[float, float]:
    """Return round bounds for a column, from the rows of each of its two or more values.

    Noise grows with the range, so a feature's few extreme values are better clipped than covered.
    """
    numbers = sorted(counts)
    ranks = np.cumsum([counts[number] for number in numbers])
    total = int(ranks[-1])
    spare = max(1, total // 100)
    first, last = (
        numbers[int(np.searchsorted(ranks, rank))] for rank in (spare + 1, total - spare)
    )
    low, high = numbers[0], numbers[-1]
    if first < last and not keep_tails:
        slack = (last - first) / 2
        low = low if first - low <= slack else first
        high = high if high - last <= slack else last
    # A small sample has probably not seen the ends of the range.
    margin = (high - low) / total if total < 200 else 0.0
    low = max(low - margin, 0.0) if low >= 0 else low - margin
    high = min(high + margin, 0.0) if high <= 0 else high + margin

    step = _step(high - low)
    if all(number.is_integer() for number in numbers):
        step = max(step, Decimal(1))
    low = float(math.floor(Decimal(repr(low)) / step) * step)
    high = float(math.ceil(Decimal(repr(high)) / step) * step)
    return low, high


def _step(width: float) -> Decimal:
    """The largest of 1, 2 or 5 times a power of ten that fits into the width four times."""
    quarter = Decimal(repr(width)) / 4
    power = Decimal(1).scaleb(quarter.adjusted())
    return max(factor * power for factor in (1, 2, 5) if factor * power <= quarter)
