"""A fitted survival model, as it is stored and used to predict risk."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.arrays import Floats
from blindsum_common.settings.columns import PlainSchema, Schema
from blindsum_common.settings.data import NO_DATA, Data, with_data
from blindsum_common.settings.toml import Section
from blindsum_common.tabular.reading.expressions.program import Program

RISK_FILE = "model/risk.json"


class RiskModel(Section):
    """Proportional hazards over a piecewise constant baseline, in the units of the columns."""

    version: Literal[1] = 1
    task: SurvivalTask
    data: Data = NO_DATA
    coefficients: dict[str, float | None]  # By term. None for a category that is not estimable.
    centres: dict[str, float]  # The value of each term at which the baseline holds.
    times: list[float]  # The ends of the baseline's intervals, from 0.
    cumulative_hazards: list[float]  # At each of those.

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [term.name for term in self.task.terms.list]
        if not [*self.coefficients] == [*self.centres] == names:
            raise ValueError("coefficients and centres do not fit the task's columns")
        if not self.times or len(self.times) != len(self.cumulative_hazards):
            raise ValueError("times and cumulative_hazards do not fit each other")
        if not self.data.is_empty:
            Program.of(self.table_schema).check()
        return self

    @property
    def table_schema(self) -> Schema:
        """What to read a raw table by: the covariates, with the derivations and the cohort."""
        return with_data(PlainSchema(self.task.columns), self.data)

    def risk(self, values: Floats, horizon: float) -> Floats:
        """Each row's chance of the event by the horizon.

        It is NaN for a row that lacks a column's value, or is in a category with no coefficient.
        """
        terms, coefficients = self.task.terms, np.array([*self.coefficients.values()], float)
        covariates = terms.covariates(values) * terms.units + terms.origins
        known = terms.complete(values) & ~covariates[:, np.isnan(coefficients)].any(axis=1)
        predictors = (covariates - [*self.centres.values()]) @ np.nan_to_num(coefficients)
        hazard = np.interp(horizon, self.times, self.cumulative_hazards) * np.exp(predictors)
        return np.where(known, -np.expm1(-hazard), np.nan)
