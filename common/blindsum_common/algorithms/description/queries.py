"""The sums of a description, and what each row adds to them.

Every reported figure comes from the last sum, so all are of the same sites. Where there are
numbers to describe, two histograms come first. They only choose the last sum's bins and ranges.

Each row is in one stratum: its group, or that of the rows without one. Counts and moments are by
stratum, and `all` is their total. Histograms have bins of their own for `all` and for each group,
so a row is in two of those.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from blindsum_common.algorithms.description import bins, moments
from blindsum_common.algorithms.studies.grouping import ALL, Grouping, group_column
from blindsum_common.arrays import Floats, Indices, without_tiny
from blindsum_common.privacy.query import (
    Batch,
    Block,
    Outer,
    Parameters,
    Query,
    RowFunction,
    Segment,
    fixed,
    floats,
    free_share,
)
from blindsum_common.settings.columns import Column
from blindsum_common.settings.privacy import Privacy

# Queries.
COARSE, FINE, DESCRIPTION = "coarse histograms", "fine histograms", "description"
# Segments.
COUNTS, CELLS, HISTOGRAMS, WHOLE = "counts", "cell counts", "histograms", "whole numbers"
MOMENTS, FOURTH_MOMENTS = "moments", "fourth moments"
# Inputs.
EDGES, RANGES = "bin edges", "ranges"

# A column's cells are counted by category, and then as missing or unknown. In place of categories,
# a number is inside or outside the range of its moments, or else beyond one of its bounds.
INSIDE, OUTSIDE, BELOW, ABOVE = range(4)
MISSING, UNKNOWN = -2, -1


class _Stretch(NamedTuple):
    """A segment before its share is known. A row adds a norm of at most 1 for each column."""

    name: str
    length: int
    columns: int
    weight: float  # Of each column, in the division of the budget.
    per_row: RowFunction


class Layout:
    """The groups and columns of a description, and the queries that follow from them."""

    def __init__(
        self,
        columns: Mapping[str, Column],
        by: str | None,
        sites: Sequence[str] | None,
        privacy: Privacy,
    ) -> None:
        self.columns = columns
        self.exact = not privacy.enabled
        self.by_column = group_column(by, columns)
        self.described = [name for name in columns if name != self.by_column]
        self.numbers = [name for name in self.described if columns[name].categories is None]
        self._grouping = Grouping.of(by, columns, sites)
        self.groups = [ALL] if by is None else [ALL, *self._grouping.labels]
        self.strata = len(self._grouping.labels) + (self.by_column is not None)
        self.edge_count = bins.EXACT_EDGES if self.exact else bins.NOISY_EDGES
        self.widths = {name: (len(it.groups) or ABOVE + 1) + 2 for name, it in columns.items()}
        self._places = {name: place for place, name in enumerate(columns)}
        self._budget = free_share(privacy)

    def strata_of(self, group: int) -> slice:
        """The strata that make up a group. The first group is `all`."""
        return slice(group - 1, group) if group else slice(None)

    def histogram_weights(self, query: str) -> Floats:
        """What a row adds to the histogram of `all`, and to that of its own group."""
        weights = np.ones(len(self.groups))
        if len(weights) > 1 and not self.exact:
            share = 0.25 if query == DESCRIPTION else 0.5
            weights[0], weights[1:] = math.sqrt(share), math.sqrt(1 - share)
        return weights

    @property
    def longest_sum(self) -> int:
        return max(sum(it.length for it in own) for own in self._stretches().values())

    def queries(self) -> list[Query]:
        """The queries in the order in which they run. Together they take the whole budget."""
        stretches, queries = self._stretches(), []
        weights = {k: sum(it.weight * it.columns for it in own) for k, own in stretches.items()}
        for name, own in stretches.items():
            segments = [
                Segment(
                    it.name,
                    it.length,
                    l2_sensitivity=math.sqrt(it.columns),
                    share=it.weight * it.columns / weights[name],
                )
                for it in own
            ]
            inputs = {}
            if self.numbers:
                inputs[EDGES] = floats(len(self.numbers) * len(self.groups) * self.edge_count)
            if self.numbers and name == DESCRIPTION:
                inputs[RANGES] = floats(len(self.numbers) * self.strata * 2)
            queries.append(
                Query(
                    name,
                    fixed(*segments),
                    functools.partial(_joined, own),
                    budget_share=self._budget * weights[name] / sum(weights.values()),
                    inputs=inputs,
                    needs_target=False,
                )
            )
        return queries

    def _stretches(self) -> dict[str, list[_Stretch]]:
        count, strata = len(self.numbers), self.strata
        counts = self.widths[self.by_column] if self.by_column else strata
        last = [_Stretch(COUNTS, counts, 1, 2.0, self._counts)]
        if self.described:
            cells = strata * sum(self.widths[name] for name in self.described)
            last.append(_Stretch(CELLS, cells, len(self.described), 1.0, self._cells))
        if not count:
            return {DESCRIPTION: last}

        def histograms(query: str, weight: float) -> _Stretch:
            length = count * len(self.groups) * (self.edge_count + 1)
            per_row = functools.partial(self._histograms, self.histogram_weights(query))
            return _Stretch(HISTOGRAMS, length, count, weight, per_row)

        def powers(name: str, degree: int, weight: float) -> _Stretch:
            per_row = functools.partial(self._moments, degree)
            return _Stretch(name, count * strata * (degree + 1), count, weight, per_row)

        last += [histograms(DESCRIPTION, 2.5), powers(MOMENTS, 2, 4.5)]
        return {
            COARSE: [histograms(COARSE, 0.8), _Stretch(WHOLE, 2 * count, count, 0.15, self._whole)],
            FINE: [histograms(FINE, 1.2)],
            DESCRIPTION: [*last, powers(FOURTH_MOMENTS, 4, 0.4)],
        }

    def _counts(self, rows: Batch, given: Parameters) -> Sequence[Block]:
        if self.by_column is None:
            return [_one_hot(self._stratum(rows, given), self.strata)]
        return [_one_hot(self._cell(self.by_column, rows, given), self.widths[self.by_column])]

    def _cells(self, rows: Batch, given: Parameters) -> Sequence[Block]:
        strata = _one_hot(self._stratum(rows, given), self.strata)
        return [
            Outer(strata, _one_hot(self._cell(name, rows, given), self.widths[name]))
            for name in self.described
        ]

    def _cell(self, name: str, rows: Batch, given: Parameters) -> Indices:
        """Which of a column's counts each row adds to."""
        place, width = self._places[name], self.widths[name]
        cells = values = rows.values[:, place]
        if name in self.numbers:
            least, most = self.columns[name].bounds
            low, high = self._range(name, self._stratum(rows, given), given)
            cells = np.where((values < low) | (values > high), OUTSIDE, INSIDE)
            cells = np.where(values < least, BELOW, np.where(values > most, ABOVE, cells))
        empty = width + np.where(rows.unknown[:, place], UNKNOWN, MISSING)
        return np.where(np.isnan(values), empty, cells).astype(np.int64)

    def _histograms(self, weights: Floats, rows: Batch, given: Parameters) -> Sequence[Block]:
        """A bin holds the values above one edge, up to and including the next."""
        groups, width = len(self.groups), self.edge_count + 1
        all_edges = given.floats(EDGES).reshape(len(self.numbers), groups, -1)
        group = self._grouping.index(rows, given)
        members = _one_hot(group, groups - 1) * weights[1:]
        blocks: list[Block] = []
        for name, edges in zip(self.numbers, all_edges, strict=True):
            values, present = self._clipped(name, rows)
            places = (values[:, None] > edges[0]).sum(axis=1)
            blocks.append(Outer(present * weights[0], _one_hot(places, width)))
            if groups > 1:
                places = (values[:, None] > edges[group + 1]).sum(axis=1)
                blocks.append(Outer(present * members, _one_hot(places, width)))
        return blocks

    def _whole(self, rows: Batch, _: Parameters) -> Sequence[Block]:
        """Each value counts as a whole number, or else as a fraction."""
        columns = (self._clipped(name, rows) for name in self.numbers)
        return [
            present * _one_hot((values != np.floor(values)).astype(np.int64), 2)
            for values, present in columns
        ]

    def _moments(self, degree: int, rows: Batch, given: Parameters) -> Sequence[Block]:
        stratum = self._stratum(rows, given)
        members, blocks = _one_hot(stratum, self.strata), []
        for name in self.numbers:
            values, present = self._clipped(name, rows)
            low, high = self._range(name, stratum, given)
            places = ((values - low) / np.maximum(high - low, 1e-50)).clip(0, 1)
            blocks.append(Outer(present * members, moments.basis(without_tiny(places), degree)))
        return blocks

    def _stratum(self, rows: Batch, given: Parameters) -> Indices:
        return self._grouping.index(rows, given) % self.strata

    def _clipped(self, name: str, rows: Batch) -> tuple[Floats, Floats]:
        """A number's values within its bounds, and a column with a 1 for each row that has one."""
        values = rows.values[:, self._places[name]]
        absent = np.isnan(values)
        clipped = np.where(absent, 0.0, values).clip(*self.columns[name].bounds)
        return without_tiny(clipped), 1.0 * ~absent[:, None]

    def _range(self, name: str, stratum: Indices, given: Parameters) -> tuple[Floats, Floats]:
        """The range of each row's moments, which is within the bounds whatever was sent."""
        sent = given.floats(RANGES).reshape(len(self.numbers), self.strata, 2)
        ranges = np.nan_to_num(sent[self.numbers.index(name)]).clip(*self.columns[name].bounds)
        ranges = without_tiny(ranges)
        return ranges[stratum, 0], ranges[stratum, 1]


def _joined(stretches: Sequence[_Stretch], rows: Batch, given: Parameters) -> Sequence[Block]:
    return [block for it in stretches for block in it.per_row(rows, given)]


def _one_hot(places: Indices, width: int) -> Floats:
    rows: Floats = 1.0 * (places[:, None] == np.arange(width))
    return rows
