"""How an outcome depends on the linear predictor: logistic, linear and Poisson regression.

A model has one or more intercepts, such as one for each site or each interval of time. A row has a
residual and a variance for each of them, which are zero for those that do not apply to it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from blindsum_common.algorithms.studies.grouping import Grouping
from blindsum_common.arrays import Array, Floats
from blindsum_common.privacy.query import Batch, Parameters
from blindsum_common.secagg.aggregate import NoisyTotal

# No linear predictor goes beyond this, so that its exponential is neither infinite nor subnormal.
LARGEST_PREDICTOR = 50.0


class Predictions(NamedTuple):
    """A model as it applies to some rows."""

    linear: Floats  # [rows, intercepts]: the linear predictor under each intercept.
    scales: Floats  # Of the intercepts, in the coordinates of the sum.
    knots: Floats  # As in `Start`.
    room: Floats  # [rows]: about the largest residual with which a row keeps its full weight.


class Residuals(NamedTuple):
    """What a model makes of some rows. The bounds depend on the covariates, never the outcome."""

    residuals: Floats  # [rows, intercepts]
    variances: Floats  # The same: the derivative of each mean by its linear predictor.
    most_total: Floats  # [rows]: a bound on the size of the sum of its residuals.
    most_scaled: Floats  # [rows]: a bound on their norm, once each has its intercept's scale.
    most_variance: Floats  # [rows]: a bound on the sum of its variances.
    most_scale: Floats  # [rows]: the largest scale of any intercept that may apply to it.


@dataclass(frozen=True)
class Start:
    """Where a fit starts, from the first sum. It is the model without covariates."""

    intercepts: Floats
    shares: Floats  # Of the information, by intercept.
    information: float  # The sum of all rows' variances.
    residual: float  # About the largest that a typical row can have.
    variance: float  # The same, for a row's variance.
    spread: float = 1.0  # The size of a large change in the linear predictor.
    knots: tuple[float, ...] = ()  # Whatever else the family needs in order to read a row.
    problem: str = ""  # Why nothing can be estimated.


class Family(ABC):
    """A kind of outcome, with its link function."""

    method: ClassVar[str]  # As a paper would name it.
    ratio: ClassVar[str] = ""  # The name of a coefficient's exponential, if that has a meaning.
    is_linear: ClassVar[bool] = False
    has_dispersion: ClassVar[bool] = False  # Otherwise the mean fixes the variance.
    intercepts: int  # The most that it uses.
    summary_length: int
    knot_count = 0

    def usable(self, rows: Batch) -> Array:
        """Which rows have an outcome."""
        return ~np.isnan(rows.target)

    def informative(self, rows: Batch) -> Array:
        """Which rows the information comes from, and so which covariates are whitened."""
        return self.usable(rows)

    def outside_bounds(self, rows: Batch) -> Array:
        """Which rows have an outcome that is clipped."""
        return np.zeros(len(rows.target), bool)

    @abstractmethod
    def summary(self, rows: Batch) -> Floats:
        """What each row's outcome adds to the first sum, with a norm of at most 1."""

    @abstractmethod
    def start(self, summary: NoisyTotal, count: float, sizes: dict[str, int]) -> Start:
        """The start of a fit, from `count` informative rows and each site's declared size."""

    @abstractmethod
    def residuals(self, rows: Batch, given: Parameters, model: Predictions) -> Residuals:
        """Compare the rows' outcomes with the model."""


class _OneOutcome(Family):
    """A family in which each row has one intercept: that of its site, or the only one."""

    summary_length = 2

    def __init__(self, strata: Grouping, low: float, high: float) -> None:
        self.strata = strata
        self.intercepts = len(strata.labels)
        self.low, self.high = low, high

    def outside_bounds(self, rows: Batch) -> Array:
        return (rows.target < self.low) | (rows.target > self.high)

    def summary(self, rows: Batch) -> Floats:
        scaled = 2 * (self._outcomes(rows) - self.low) / (self.high - self.low) - 1
        return np.column_stack([scaled, 1 - scaled**2])

    def start(self, summary: NoisyTotal, count: float, sizes: dict[str, int]) -> Start:
        (first, second), error = summary.values / count, summary.noise / count
        half, edge = (self.high - self.low) / 2, 1 - min(error, 1)
        mean = self.low + half * (1 + min(max(first, -edge), edge))
        variance = half**2 * min(max(1 - second - first**2, error), 1)
        shares = np.array([sizes.get(label, 1) for label in self.strata.labels], float)
        shares /= shares.sum()
        if variance <= 1e-12 * half**2:
            return Start(shares, shares, 1, 1, 1, problem="the outcome is the same in every row")
        predictor, typical, most = self._at_mean(mean)
        return Start(
            np.full(self.intercepts, predictor),
            shares,
            count * typical,
            residual=max(self.high - mean, mean - self.low),
            variance=most,
            spread=math.sqrt(variance) if self.is_linear else 1.0,
        )

    def residuals(self, rows: Batch, given: Parameters, model: Predictions) -> Residuals:
        own = self.strata.index(rows, given)[:, None] == np.arange(self.intercepts)
        means, variances = self._moments((model.linear * own).sum(axis=1))
        most = np.maximum(self.high - means, means - self.low)
        variances = own * variances[:, None]
        residuals = own * (self._outcomes(rows) - means)[:, None]
        scale = own @ model.scales
        return Residuals(residuals, variances, most, most * scale, variances.sum(axis=1), scale)

    def _outcomes(self, rows: Batch) -> Floats:
        return np.nan_to_num(rows.target).clip(self.low, self.high)

    @abstractmethod
    def _at_mean(self, mean: float) -> tuple[float, float, float]:
        """For a mean: its linear predictor, its variance, and about the largest of any row."""

    @abstractmethod
    def _moments(self, predictors: Floats) -> tuple[Floats, Floats]:
        """The mean and the variance for each linear predictor."""


class Logistic(_OneOutcome):
    """Logistic regression, of the second of two classes."""

    method, ratio = "logistic regression", "odds ratio"

    def __init__(self, strata: Grouping) -> None:
        super().__init__(strata, 0.0, 1.0)

    def start(self, summary: NoisyTotal, count: float, sizes: dict[str, int]) -> Start:
        return replace(super().start(summary, count, sizes), residual=0.9)

    def _at_mean(self, mean: float) -> tuple[float, float, float]:
        variance = mean * (1 - mean)
        return math.log(mean / (1 - mean)), variance, min(2 * variance, 0.22)

    def _moments(self, predictors: Floats) -> tuple[Floats, Floats]:
        means = 1 / (1 + np.exp(-predictors.clip(-LARGEST_PREDICTOR, LARGEST_PREDICTOR)))
        return means, means * (1 - means)


class Linear(_OneOutcome):
    """Linear regression by least squares."""

    method = "linear regression"
    is_linear = has_dispersion = True

    def _at_mean(self, mean: float) -> tuple[float, float, float]:
        return mean, 1.0, 1.0

    def _moments(self, predictors: Floats) -> tuple[Floats, Floats]:
        return predictors, np.ones(len(predictors))


class Poisson(_OneOutcome):
    """Poisson regression of counts. Its intervals allow for overdispersion."""

    method, ratio = "Poisson regression", "rate ratio"
    has_dispersion = True

    def _at_mean(self, mean: float) -> tuple[float, float, float]:
        return math.log(mean), mean, 1.5 * mean

    def _moments(self, predictors: Floats) -> tuple[Floats, Floats]:
        means = np.exp(predictors.clip(-LARGEST_PREDICTOR, LARGEST_PREDICTOR))
        return means, means
