"""The histograms by which skew is assessed, and a site's distance from the federation's."""

import math
from typing import Final

import numpy as np

from blindsum_common.arrays import Floats, Indices
from blindsum_common.settings.columns import Column
from blindsum_common.settings.job import TaskSection
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import TableTask

NUMBER_BINS: Final = 8
LABEL: Final = "label"
# One unit moves each of a site's two distances by at most 1.
DISTANCES_BOUND: Final = math.sqrt(2)


def histogram_sizes(task: TaskSection) -> dict[str, int]:
    """The bins of each histogram, by name. A table's column has one more, for missing."""
    if isinstance(task, TableTask):
        columns = {task.target: task.outcome, **task.columns}
        return {name: (len(it.groups) or NUMBER_BINS) + 1 for name, it in columns.items()}
    return dict(task.histograms) if isinstance(task, PythonTask) else {}


def table_bins(column: Column, values: Floats) -> Indices:
    """Each value's bin in its column's histogram. The last bin is for missing values."""
    count = len(column.groups) or NUMBER_BINS
    if not column.groups:
        low, high = column.scaled(np.array(column.bounds))
        values = np.minimum((column.scaled(values) - low) / (high - low) * count, count - 1)
    return np.nan_to_num(values, nan=count).astype(np.int64)


def bin_edges(column: Column) -> Floats:
    """The edges of a numeric column's bins, in the table's own units."""
    low, high = column.scaled(np.array(column.bounds))
    edges: Floats = np.linspace(low, high, NUMBER_BINS + 1)
    if column.scale is None:
        return edges
    return np.copysign(np.expm1(np.abs(edges)), edges)


class Histograms:
    """All of a task's histograms, laid end to end along the last axis."""

    def __init__(self, task: TaskSection) -> None:
        sizes = histogram_sizes(task)
        label = task.target if isinstance(task, TableTask) else LABEL
        self.names, self.sizes = [*sizes], np.array([*sizes.values()])
        self.starts, self.length = np.cumsum(self.sizes) - self.sizes, int(self.sizes.sum())
        self.bound = math.sqrt(len(sizes))
        is_label = np.array([name == label for name in sizes])
        self.measured = bool(is_label.any()), not is_label.all()
        # From each histogram's distance to two: the label's, and the mean of the features'.
        self._means = np.stack([it / max(it.sum(), 1) for it in (is_label, ~is_label)], axis=1)

    def rows(self, bins: Indices) -> Floats:
        """A 1 in each histogram for each example. A bin that does not exist counts nowhere."""
        rows = np.zeros((len(bins), self.length))
        examples, which = np.nonzero((bins >= 0) & (bins < self.sizes))
        rows[examples, self.starts[which] + bins[examples, which]] = 1
        return rows

    def shares(self, counts: Floats) -> Floats:
        """Each histogram as a distribution, whatever the counts: `distances` relies on that."""
        counts = np.nan_to_num(counts).clip(1e-9, 1e18)
        return counts / self.totals(counts)

    def totals(self, counts: Floats) -> Floats:
        """Each histogram's total, repeated in the place of each of its bins."""
        return np.repeat(np.add.reduceat(counts, self.starts, axis=-1), self.sizes, axis=-1)

    def distances(self, counts: Floats, shares: Floats) -> Floats:
        """The total variation distance, times the count. A unit adds a distribution to the counts
        and `shares` to what is expected, and two distributions are at most 1 apart."""
        return self.gathered(np.abs(counts - self.totals(counts) * shares))

    def gathered(self, gaps: Floats) -> Floats:
        means: Floats = np.add.reduceat(gaps, self.starts, axis=-1) @ self._means / 2
        return means

    def by_chance(self, count: float, shares: Floats) -> Floats:
        """About what `distances` gives for so many draws from `shares`."""
        return self.gathered(np.sqrt(2 / math.pi * count * shares * (1 - shares)))
