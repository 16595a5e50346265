"""From one noisy sum of column statistics to the numbers that a table model reads and writes.

A row's statistics are a count, a block for the target and a block for each column. A number u,
mapped from its bounds to [-1, 1], gives (u, 1 - u^2, 0), or (0, 0, 1) if it is missing. A category
gives one indicator for each choice and one for missing. Every block has norm at most 1.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from blindsum.arrays import Floats, Indices, Singles
from blindsum.job.table import Column, TableTask
from blindsum.settings import Section
from blindsum.table.network import ACTIVATION, input_width, output_width

_FEATURE_NORM = 2.0
_Z_LIMIT = 3.0
_CATEGORY_GAIN = 1.4
_LEAST_NOISE = 1e-7


def statistics_shape(task: TableTask) -> tuple[int, float]:
    """The length of one row's statistics, and a bound on their L2 norm for any row."""
    length = 1 + sum(map(_block_width, [task.outcome, *task.columns.values()]))
    return length, math.sqrt(len(task.columns) + 2 * _emphasis(task) ** 2)


def row_statistics(task: TableTask, values: Floats, target: Floats) -> Floats:
    """One vector for each row, which depends on that row alone."""
    emphasis = _emphasis(task)
    return np.hstack(
        [
            np.full((len(values), 1), emphasis),
            emphasis * _block(task.outcome, target),
            *(_block(column, values[:, i]) for i, column in enumerate(task.columns.values())),
        ]
    )


def _emphasis(task: TableTask) -> float:
    """The weight of the count and of the target, whose errors would spread to every column."""
    return math.sqrt(max(1.0, len(task.columns) / 8))


def _block_width(column: Column) -> int:
    return 3 if column.categories is None else len(column.categories) + 1


def _block(column: Column, values: Floats) -> Floats:
    if column.categories is not None:
        block = np.zeros((len(values), _block_width(column)))
        block[np.arange(len(values)), _slots(values, np.array(len(column.categories)))] = 1
        return block
    low, high = column.bounds
    missing = np.isnan(values)
    u = np.where(missing, 0.0, 2 * (np.clip(values, low, high) - low) / (high - low) - 1)
    return np.column_stack([u, ~missing * (1 - u * u), missing])


def _slots(values: Floats, choices: Indices) -> Indices:
    """Each category's index, or the slot after the last for anything else."""
    return np.where((values >= 0) & (values < choices), values, choices).astype(np.int64)


class Scaling(Section):
    """One input of the network is `(raw - centre) * scale`, kept within the limit."""

    centre: float
    scale: float


class Preprocessing(Section):
    """All that is needed, beside the weights, to apply a table model."""

    version: Literal[1] = 1
    task: TableTask
    activation: Literal["tanh"] = ACTIVATION
    inputs: list[Scaling]
    limit: float = Field(gt=0, le=1e6)
    output_centre: list[float]
    output_scale: float = Field(gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        widths = input_width(self.task), output_width(self.task)
        if (len(self.inputs), len(self.output_centre)) != widths:
            raise ValueError("inputs and output_centre do not fit the task's columns and classes")
        return self

    @classmethod
    def from_statistics(cls, task: TableTask, total: Floats | None, noise: float) -> Self:
        """Scale by a sum of `row_statistics` whose coordinates carry noise of this deviation.

        The noisier the sum, the nearer the result is to that of the job's bounds alone, which is
        what a `total` of None gives.
        """
        blocks, error = _averages(task, total, noise)
        centres, scales, energy = [], [], 0.0
        for column, block in zip(task.columns.values(), blocks[1:], strict=True):
            if column.categories is None:
                missing = _missing_share(block, error)
                centre, spread = _moments(column, block, error)
                shares = np.array([missing])
                centres.append(centre)
                scales.append(1 / spread)
                energy += 1 - missing
            else:
                shares = _shares(block, error, missing_slot=True)
            centres += shares.tolist()
            scales += [_CATEGORY_GAIN] * len(shares)
            energy += _CATEGORY_GAIN**2 * float(shares @ (1 - shares))
        weight = _FEATURE_NORM / math.sqrt(max(energy, 1.0))

        error /= _emphasis(task)
        if task.classes is None:
            centre, output_scale = _moments(task.outcome, blocks[0], error)
            output_centre = [centre]
        else:
            logs = np.log(_shares(blocks[0][:-1], error, missing_slot=False))
            output_centre = [float(logs[1] - logs[0])] if len(logs) == 2 else logs.tolist()
            output_scale = 1.0
        return cls(
            task=task,
            inputs=[
                Scaling(centre=c, scale=s * weight) for c, s in zip(centres, scales, strict=True)
            ],
            limit=_Z_LIMIT * weight,
            output_centre=output_centre,
            output_scale=output_scale,
        )

    @property
    def prior(self) -> float:
        """The estimated share of the second of two classes; 0.5 for any other target."""
        if self.task.classes is None or len(self.task.classes) != 2:
            return 0.5
        return (1 + math.tanh(self.output_centre[0] / 2)) / 2

    def features(self, values: Floats) -> Singles:
        """The network's inputs for these rows: finite, and within `limit`."""
        layout = self._layout
        raw = np.zeros((len(values), len(self.inputs)))
        numbers = np.clip(values[:, layout.numeric], layout.low, layout.high)
        missing = np.isnan(numbers)
        starts = layout.starts[layout.numeric]
        raw[:, starts] = np.where(missing, layout.centre[starts], numbers)
        raw[:, starts + 1] = missing
        slots = layout.starts[~layout.numeric] + _slots(values[:, ~layout.numeric], layout.choices)
        np.put_along_axis(raw, slots, 1.0, axis=1)
        raw -= layout.centre
        raw *= layout.scale
        return np.clip(raw, -self.limit, self.limit, out=raw).astype(np.float32)

    def scale_target(self, target: Floats) -> Floats:
        """A numeric target, kept within its bounds, in the units of the network's output."""
        bounded = np.clip(target, *self.task.outcome.bounds)
        return (bounded - self.output_centre[0]) / self.output_scale

    def numbers(self, outputs: Floats) -> Floats:
        """A regression network's outputs [n, 1] as predictions [n] within the target's bounds."""
        return np.clip(self._unscale(outputs)[:, 0], *self.task.outcome.bounds)

    def log_probabilities(self, outputs: Floats) -> Floats:
        """A classifier's outputs as the logarithm of each class's probability, [n, classes]."""
        logits = self._unscale(outputs)
        if logits.shape[1] == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        result: Floats = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return result

    def _unscale(self, outputs: Floats) -> Floats:
        return outputs * self.output_scale + np.array(self.output_centre)

    @cached_property
    def _layout(self) -> "_Layout":
        columns = list(self.task.columns.values())
        choices = np.array([len(column.categories or []) for column in columns])
        widths = np.maximum(choices, 1) + 1
        bounds = np.array([c.bounds for c in columns if c.categories is None]).reshape(-1, 2)
        return _Layout(
            numeric=choices == 0,
            starts=np.cumsum(widths) - widths,
            choices=choices[choices > 0],
            low=bounds[:, 0],
            high=bounds[:, 1],
            centre=np.array([scaling.centre for scaling in self.inputs]),
            scale=np.array([scaling.scale for scaling in self.inputs]),
        )


@dataclass(frozen=True, eq=False)
class _Layout:
    """A `Preprocessing` as arrays, so that a batch is encoded without a loop over columns."""

    numeric: np.typing.NDArray[np.bool_]
    starts: Indices
    choices: Indices
    low: Floats
    high: Floats
    centre: Floats
    scale: Floats


def _averages(task: TableTask, total: Floats | None, noise: float) -> tuple[list[Floats], float]:
    """The mean block of the target and of each column, and the noise in a column's mean."""
    length, emphasis = statistics_shape(task)[0], _emphasis(task)
    means, error = np.zeros(length - 1), 1e6
    if total is not None and (count := float(total[0]) / emphasis) > max(noise / emphasis, 1e-6):
        with np.errstate(over="ignore"):
            means = np.clip(total[1:] / count, -2 * emphasis, 2 * emphasis)
        error = max(noise / count, _LEAST_NOISE)
    ends = np.cumsum([_block_width(c) for c in [task.outcome, *task.columns.values()]])
    blocks = np.split(means, ends[:-1])
    return [blocks[0] / emphasis, *blocks[1:]], error


def _missing_share(block: Floats, error: float) -> float:
    return min(float(block[2]), 1.0) if block[2] > 2 * error else 0.0


def _moments(column: Column, block: Floats, error: float) -> tuple[float, float]:
    """A number's mean and standard deviation, in its own units."""
    present = max(1 - _missing_share(block, error), 1e-3)
    error /= present
    mean = float(block[0]) / present / (1 + (error / 0.5) ** 2)
    edge = 1 - min(error, 1.0) / 2
    mean = min(max(mean, -edge), edge)
    room = 1 - mean**2
    variance = room - float(block[1]) / present
    error *= math.sqrt(1 + 4 * mean**2)
    trust = 1 / (1 + (error / (0.1 * room)) ** 2)
    variance = trust * max(variance, error) + (1 - trust) * 0.15 * room
    low, high = column.bounds
    half = (high - low) / 2
    return low + half * (1 + mean), half * math.sqrt(min(variance, room))


def _shares(block: Floats, error: float, *, missing_slot: bool) -> Floats:
    """The share of each category."""
    guess = np.ones(len(block))
    guess[-1] = not missing_slot
    guess /= guess.sum()
    trust = 1 / (1 + (error / 0.25) ** 2)
    shares = trust * np.maximum(block, min(error, 1.0) / 2) + (1 - trust) * guess
    result: Floats = shares / shares.sum()
    return result
