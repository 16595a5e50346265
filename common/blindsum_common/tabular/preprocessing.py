"""Scaling a table model's inputs and outputs, by one noisy sum of column statistics."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from blindsum_common.arrays import Array, Floats, Indices, Singles
from blindsum_common.settings.columns import Column, Schema
from blindsum_common.settings.data import NO_DATA, Data, with_data
from blindsum_common.settings.toml import Section, is_unset
from blindsum_common.tabular.network import ACTIVATION, input_width, output_width
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.statistics import category_slots, emphasis, mean_blocks, noise_in_means
from blindsum_common.tasks.start import Scaling, Start
from blindsum_common.tasks.table import TableTask

# A typical row's inputs have this norm however many columns there are, so that one learning rate
# suits every table, and the bias takes only a small part of a clipped gradient.
_FEATURE_NORM = 2.5
# Numeric inputs are clipped to this many standard deviations from their mean.
_Z_LIMIT = 5.0
# With this gain, a column of two equally common categories has the variance of a numeric one.
_CATEGORY_GAIN = math.sqrt(2)
# One unit of output, in a numeric target's deviations. Less than 1 makes for finer steps.
_NUMBER_SCALE = 0.6
# Balancing weighs no class less than this, against 1 for the rarest.
_LEAST_BALANCED_WEIGHT = 1e-3


def number_moments(task: TableTask, total: Floats, noise: float) -> dict[str, tuple[float, float]]:
    """Estimate the mean and standard deviation of each numeric column, on its scale."""
    error = noise_in_means(task, total, noise)
    columns = {task.target: task.outcome, **task.columns}
    blocks = zip(columns.items(), mean_blocks(task, total, noise), strict=True)
    return {name: _moments(it, block, error) for (name, it), block in blocks if not it.groups}


class Preprocessing(Section):
    """All that is needed, beside the weights, to apply a table model."""

    version: Literal[1] = 1
    data: Data = Field(NO_DATA, exclude_if=lambda data: data.is_empty)
    task: TableTask
    activation: Literal["relu"] = ACTIVATION
    inputs: list[Scaling]
    limit: float = Field(gt=0, le=1e6)
    output_centre: list[float]
    output_scale: float = Field(gt=0)
    # The predicted class is the one with the largest product of probability and weight.
    class_weights: list[Annotated[float, Field(gt=0, le=1)]] | None = Field(
        None, exclude_if=is_unset
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        widths = input_width(self.task), output_width(self.task)
        if (len(self.inputs), len(self.output_centre)) != widths:
            raise ValueError("inputs and output_centre do not fit the task's columns and classes")
        if self.class_weights and len(self.class_weights) != len(self.task.classes or []):
            raise ValueError("class_weights does not fit the task's classes")
        if not self.data.is_empty:
            Program.of(self.table_schema).check()
        return self

    @property
    def table_schema(self) -> Schema:
        """What to read a raw table by: the task's columns, with the derivations and the cohort."""
        return with_data(self.task, self.data)

    @classmethod
    def from_statistics(cls, task: TableTask, total: Floats | None, noise: float) -> Self:
        """Derive the scaling from a sum of `row_statistics` with noise of deviation `noise`.

        The noisier the sum, the nearer the result is to that of the job's bounds alone, which is
        what a `total` of None gives. A task that starts from an earlier model keeps its scaling.
        """
        error = noise_in_means(task, total, noise)
        outcome, *blocks = mean_blocks(task, total, noise)
        class_weights = _class_weights(task, outcome, error / emphasis(task))
        if isinstance(task.start, Start):
            kept = {key: value for key, value in task.start if key in cls.model_fields}
            return cls(task=task, class_weights=class_weights, **kept)
        centres: list[float] = []
        scales: list[float] = []
        total_variance = 0.0
        for column, block in zip(task.columns.values(), blocks, strict=True):
            if column.categories is None:
                shares = np.array([_missing_share(block, error)])
                centre, spread = _moments(column, block, error)
                centres.append(centre)
                scales.append(1 / spread)
                total_variance += 1 - float(shares[0])
            else:
                shares = _shares(block, error, len(column.categories))
            gains = np.full(len(shares), _CATEGORY_GAIN)
            # If a column is as good as never missing, that input's weight would be pure noise.
            if block[-1] <= 2 * error < 0.1:
                gains[-1] = 0.0
            centres += shares.tolist()
            scales += gains.tolist()
            total_variance += float(gains**2 @ (shares * (1 - shares)))
        weight = _FEATURE_NORM / math.sqrt(max(total_variance, 1.0))
        output_centre, output_scale = _output_scaling(task, outcome, error / emphasis(task))
        return cls(
            task=task,
            inputs=[
                Scaling(centre=c, scale=s * weight) for c, s in zip(centres, scales, strict=True)
            ],
            limit=_Z_LIMIT * weight,
            output_centre=output_centre,
            output_scale=output_scale,
            class_weights=class_weights,
        )

    def features(self, values: Floats) -> Singles:
        """The network's inputs for these rows: finite, and within `limit`."""
        layout = self._layout
        raw = np.zeros((len(values), len(self.inputs)))
        numbers = np.clip(values[:, layout.numeric], layout.low, layout.high)
        for place, column in layout.rescaled.items():
            numbers[:, place] = column.scaled(numbers[:, place])
        missing = np.isnan(numbers)
        starts = layout.starts[layout.numeric]
        raw[:, starts] = np.where(missing, layout.centre[starts], numbers)
        raw[:, starts + 1] = missing
        slots = layout.starts[~layout.numeric] + category_slots(
            values[:, ~layout.numeric], layout.choices
        )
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
        logits = logits - logits.max(axis=1, keepdims=True)
        # The floor changes no sum, and keeps a row from being slow through subnormal numbers.
        terms = np.exp(np.maximum(logits, -100.0))
        result: Floats = logits - np.log(terms.sum(axis=1, keepdims=True))
        return result

    def weighted(self, log_probabilities: Floats) -> Floats:
        """The log probabilities that would hold if each class were as common as it is weighted."""
        if not self.class_weights:
            return log_probabilities
        logits = log_probabilities + np.log(self.class_weights)
        result: Floats = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return result

    def predicted_classes(self, log_probabilities: Floats) -> Indices:
        """Each row's predicted class: the likeliest, once the class weights are applied."""
        classes: Indices = self.weighted(log_probabilities).argmax(axis=1)
        return classes

    def log_odds(self, outputs: Floats) -> Floats:
        """The outputs [n, 1] of a model of two classes, as the log odds of the second [n]."""
        return self._unscale(outputs)[:, 0]

    def _unscale(self, outputs: Floats) -> Floats:
        return outputs * self.output_scale + np.array(self.output_centre, np.float64)

    @cached_property
    def _layout(self) -> "_Layout":
        columns = list(self.task.columns.values())
        choices = np.array([len(column.categories or []) for column in columns])
        widths = np.maximum(choices, 1) + 1
        numbers = [column for column in columns if column.categories is None]
        bounds = np.array([column.bounds for column in numbers]).reshape(-1, 2)
        return _Layout(
            numeric=choices == 0,
            starts=np.cumsum(widths) - widths,
            choices=choices[choices > 0],
            low=bounds[:, 0],
            high=bounds[:, 1],
            rescaled={place: column for place, column in enumerate(numbers) if column.scale},
            centre=np.array([scaling.centre for scaling in self.inputs]),
            scale=np.array([scaling.scale for scaling in self.inputs]),
        )


@dataclass(frozen=True, eq=False)
class _Layout:
    """A `Preprocessing` as arrays, so that a batch is encoded without a loop over columns."""

    numeric: Array
    starts: Indices
    choices: Indices
    low: Floats
    high: Floats
    rescaled: dict[int, Column]  # By place among the numeric columns.
    centre: Floats
    scale: Floats


def _missing_share(block: Floats, error: float) -> float:
    """Return the share of missing numbers, or zero unless it stands out of the noise."""
    return min(float(block[2]), 1.0) if block[2] > 2 * error else 0.0


def _measurement_weight(error: float, prior_deviation: float) -> float:
    """Return the weight of a measurement against a prior, from their standard deviations."""
    return prior_deviation**2 / (prior_deviation**2 + error**2)


def _moments(column: Column, block: Floats, error: float) -> tuple[float, float]:
    """Estimate a numeric column's mean and standard deviation, on the column's scale.

    Both are shrunk towards a prior: the middle of the bounds, and a variance that is a typical
    fraction of the most that such a mean allows. The measured variance is floored at its noise: too
    large a deviation only weakens a column, while too small a one lets it drown the others.
    """
    present = max(1 - _missing_share(block, error), 1e-3)
    error /= present
    edge = 1 - min(error, 1.0) / 2
    mean = min(max(_measurement_weight(error, 0.5) * float(block[0]) / present, -edge), edge)
    most = max(1 - mean**2, 1e-8)
    error *= math.sqrt(1 + 4 * mean**2)
    measured = max(most - float(block[1]) / present, error, 1e-8)
    weight = _measurement_weight(error, 0.1 * most)
    variance = min(weight * measured + (1 - weight) * 0.15 * most, most)
    low, high = column.scaled(np.array(column.bounds)).tolist()
    half = (high - low) / 2
    return low + half * (1 + mean), half * math.sqrt(variance)


def _shares(block: Floats, error: float, choices: int) -> Floats:
    """Estimate each slot's share, with a prior that the first `choices` are equally common."""
    prior = (np.arange(len(block)) < choices) / choices
    weight = _measurement_weight(error, 0.25)
    shares = weight * np.maximum(block, min(error, 1.0) / 2) + (1 - weight) * prior
    return shares / mass if (mass := float(shares.sum())) > 1e-9 else prior


def _class_weights(task: TableTask, block: Floats, error: float) -> list[float] | None:
    """Each class's weight, of which the largest is 1, or None if the task sets no weights."""
    if task.class_weights is None:
        return None
    if task.class_weights != "balanced":
        given = np.array(task.listed_weights(task.class_weights))
        return [*map(float, given / given.max())]
    shares = _shares(block[:-1], error, len(task.outcome.groups))
    # A class that no site seems to have would otherwise take the weight from all the others.
    seen = shares[block[:-1] > max(3 * error, 1e-6)]
    least = seen.min() if len(seen) > 1 else shares.min()
    least = max(least, _LEAST_BALANCED_WEIGHT * shares.max())
    return [*map(float, least / np.maximum(shares, least))]


def _output_scaling(task: TableTask, block: Floats, error: float) -> tuple[list[float], float]:
    """The centre and scale with which an output of zero predicts the mean, or the class shares."""
    if task.classes is None:
        mean, spread = _moments(task.outcome, block, error)
        return [mean], spread * _NUMBER_SCALE
    logs = np.log(np.maximum(_shares(block[:-1], error, len(task.classes)), 1e-6))
    return (np.diff(logs) if len(logs) == 2 else logs).tolist(), 1.0
