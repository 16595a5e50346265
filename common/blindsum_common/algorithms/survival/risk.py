"""A fitted survival model, as it is stored and used to predict risk."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.arrays import Floats
from blindsum_common.settings.toml import Section

RISK_FILE = "model/risk.json"


class RiskModel(Section):
    """Proportional hazards over a piecewise constant baseline, in the units of the columns."""

    version: Literal[1] = 1
    task: SurvivalTask
    coefficients: dict[str, float]  # By term.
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
        return self

    def risk(self, values: Floats, horizon: float) -> Floats:
        """Each row's chance of the event by the horizon, or NaN if it lacks a column's value."""
        terms = self.task.terms
        covariates = terms.covariates(values) * terms.units + terms.origins
        predictors = (covariates - [*self.centres.values()]) @ [*self.coefficients.values()]
        hazard = np.interp(horizon, self.times, self.cumulative_hazards) * np.exp(predictors)
        return np.where(terms.complete(values), -np.expm1(-hazard), np.nan)
