"""Choosing the bins of each sum's histograms, and the range of the moments, from the sum before.

Bins always cover the bounds, so a poor choice widens a quartile's interval and does not bias it.
"""

import math
from collections.abc import Sequence

import numpy as np

from blindsum_common.algorithms.description.histogram import QUARTILES, Histogram, exact_ranks
from blindsum_common.arrays import Floats

# Every bin adds noise to a rank, so there are few of them where there is noise.
NOISY_EDGES, EXACT_EDGES = 40, 452

# Where a quartile's edges lie, in standard errors of its rank.
_SPACING = 1.4
_STEPS = np.arange(-3, 4, dtype=np.float64)
# A range reaches this many times as far from the median as the values that were seen.
_REACH = 3
# With noise, it replaces the bounds only if it is this much narrower.
_LEAST_GAIN = 4
# It also needs so many values that the noise could hide no more than this share of them.
_MOST_HIDDEN = 0.02


def first_edges(bounds: tuple[float, float], exact: bool) -> Floats:
    """Even bins, with finer ones towards zero for an amount that is small beside its bounds."""
    least, most = bounds
    origin = min(max(0.0, least), most)
    if exact:
        even, shares = 256, 2 ** -(4 + np.arange(96) / 4)
    else:
        even, shares = 12, 4 ** -np.arange(2, 13, dtype=np.float64)
    near = [origin + (bound - origin) * shares for bound in bounds]
    return _edges([np.linspace(least, most, even + 1), *near], bounds, exact)


def exact_edges(before: Histogram) -> Floats:
    """Divide the bins of the order statistics that are wanted. The counts have no noise."""
    parts = [(1, 1), (round(before.total), 1)]
    for level in QUARTILES.values():
        parts += zip(exact_ranks(before.total, level), (8, 64, 64, 8), strict=True)
    places = [(before.bin_of(rank), count) for rank, count in parts]
    edges = [np.linspace(before.lows[at], before.highs[at], count + 1) for at, count in places]
    return _edges(edges, before.bounds, exact=True)


def spread_edges(own: Histogram, pooled: Histogram, whole: bool) -> Floats:
    """Bins of about equal counts. Those of all rows together also reach far into the tails."""
    edges = _Distribution(own, pooled).quantiles(np.arange(1, 16) / 16)
    found = [edges]
    if own is pooled:
        median, steps = edges[7], 1.6 ** np.arange(1, 11)
        found += [median + (end - median) * steps for end in (edges[0], edges[-1])]
    return _edges([np.floor(it) for it in found] if whole else found, own.bounds, exact=False)


def quartile_edges(own: Histogram, pooled: Histogram, whole: bool) -> Floats:
    """Bins around each quartile, as far out as its interval is likely to reach."""
    distribution = _Distribution(own, pooled)
    count = distribution.count
    error = math.sqrt((count + len(own.counts) * own.noise**2) / 5) / count
    spacing, found = min(_SPACING * error, 1 / 8), []
    for level in QUARTILES.values():
        # All three share one lattice, so that overlapping bins coincide.
        levels = (round(level / spacing) + _STEPS) * spacing
        edges = distribution.quantiles(levels[(levels > 0) & (levels < 1)])
        found += [edges, own.highs[own.highs < edges[0]][-1:], own.highs[own.highs > edges[-1]][:1]]
        if whole and edges[-1] - edges[0] < len(_STEPS):
            found[-3] = distribution.quantiles(np.array([level])) + _STEPS
    return _edges([np.floor(it) for it in found] if whole else found, own.bounds, exact=False)


def moment_range(seen: Histogram) -> tuple[float, float]:
    """The range to which values are clipped for their mean and variance.

    Noise grows with its width, and so does rounding. It is the bounds, unless those are far too
    wide for the values.
    """
    least, most = seen.bounds
    filled = np.flatnonzero(seen.counts > max(3 * seen.noise, 0.5))
    if not len(filled):
        return least, most
    low, high = seen.lows[filled[0]], seen.highs[filled[-1]]
    if not seen.noise:
        margin = _REACH * (high - low) or (most - least) / 1e6
        return max(low - margin, least), min(high + margin, most)
    median = _Distribution(seen, seen).quantiles(np.array([0.5]))[0]
    low = max(median - _REACH * (median - low), least)
    high = min(median + _REACH * (high - median), most)
    # If nearly all values are tied, the mean depends on the few that are not.
    tied = seen.counts.max() > 0.9 * seen.counts[filled].sum()
    few = 3 * seen.noise > _MOST_HIDDEN * seen.total
    if tied or few or _LEAST_GAIN * (high - low) > most - least:
        return least, most
    return low, high


class _Distribution:
    """A guess at a group's distribution, which follows all rows' where noise hides its own."""

    def __init__(self, own: Histogram, pooled: Histogram) -> None:
        self._values = np.union1d(own.highs, pooled.highs)
        mine, everyone = self._ranks(own), self._ranks(pooled)
        ranks = mine + everyone / everyone[-1] * 5 * own.noise
        self._levels = ranks / ranks[-1]
        self.count = max(float(ranks[-1]), 1.0)

    def quantiles(self, levels: Floats) -> Floats:
        values: Floats = np.interp(levels, self._levels, self._values)
        return values

    def _ranks(self, histogram: Histogram) -> Floats:
        counts = np.where(histogram.counts > 1.5 * histogram.noise, histogram.counts, 0.0)
        ranks: Floats = np.interp(self._values, histogram.highs, np.cumsum(counts + 1e-6))
        return ranks


def _edges(parts: Sequence[Floats], bounds: tuple[float, float], exact: bool) -> Floats:
    """Sorted edges that give each bound a bin of its own. The last is repeated to fill them up."""
    least, last = bounds[0], math.nextafter(bounds[1], -math.inf)
    # Sites read anything below 1e-60 as zero, and never compare with a subnormal number.
    last = -1e-60 if bounds[1] == 0 else last
    edges = np.unique(np.concatenate([[least, last], *parts]).clip(least, last))
    return np.pad(edges, (0, (EXACT_EDGES if exact else NOISY_EDGES) - len(edges)), "edge")
