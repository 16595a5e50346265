"""The sums of a Newton step: each row's weighted score, information and squared score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum_common.algorithms.regression.families import Family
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
_SCORE, _INFORMATION, _SQUARES = "score", "information", "squared scores"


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

    @property
    def matrix(self) -> Floats:
        """The linear map from a score by the intercepts and coefficients to these coordinates."""
        shift = np.outer(-self.whitening @ self.centres, np.ones(len(self.scales)))
        return np.block([[np.diag(self.scales), np.zeros(shift.T.shape)], [shift, self.whitening]])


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
        self._input_lengths = [count, width, width, width**2, count, 2, family.knot_count]

    def query(self, name: str, budget_share: float, runs: int, shares: Sequence[float]) -> Query:
        """A Newton step. Its budget is shared by score, information and, if given, squares."""
        count, width = self._family.intercepts, len(self._terms)
        lengths = [count + width, count + count * width + width**2, (count + width) ** 2]
        described = zip((_SCORE, _INFORMATION, _SQUARES), lengths, shares, strict=False)
        segments = [Segment(part, length, 1.0, share) for part, length, share in described]
        return Query(
            name,
            fixed(*segments),
            lambda rows, given: self._per_row(rows, given)[: 5 if len(shares) == 3 else 4],
            budget_share,
            runs,
            inputs={MODEL: floats(sum(self._input_lengths))},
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
                knots,
            ]
        )

    def read(self, aggregate: Aggregate, coordinates: Coordinates) -> StepTotals:
        """The totals of a step, for the intercepts that are in use."""
        count, width = self._family.intercepts, len(self._terms)
        used = np.r_[: len(coordinates.scales), count : count + width]
        first, second = coordinates.score_bound, coordinates.information_bound
        score, flat = aggregate[_SCORE], aggregate[_INFORMATION]
        diagonal, cross, rest = np.split(flat.values, [count, count + count * width])
        cross = cross.reshape(count, width) / math.sqrt(2)
        information = np.block([[np.diag(diagonal), cross], [cross.T, rest.reshape(width, width)]])
        squares, noise = np.zeros(information.shape), math.inf
        if any(it.name == _SQUARES for it in aggregate.totals[0].plan.segments):
            values, noise = aggregate[_SQUARES]
            squares = values.reshape(information.shape)
        return StepTotals(
            first * score.values[used],
            second * (information + information.T)[np.ix_(used, used)] / 2,
            first**2 * (squares + squares.T)[np.ix_(used, used)] / 2,
            first * score.noise,
            second * flat.noise,
            first**2 * noise,
        )

    def _per_row(self, rows: Batch, given: Parameters) -> list[Block]:
        parts = np.split(given.floats(MODEL), np.cumsum(self._input_lengths)[:-1])
        intercepts, coefficients, centres, whitening, scales, bounds, knots = parts
        covariates = self._terms.covariates(rows.values)
        white = (covariates - centres) @ whitening.reshape(len(centres), -1).T
        predictors = intercepts + (covariates @ coefficients)[:, None]
        found = self._family.residuals(rows, given, predictors, scales, knots)

        weights = 1.0 * (self._terms.complete(rows.values) & self._family.usable(rows))
        if self._weighted:
            squared = np.square(white).sum(axis=1)
            most_score = np.sqrt(found.most_scaled**2 + squared * found.most_total**2)
            # The information is positive semi-definite, so its trace bounds its Frobenius norm.
            most_trace = (
                found.most_variances @ scales**2 + found.most_variances.sum(axis=1) * squared
            )
            excess = np.maximum(most_score / abs(bounds[0]), most_trace / abs(bounds[1]))
            weights /= np.maximum(excess, 1)

        residuals = found.residuals * (weights / bounds[0])[:, None]
        variances = found.variances * (weights / bounds[1])[:, None]
        scores = np.hstack([residuals * scales, residuals.sum(axis=1, keepdims=True) * white])
        return [
            scores,
            variances * scales**2,
            Outer(math.sqrt(2) * variances * scales, white),  # It stands for both cross blocks.
            Outer(variances.sum(axis=1, keepdims=True) * white, white),
            Outer(scores, scores),
        ]
