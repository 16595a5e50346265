"""The sums of a Newton step: each row's weighted score, information and squared score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.algorithms.regression.families import Family, Predictions
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.arrays import Floats
from blindsum_common.privacy.query import (
    Batch,
    Block,
    Outer,
    Parameters,
    Query,
    Segment,
    fixed,
    floats,
)
from blindsum_common.secagg.aggregate import Aggregate

MODEL = "regression model"  # The public input.
_SCORES = "scores"
_SPARE_STEPS = 2  # A fit that loses some of its steps makes do with the others.


@dataclass(frozen=True)
class Coordinates:
    """The coordinates in which scores are added up, and the bounds that rows are weighted to.

    A row's covariates x become `whitening @ (x - centres)`, and an intercept's 1 its scale.
    """

    centres: Floats
    whitening: Floats
    scales: Floats
    score_bound: float
    information_bound: float
    shares: Floats  # Of a row's squared norm, and so of the budget: score, information, squares.

    @property
    def matrix(self) -> Floats:
        """The linear map from a score by the intercepts and coefficients to these coordinates."""
        shift = np.outer(-self.whitening @ self.centres, np.ones(len(self.scales)))
        return np.block([[np.diag(self.scales), np.zeros(shift.T.shape)], [shift, self.whitening]])

    def room(self, squared: Floats) -> Floats:
        """About the largest residual that fits the bound, given whitened rows' squared norms."""
        return _room(self.score_bound, squared, self.scales)


@dataclass(frozen=True)
class StepTotals:
    """The sums of one step, or the mean of several. Each noise is a standard deviation."""

    score: Floats
    information: Floats
    squares: Floats  # The sum of the outer products of the rows' scores.
    score_noise: float
    information_noise: float  # In the diagonal. Off it, the variance is half as large.
    squares_noise: float

    @classmethod
    def mean(cls, steps: Sequence[Self]) -> Self:
        count = len(steps)
        return cls(
            np.mean([step.score for step in steps], axis=0),
            np.mean([step.information for step in steps], axis=0),
            np.mean([step.squares for step in steps], axis=0),
            math.hypot(*(step.score_noise for step in steps)) / count,
            math.hypot(*(step.information_noise for step in steps)) / count,
            math.hypot(*(step.squares_noise for step in steps)) / count,
        )


class ScoreQueries:
    """Writes a model as a public input, computes rows' vectors from it, and reads their totals."""

    def __init__(self, terms: Terms, family: Family, *, weighted: bool) -> None:
        self._terms = terms
        self._family = family
        self._weighted = weighted
        count, width = family.intercepts, len(terms)
        self._input_lengths = [count, width, width, width**2, count, 2, 3, family.knot_count]
        self._lengths = [count + width, count, count * width, width**2, (count + width) ** 2]

    def query(self, name: str, budget_share: float, runs: int) -> Query:
        """A Newton step. Its input says how a row's norm of 1 is shared by the three sums."""
        shape = fixed(Segment(_SCORES, sum(self._lengths), 1.0))
        inputs = {MODEL: floats(sum(self._input_lengths))}
        return Query(
            name, shape, self._per_row, budget_share, runs, spare_runs=_SPARE_STEPS, inputs=inputs
        )

    def as_input(self, model: Floats, coordinates: Coordinates, knots: Floats) -> Floats:
        """`model` holds the intercepts that are in use, and then the coefficients."""
        intercepts, coefficients = np.split(model, [len(coordinates.scales)])
        unused = 0, self._family.intercepts - len(intercepts)
        return np.concatenate(
            [
                np.pad(intercepts, unused),
                coefficients,
                coordinates.centres,
                coordinates.whitening.ravel(),
                np.pad(coordinates.scales, unused),
                [coordinates.score_bound, coordinates.information_bound],
                coordinates.shares,
                knots,
            ]
        )

    def read(self, aggregate: Aggregate, coordinates: Coordinates) -> StepTotals:
        """The totals of a step, for the intercepts that are in use."""
        count, width = self._family.intercepts, len(self._terms)
        used = np.r_[: len(coordinates.scales), count : count + width]
        values, noise = aggregate[_SCORES]
        score, diagonal, cross, rest, squares = np.split(values, np.cumsum(self._lengths)[:-1])
        cross = cross.reshape(count, width) / math.sqrt(2)
        information = np.block([[np.diag(diagonal), cross], [cross.T, rest.reshape(width, width)]])
        squares = squares.reshape(information.shape)
        units = _units(coordinates.score_bound, coordinates.information_bound, coordinates.shares)
        return StepTotals(
            units[0] * score[used],
            units[1] * (information + information.T)[np.ix_(used, used)] / 2,
            units[2] * (squares + squares.T)[np.ix_(used, used)] / 2,
            *(noise * units).tolist(),
        )

    def noise(self, aggregate: Aggregate) -> float:
        """The standard deviation of a step's noise, for a vector of norm 1."""
        return aggregate[_SCORES].noise

    def _per_row(self, rows: Batch, given: Parameters) -> list[Block]:
        parts = np.split(given.floats(MODEL), np.cumsum(self._input_lengths)[:-1])
        intercepts, coefficients, centres, whitening, scales, bounds, shares, knots = parts
        score_bound, information_bound = np.abs(bounds)
        covariates = self._terms.covariates(rows.values)
        white = (covariates - centres) @ whitening.reshape(len(centres), -1).T
        squared, room = np.square(white).sum(axis=1), np.full(len(white), np.inf)
        if self._weighted:
            room = _room(score_bound, squared, scales)
        linear = intercepts + (covariates @ coefficients)[:, None]
        found = self._family.residuals(rows, given, Predictions(linear, scales, knots, room))

        weights = 1.0 * (self._terms.complete(rows.values) & self._family.usable(rows))
        if self._weighted:
            most_score = np.sqrt(found.most_scaled**2 + squared * found.most_total**2)
            # The information is positive semi-definite, so its trace bounds its Frobenius norm.
            most_trace = found.most_variance * (found.most_scale**2 + squared)
            excess = np.maximum(most_score / score_bound, most_trace / information_bound)
            weights /= np.maximum(excess, 1)

        units = _units(score_bound, information_bound, shares)
        residuals = found.residuals * weights[:, None]
        variances = found.variances * (weights / units[1])[:, None]
        scores = np.hstack([residuals * scales, residuals.sum(axis=1, keepdims=True) * white])
        return [
            scores / units[0],
            variances * scales**2,
            Outer(math.sqrt(2) * variances * scales, white),  # It stands for both cross blocks.
            Outer(variances.sum(axis=1, keepdims=True) * white, white),
            Outer(scores / units[2], scores),
        ]


def _room(score_bound: float, squared: Floats, scales: Floats) -> Floats:
    room: Floats = score_bound / np.sqrt(squared + np.max(scales**2))
    return room


def _units(score_bound: float, information_bound: float, shares: Floats) -> Floats:
    """What a row's score, information and squared score are divided by, for a norm of 1 in all."""
    bounds = np.array([score_bound, information_bound, score_bound**2])
    units: Floats = bounds / np.sqrt(np.abs(shares) / np.abs(shares).sum())
    return units
