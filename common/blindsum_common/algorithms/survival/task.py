"""The `[task]` table of a job of kind `survival`."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from blindsum_common.algorithms.regression.task import ModelTask
from blindsum_common.algorithms.studies.grouping import group_column
from blindsum_common.arrays import Array, Floats
from blindsum_common.privacy.query import Batch
from blindsum_common.settings.columns import Column, PlainSchema, Schema, Value, match_key
from blindsum_common.settings.toml import AnyCase, Section

_LONGEST = 1e12
# The usual spellings of no event, beside those of an event.
_OPPOSITES = {"y": "n", "yes": "no", "t": "f", "true": "false"}


class Time(Section):
    """The column of follow-up times, which are censored at `max`."""

    column: str = Field(min_length=1)
    max: float = Field(ge=1e-6, le=1e9)
    intervals: int | None = Field(None, ge=1, le=1000)  # Of the curves.
    missing: list[Value] = Field(default_factory=list)


class Event(Section):
    """The column that says whether follow-up ended with the event."""

    column: str = Field(min_length=1)
    values: list[Value] = Field(min_length=1)
    censored: list[Value] | None = Field(None, min_length=1)
    missing: list[Value] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.described()
        return self

    def described(self) -> Column:
        """A number, where any other than `values` means censored, or else two categories."""
        if self.numbers:
            return Column(min=-_LONGEST, max=_LONGEST, missing=self.missing)
        keys = [*map(match_key, self.values)]
        if self.censored is None and not all(key in _OPPOSITES for key in keys):
            raise ValueError(
                'list the values that mean no event, as in censored = ["alive"], so that a '
                "misspelt event is not taken for one of them"
            )
        censored = self.censored or [*dict.fromkeys(_OPPOSITES[key] for key in keys)]
        return Column(categories={"censored": censored, "event": self.values}, missing=self.missing)

    @property
    def numbers(self) -> list[float]:
        """The event's values, if they are all numbers and any other number means censored."""
        try:
            return [] if self.censored else [float(value) for value in self.values]
        except ValueError:
            return []


class SurvivalTask(ModelTask):
    """Survival curves by group, and hazard ratios for any columns."""

    kind: Annotated[Literal["survival"], AnyCase]
    time: Time
    event: Event
    by: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_columns(self.time.column, self.event.column)
        group_column(self.by, self.columns)
        return self

    @property
    def shows_sites(self) -> bool:
        return self.by is not None and group_column(self.by, self.columns) is None

    def schema_at(self, site: str) -> Schema:
        times = Column(min=0, max=_LONGEST, missing=self.time.missing)
        outcomes = {self.time.column: times, self.event.column: self.event.described()}
        return PlainSchema(self.columns | outcomes)

    def follow_up(self, rows: Batch) -> tuple[Floats, Array, Array]:
        """Each row's time as a share of `time.max`, whether it is an event, and if it is usable."""
        time, code = rows.values[:, -2], rows.values[:, -1]
        usable = (time >= 0) & ~np.isnan(code)
        happened = np.isin(code, self.event.numbers or [1.0])
        share = np.where(usable, np.minimum(time / self.time.max, 1), 0.0)
        return share, usable & happened & (time <= self.time.max), usable
