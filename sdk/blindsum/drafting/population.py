"""Made-up values for the jobs of a study, as numbers: for `job sample`, and for `job plan`."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from blindsum_common.algorithms.regression.task import RegressionTask
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.validation.task import EvaluateTask, Trained
from blindsum_common.arrays import Floats
from blindsum_common.settings.columns import Column, Schema, Value
from blindsum_common.tabular.network import forward

EVENT_RATE = 0.3
# A range is this many standard deviations wide.
DEVIATIONS = 6
# The standard deviation of the linear predictor. It gives an AUC of about 0.7.
_EFFECT = 0.8
# The share of a numeric target's variance that the covariates explain.
_EXPLAINED = 0.25
# A count's mean lies this far into its range.
_COUNT_MEAN = 1 / 8
# A table model clips each number at this many standard deviations.
_MODEL_REACH = 5
_TRIAL_ROWS = 20_000


class Population:
    """Draws rows for a study: independent columns, and an outcome that depends on them a little.

    A row has a number or a category's index for each of `columns`, which ends with the outcomes.
    """

    def __init__(self, task: StudyTask, seed: int, event_rate: float = EVENT_RATE) -> None:
        schema = cast(Schema, task.schema_at(""))
        self._task, self._rate = task, event_rate
        self.columns = dict(schema.described)
        self._covariates = [*schema.columns.values()]
        if isinstance(task, SurvivalTask):
            self._covariates = [*task.columns.values()]
            self.columns |= _follow_up_columns(task)
        self._random = np.random.default_rng(seed)
        self._effects = [self._effect_of(column) for column in self._covariates]
        # The cuts that give an event to the right share of rows.
        predictor = self._predictor(self._independent(_TRIAL_ROWS))
        self._odds_cut = np.quantile(self._propensity(predictor), 1 - event_rate)
        self._horizon = np.quantile(self._event_times(predictor), event_rate)

    @property
    def has_events(self) -> bool:
        """Whether the event rate has any effect."""
        task = self._task
        return isinstance(task, SurvivalTask) or bool(
            isinstance(task, RegressionTask) and task.classes
        )

    def draw(self, count: int) -> Floats:
        """Return so many rows."""
        task, values = self._task, self._independent(count)
        if isinstance(task, EvaluateTask):
            return np.column_stack([values, self._as_trained(task.trained, values)])
        predictor = self._predictor(values)
        if isinstance(task, SurvivalTask):
            shares = self._event_times(predictor) / self._horizon
            return np.column_stack([values, np.minimum(shares, 1) * task.time.max, shares <= 1])
        if isinstance(task, RegressionTask):
            return np.column_stack([values, self._target(task, predictor)])
        return values

    def assumptions(self) -> str:
        """Return a sentence on what the rows are like."""
        task, rate = self._task, f"{100 * self._rate:.3g}%"
        if isinstance(task, EvaluateTask):
            return (
                "The model's columns are independent, and each is spread as in its training. "
                "Outcomes follow its predictions."
            )
        parts = ["no missing values"]
        if self._covariates:
            parts += ["independent columns", "equally common categories"]
            parts.append(f"normal numbers whose range is {DEVIATIONS} standard deviations")
        if isinstance(task, SurvivalTask):
            parts.append(f"an event in {rate} by time.max (--event-rate), and no earlier censoring")
        elif self.has_events:
            parts.append(f"an event in {rate} (--event-rate)")
        elif isinstance(task, RegressionTask) and task.family == "poisson":
            parts.append(f"Poisson counts with a mean of {_count_mean(task):.3g}")
        elif isinstance(task, RegressionTask):
            parts.append(f"an R squared of {_EXPLAINED}")
        return f"They have {', '.join(parts)}."

    def _effect_of(self, column: Column) -> Floats:
        """Return a number's slope, or each category's effect, for an effect of variance 1."""
        effects: Floats = self._random.normal(size=len(column.groups) or 1)
        if not column.groups:
            return np.copysign(DEVIATIONS / float(np.ptp(column.bounds)), effects)
        return (effects - float(effects.mean())) / (float(effects.std()) or 1.0)

    def _independent(self, count: int) -> Floats:
        values = np.empty((count, len(self._covariates)))
        for place, column in enumerate(self._covariates):
            if column.groups:
                values[:, place] = self._random.integers(len(column.groups), size=count)
            else:
                values[:, place] = within(column, self._random.normal(size=count))
        return values

    def _predictor(self, values: Floats) -> Floats:
        """Return each row's linear predictor, with a variance of 1."""
        total = np.zeros(len(values))
        for column, effect, own in zip(self._covariates, self._effects, values.T, strict=True):
            if column.groups:
                total += effect[own.astype(np.int64)]
            else:
                total += effect * (own - np.mean(column.bounds))
        return total / math.sqrt(len(self._covariates) or 1)

    def _propensity(self, predictor: Floats) -> Floats:
        return _EFFECT * predictor + self._random.logistic(size=len(predictor))

    def _event_times(self, predictor: Floats) -> Floats:
        return self._random.exponential(np.exp(-_EFFECT * predictor))

    def _target(self, task: RegressionTask, predictor: Floats) -> Floats:
        if task.classes:
            return np.where(self._propensity(predictor) > self._odds_cut, 1.0, 0.0)
        if task.family == "poisson":
            means = np.minimum(_count_mean(task) * np.exp(_EXPLAINED * predictor), 1e15)
            return self._random.poisson(means).astype(np.float64).clip(*task.outcome.bounds)
        noise = self._random.normal(0, math.sqrt(1 - _EXPLAINED), len(predictor))
        return within(task.outcome, math.sqrt(_EXPLAINED) * predictor + noise)

    def _as_trained(self, trained: Trained, values: Floats) -> Floats:
        """Draw the model's columns of `values` again by its scaling, and return their outcomes."""
        model, random, start = trained.preprocessing, self._random, 0
        for place, column in enumerate(model.task.columns.values()):
            inputs = model.inputs[start : start + (len(column.groups) or 1)]
            start += len(inputs) + 1  # The last input says that the value is missing.
            if column.groups:
                shares = np.maximum([it.centre for it in inputs], 1e-9)
                values[:, place] = random.choice(len(shares), len(values), p=shares / shares.sum())
            else:
                spread = model.limit / _MODEL_REACH / (abs(inputs[0].scale) or 1.0)
                drawn = random.normal(inputs[0].centre, spread, len(values))
                if column.scale:
                    drawn = np.sign(drawn) * np.expm1(np.minimum(np.abs(drawn), 100))
                values[:, place] = drawn.clip(*column.bounds)
        outputs = forward(trained.tensors(), model.features(values[:, : len(model.task.columns)]))
        if model.task.classes is None:
            drawn = random.normal(model.numbers(outputs), model.output_scale)
            return drawn.clip(*model.task.outcome.bounds)
        logs = model.log_probabilities(outputs)
        return np.asarray((logs + random.gumbel(size=logs.shape)).argmax(axis=1), np.float64)


def within(column: Column, deviations: Floats) -> Floats:
    """Turn standard normal numbers into numbers within a column's bounds."""
    low, high = column.bounds
    return ((low + high) / 2 + deviations * (high - low) / DEVIATIONS).clip(low, high)


def _count_mean(task: RegressionTask) -> float:
    low, high = task.outcome.bounds
    return low + _COUNT_MEAN * (high - low)


def _follow_up_columns(task: SurvivalTask) -> Mapping[str, Column]:
    """Describe the time by its horizon, and the event by two categories, of which it is second."""
    event = task.event.described()
    if numbers := task.event.numbers:
        censored = next(it for it in range(len(numbers) + 1) if it not in numbers)
        groups: dict[str, list[Value]] = {"censored": [censored], "event": task.event.values}
        event = Column.model_construct(categories=groups, missing=task.event.missing)
    time = Column(min=0, max=task.time.max, missing=task.time.missing)
    return {task.time.column: time, task.event.column: event}
