"""The one sum of column statistics that a table job releases before it trains.

A row's statistics are a count, a block for the target and a block for each column. A number u,
mapped on its column's scale from its bounds to [-1, 1], gives (u, 1 - u^2, 0), or (0, 0, 1) if it
is missing. A category gives one indicator for each choice and one for missing. Counts of `Faults`
come last. A cell that is counted there adds nothing to its block, so every column still has norm
at most 1.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.settings.columns import Column
from blindsum_common.tasks.table import TableTask

# The noise in a mean of which nothing is known.
UNKNOWN = 1e6
# Counts of targets: empty or listed as missing, unknown, and clipped.
_TARGET_FAULTS = 3
# A count of unknown cells is believed if it is this many deviations of its noise.
_CLEAR = 2.5
# Noise alone goes this many deviations one way about once in 300,000 times.
_SURE = 4.5


@dataclass(frozen=True)
class Count:
    value: float
    noise: float

    def at_least(self, deviations: float = _SURE) -> float:
        return self.value - deviations * self.noise

    def at_most(self, deviations: float = _SURE) -> float:
        return self.value + deviations * self.noise


@dataclass(frozen=True)
class Faults:
    """How many units fit a job badly. Features are counted only beside a usable target."""

    usable: Count
    missing_targets: Count
    unknown_targets: Count
    clipped_targets: Count
    classes: dict[str, Count]
    missing: dict[str, Count]  # By column.
    unknown: dict[str, Count]

    @classmethod
    def of(cls, task: TableTask, total: Floats, noise: float) -> Self:
        weight, bound = emphasis(task), statistics_shape(task)[1]
        ends = 1 + np.cumsum(_block_widths(task))

        def count(place: int, weight: float = 1.0) -> Count:
            return Count(float(total[place]) / weight, noise / weight)

        first = int(ends[-1])
        return cls(
            count(0, weight),
            count(first, bound),
            count(first + 1, bound),
            count(first + 2, weight),
            {label: count(1 + at, weight) for at, label in enumerate(task.outcome.groups)},
            {name: count(end - 1) for name, end in zip(task.columns, ends[1:], strict=True)},
            {name: count(first + _TARGET_FAULTS + at) for at, name in enumerate(task.columns)},
        )


def statistics_shape(task: TableTask) -> tuple[int, float]:
    """The length of one row's statistics, and a bound on their L2 norm for any row."""
    length = 1 + sum(_block_widths(task)) + _TARGET_FAULTS + len(task.columns)
    return length, math.sqrt(len(task.columns) + (2 + (task.classes is None)) * emphasis(task) ** 2)


def with_faults(task: TableTask, total: Floats) -> Floats:
    """A stored total may be from before faults were counted. It then has none."""
    return np.pad(total, (0, statistics_shape(task)[0] - len(total)))


def row_statistics(
    task: TableTask, values: Floats, target: Floats, unknown: Array | None = None
) -> Floats:
    """One vector for each row, which depends on that row alone.

    `unknown` marks the cells that hold something unusable: each column's, and then the target's.
    """
    weight, usable = emphasis(task), ~np.isnan(target)
    if unknown is None:
        unknown = np.zeros((len(values), len(task.columns) + 1), bool)
    low, high = task.outcome.bounds if task.classes is None else (-math.inf, math.inf)
    rows = np.hstack(
        [
            np.full((len(values), 1), weight),
            weight * _block(task.outcome, target),
            *(
                _block(column, values[:, at]) * ~unknown[:, at, None]
                for at, column in enumerate(task.columns.values())
            ),
            np.zeros((len(values), 2)),
            weight * ((target < low) | (target > high))[:, None],
            unknown[:, :-1],
        ]
    )
    # A row with no usable target has nothing else to say, so its count gets the whole norm.
    rows *= usable[:, None]
    first = 1 + sum(_block_widths(task))
    rows[np.arange(len(rows)), first + unknown[:, -1]] = statistics_shape(task)[1] * ~usable
    return rows


def noise_in_means(task: TableTask, total: Floats | None, noise: float) -> float:
    """The noise of a sum of `row_statistics`, divided by the number of units that it counts."""
    if total is None or float(total[0]) <= max(noise, 1e-6):
        return UNKNOWN
    return noise / float(total[0]) * emphasis(task)


def mean_blocks(task: TableTask, total: Floats | None, noise: float) -> list[Floats]:
    """The mean block of the target, then of each column. Unknown cells count as missing."""
    ends = np.cumsum(_block_widths(task))
    means = np.zeros(ends[-1])
    if total is not None and noise_in_means(task, total, noise) < UNKNOWN:
        means += total[1 : 1 + ends[-1]]
        unknown = with_faults(task, total)[1 + ends[-1] + _TARGET_FAULTS :]
        with np.errstate(over="ignore"):
            means[ends[1:] - 1] += np.where(unknown > _CLEAR * noise, unknown, 0.0)
            means /= total[0]
            means[ends[0] :] *= emphasis(task)
    # True means lie within 1 of zero; the margin leaves ordinary noise unbiased.
    return np.split(np.clip(means, -2, 2), ends[:-1])


def emphasis(task: TableTask) -> float:
    """The weight of the count and of the target, whose errors would spread to every column."""
    return math.sqrt(max(1.0, len(task.columns) / 8))


def category_slots(values: Floats, choices: Indices) -> Indices:
    """Each category's index, or the slot after the last for anything else."""
    return np.where((values >= 0) & (values < choices), values, choices).astype(np.int64)


def _block_widths(task: TableTask) -> list[int]:
    return [*map(_block_width, [task.outcome, *task.columns.values()])]


def _block_width(column: Column) -> int:
    return 3 if column.categories is None else len(column.categories) + 1


def _block(column: Column, values: Floats) -> Floats:
    if column.categories is not None:
        block = np.zeros((len(values), _block_width(column)))
        block[np.arange(len(values)), category_slots(values, np.array(len(column.categories)))] = 1
        return block
    low, high = column.scaled(np.array(column.bounds))
    missing = np.isnan(values)
    u = np.where(missing, 0.0, 2 * (column.scaled(values) - low) / (high - low) - 1)
    return np.column_stack([u, ~missing * (1 - u * u), missing])
