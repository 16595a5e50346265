"""The opened sums of a description, read by column and by group."""

import math

import numpy as np

from blindsum_common.algorithms.base import Arrays
from blindsum_common.algorithms.description.histogram import SITES_CHANGED, Histogram
from blindsum_common.algorithms.description.moments import Moments
from blindsum_common.algorithms.description.queries import (
    ABOVE,
    BELOW,
    CELLS,
    COUNTS,
    EDGES,
    FOURTH_MOMENTS,
    HISTOGRAMS,
    MISSING,
    MOMENTS,
    OUTSIDE,
    RANGES,
    WHOLE,
    Layout,
)
from blindsum_common.algorithms.description.shares import Shares
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Estimate, Z
from blindsum_common.secagg.aggregate import NoisyTotal

# In an algorithm's state: how many sums have been opened.
SUMS = "sums"


def noise_key(segment: str) -> str:
    return f"noise of {segment}"


class Totals:
    """A description's state, which has the latest total of each segment, and its inputs."""

    def __init__(self, layout: Layout, state: Arrays) -> None:
        self.layout = layout
        self._state = state
        self._query = layout.queries()[int(state[SUMS][0]) - 1].name
        widths = [layout.widths[name] * layout.strata for name in layout.described]
        self._starts = dict(zip(layout.described, np.cumsum([0, *widths]), strict=False))

    def count(self, group: int) -> Estimate:
        """The number of units in a group. It is no estimate from a sample, so only noise counts."""
        counts, noise = self._size(group)
        return count_estimate(float(counts.sum()), noise)

    def cells(self, name: str) -> NoisyTotal:
        """A column's counts, as [strata, kinds of cell]. Those of `by` are in one stratum."""
        if name == self.layout.by_column:
            counts, noise = self._total(COUNTS)
            return NoisyTotal(counts[None], noise)
        counts, noise = self._total(CELLS)
        start, shape = self._starts[name], (self.layout.strata, self.layout.widths[name])
        return NoisyTotal(counts[start : start + math.prod(shape)].reshape(shape), noise)

    def categories(self, name: str, group: int) -> Shares:
        """Each category's share of the rows that have a value."""
        cells, variance = self._cells_in(name, group)
        counts, size = cells[:MISSING], self._size(group)
        # The sum of hundreds of categories is noisier than the group's size less its empty cells.
        if (other := size.noise**2 + 2 * variance) < len(counts) * variance / 4:
            return Shares(counts, size.values.sum() - cells[MISSING:].sum(), variance, other)
        return Shares(counts, counts.sum(), variance, len(counts) * variance, variance)

    def missing(self, name: str, group: int) -> Estimate:
        """The share of a group's rows without a usable value."""
        cells, variance = self._cells_in(name, group)
        size, empty = self._size(group), cells[MISSING:].sum(keepdims=True)
        covariance = 2 * variance if name == self.layout.by_column else 0.0
        shares = Shares(empty, size.values.sum(), 2 * variance, size.noise**2, covariance)
        return shares.estimates()[0]

    def histogram(self, name: str, group: int) -> Histogram:
        layout, (counts, noise) = self.layout, self._total(HISTOGRAMS)
        shape = (len(layout.numbers), len(layout.groups), -1)
        at = layout.numbers.index(name), group
        weight = layout.histogram_weights(self._query)[group]
        edges, most = self._state[EDGES].reshape(shape)[at], layout.columns[name].bounds[1]
        return Histogram.of(edges, counts.reshape(shape)[at] / weight, noise / weight, most)

    def is_whole(self, name: str) -> bool:
        """Whether a column holds whole numbers, as far as enough of them show through the noise."""
        counts, noise = self._total(WHOLE)
        whole, fractions = counts.reshape(-1, 2)[self.layout.numbers.index(name)]
        return bool(fractions <= 3 * noise and whole > 15 * noise)

    def ranges(self, name: str) -> Floats:
        """The range of each stratum's moments."""
        return self._by_stratum(self._state[RANGES], name)

    def moments(self, name: str, group: int, spread: float) -> Moments:
        strata, bounds = self.layout.strata_of(group), self.layout.columns[name].bounds
        if self._spills(name, strata):
            return Moments.withheld(
                SITES_CHANGED
                if self.layout.exact
                else "some values lie far beyond the rest. Narrow min and max"
            )
        second, fourth = (
            NoisyTotal(self._by_stratum(values, name)[strata], noise)
            for values, noise in map(self._total, (MOMENTS, FOURTH_MOMENTS))
        )
        return Moments.of(second, fourth, self.ranges(name)[strata], bounds, spread)

    def _spills(self, name: str, strata: slice) -> bool:
        """Whether values are seen outside a range that is narrower than the bounds."""
        (cells, noise), (least, most) = self.cells(name), self.layout.columns[name].bounds
        low, high = self.ranges(name)[strata].T
        narrowed = np.column_stack([(low > least) | (high < most), low > least, high < most])
        outside = cells[strata][:, [OUTSIDE, BELOW, ABOVE]] * narrowed
        limits = np.maximum(3.5 * noise * np.sqrt(narrowed.sum(axis=0)), 0.5)
        return bool((outside.sum(axis=0) > limits).any())

    def _cells_in(self, name: str, group: int) -> tuple[Floats, float]:
        """A column's counts in one group, with the variance of each."""
        cells, noise = self.cells(name)
        own = cells[self.layout.strata_of(group)]
        return own.sum(axis=0), noise**2 * len(own)

    def _size(self, group: int) -> NoisyTotal:
        """The counts that add up to a group's size, with the noise in their sum."""
        counts, noise = self._total(COUNTS)
        own = counts[self.layout.strata_of(group)]
        return NoisyTotal(own, noise * math.sqrt(len(own)))

    def _by_stratum(self, values: Floats, name: str) -> Floats:
        shape = (len(self.layout.numbers), self.layout.strata, -1)
        own: Floats = values.reshape(shape)[self.layout.numbers.index(name)]
        return own

    def _total(self, segment: str) -> NoisyTotal:
        return NoisyTotal(self._state[segment], float(self._state[noise_key(segment)][0]))


def count_estimate(count: float, noise: float) -> Estimate:
    """A count in whole numbers, with its interval."""
    low, high = max(round(count - Z * noise), 0), round(max(count, 0) + Z * noise)
    return Estimate(max(round(count), 0), low, high, noise)
