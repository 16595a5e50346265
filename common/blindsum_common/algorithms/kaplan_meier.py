"""Kaplan-Meier curves by group, from one sum.

The sum is a histogram over group, grid point and outcome, so its sensitivity is 1. An event counts
at the first grid point that is not before it. A censored time is shared between the points either
side of it, so that it is at risk for the part of that interval in which it was observed.
"""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from blindsum_common.algorithms.base import ArrayAlgorithm, Arrays, Findings, Saved, Step
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Z
from blindsum_common.privacy.query import (
    Batch,
    Block,
    Outer,
    Parameters,
    Query,
    Segment,
    fixed,
    free_share,
)
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.settings.columns import Column, PlainSchema, Schema, Value
from blindsum_common.settings.job import ExecutorName, JobSettings, TaskSection
from blindsum_common.settings.toml import AnyCase, Section
from blindsum_common.tabular.reading.cells import spreadsheet_safe

CURVES_FILE = "curves.csv"
COUNTS = "survival counts"


class Time(Section):
    """The column of follow-up times, which are censored at `max`."""

    column: str = Field(min_length=1)
    max: float = Field(gt=1e-6, lt=1e9)
    intervals: int = Field(20, ge=1, le=1000)


class Event(Section):
    """The column that says whether follow-up ended with the event."""

    column: str = Field(min_length=1)
    values: list[Value] = Field(min_length=1)
    censored: list[Value] = Field([0])


class SurvivalTask(TaskSection):
    """Survival curves, for all rows or for each category of the column `by`."""

    executor: ClassVar[ExecutorName] = "tabular"
    has_model: ClassVar[bool] = False

    kind: Annotated[Literal["survival"], AnyCase]
    time: Time
    event: Event
    by: str | None = None
    columns: dict[str, Column] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [*self.columns] != [*filter(None, [self.by])] or not self.groups:
            raise ValueError("[task.columns] should give the categories of `by`, and no more")
        return self

    @property
    def groups(self) -> list[str]:
        return [*self.columns[self.by].groups] if self.by else ["all"]

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"assess": "never", "training": {"rounds": 1, "validation": 0}}

    def problem(self, job: JobSettings) -> str | None:
        if job.privacy.unit == "site" or job.privacy.noise_multiplier or job.aggregation.grouped:
            return "survival takes privacy.epsilon for each record or person, and no robust rule"
        return None

    def schema_at(self, site: str) -> Schema:
        outcomes = Column(categories={"censored": self.event.censored, "event": self.event.values})
        times = Column(min=0, max=1e9)
        return PlainSchema({self.time.column: times, self.event.column: outcomes, **self.columns})


class KaplanMeier(ArrayAlgorithm):
    """Adds up counts of events and censored times once, and draws the curves from them."""

    name = "kaplan-meier"
    result_files = (CURVES_FILE,)

    @property
    def _task(self) -> SurvivalTask:
        return SurvivalTask.model_validate(self.job.task)

    def queries(self) -> Sequence[Query]:
        length = len(self._task.groups) * 2 * (self._task.time.intervals + 1)
        shape = fixed(Segment(COUNTS, length, l2_sensitivity=1.0))
        # Half the budget is kept back, so that the sum can be repeated if a site drops out.
        return [Query(COUNTS, shape, self._counts, budget_share=free_share(self.job.privacy) / 2)]

    def next(self, state: Arrays) -> Step | None:
        return None if state else Step(self.queries(), round=1)

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> tuple[Arrays, Findings]:
        counts, noise = aggregate[COUNTS]
        return {"counts": counts, "noise": np.array([noise])}, Findings(ends_round=True)

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        task, state, text = self._task, self.restore(saved), io.StringIO()
        times = np.linspace(0, task.time.max, task.time.intervals + 1)
        writer = csv.writer(text)
        writer.writerow(["group", "time", "survival", "low", "high"])
        for group, counts in zip(
            task.groups, state["counts"].reshape(len(task.groups), 2, -1), strict=True
        ):
            curve = _curve(counts[1], counts[0], float(state["noise"][0]))
            writer.writerows(
                [spreadsheet_safe(group), *it] for it in zip(times, *curve, strict=False)
            )
        return {CURVES_FILE: text.getvalue().encode()}

    def _counts(self, rows: Batch, _: Parameters) -> Sequence[Block]:
        task, (time, event) = self._task, rows.values.T[:2]
        usable = (time >= 0) & ~np.isnan(event)
        died = usable & (event == 1) & (time <= task.time.max)
        place = np.where(usable, np.minimum(time / task.time.max, 1), 0) * task.time.intervals
        gaps = place[:, None] - np.arange(task.time.intervals + 1)
        events = died[:, None] & (gaps > -1 + 1e-9) & (gaps <= 1e-9)
        censored = (usable & ~died)[:, None] * np.maximum(1 - np.abs(gaps), 0)
        group = rows.values[:, 2:] if task.by else np.zeros((len(time), 1))
        return [Outer(1.0 * (group == np.arange(len(task.groups))), np.hstack([censored, events]))]


def _curve(events: Floats, censored: Floats, noise: float) -> tuple[Floats, Floats, Floats]:
    """Survival and its 95% interval, for as long as the number at risk is clear of the noise."""
    at_risk = np.cumsum((events + censored)[::-1])[::-1]
    clear = at_risk - events > 3 * noise * math.sqrt(2 * len(events)) + 1e-6
    at_risk, events = (it[: np.argmin([*clear, False])] for it in (at_risk, events))
    survival = np.cumprod(1 - events / at_risk)
    greenwood = np.cumsum(np.maximum(events, 0) / at_risk / (at_risk - events))
    margin = Z * survival * np.sqrt(greenwood + np.cumsum((noise / (at_risk - events)) ** 2))
    low, high = (survival - margin).clip(0, 1), (survival + margin).clip(0, 1)
    return np.minimum.accumulate(survival.clip(0, 1)), low, high
