"""From the mean of the last steps' sums to coefficients, their covariance, and what is unknown.

The estimate is one Newton step from the mean of those steps' models. Its covariance is the sandwich
H^-1 (M + s^2 I) H^-1, with H the information, M the scores' outer products and s the score's
noise. H has noise of its own, which multiplies the distance to the truth, so that is added to s^2.
A direction in which H does not stand out of that noise says nothing. There the coefficients are
taken to be anywhere in a wide range, and a term that depends on it is not estimable.
"""

import math
from dataclasses import dataclass

import numpy as np

from blindsum_common.algorithms.regression.scores import StepTotals
from blindsum_common.arrays import Floats

# An eigenvalue of the information counts only beyond this many deviations of its noise.
_CLEAR = 3.0
# Without noise, an eigenvalue below this share of the largest is rounding error.
_ROUNDING = 1e-10
# The scores' outer products differ from a multiple of the information by about this share.
_HETEROGENEITY = 0.1


@dataclass(frozen=True)
class Fit:
    """A model's intercepts and coefficients, in the terms' own scale."""

    model: Floats
    covariance: Floats
    of_noise: Floats  # The part of that which comes from the privacy noise.
    prior: Floats  # The covariance that it would have if the data said nothing.
    last_step: Floats  # From the mean of the models at which the sums were taken.
    spans: Floats  # The size of a large change in each term: two deviations, or from 0 to 1.


def newton_step(totals: StepTotals, matrix: Floats, least: float = 0.0) -> Floats:
    """The change in the model that the sums call for, in the directions that they speak of.

    With `least`, smaller eigenvalues are raised to that, and every direction moves a little.
    """
    values, vectors = np.linalg.eigh(totals.information)
    values = np.maximum(values, least)
    known = values > (0.0 if least else _least_known(totals, values))
    inverse = np.divide(1, values, out=np.zeros(len(values)), where=known)
    step: Floats = matrix.T @ (vectors * inverse) @ vectors.T @ totals.score
    return step


def infer(
    totals: StepTotals,
    matrix: Floats,
    mean: Floats,
    prior: Floats,
    spans: Floats,
    *,
    has_dispersion: bool,
) -> Fit:
    """Estimate the model. `matrix` is that of the coordinates, and `mean` the steps' mean model."""
    step, inverse = newton_step(totals, matrix), np.linalg.inv(matrix)
    values, vectors = np.linalg.eigh(totals.information)
    least = _least_known(totals, values)
    sure = (vectors * np.sqrt(np.maximum(values, least) ** 2 - least**2)) @ vectors.T
    positive = (vectors * np.maximum(values, least)) @ vectors.T
    squares = _squares(totals, positive, has_dispersion)
    precision = np.linalg.inv(inverse.T @ prior @ inverse)
    distance = float(np.square(inverse.T @ step).sum())

    covariance, identity = np.zeros(prior.shape), np.eye(len(mean))
    floor = _ROUNDING * float(np.trace(squares)) + 1e-300
    for _ in range(30 if totals.score_noise else 1):
        noise = totals.score_noise**2
        noise += totals.information_noise**2 / 2 * (distance + float(np.trace(covariance)))
        weighted = np.linalg.solve(squares + (noise or floor) * identity, sure)
        covariance = np.linalg.inv(sure @ weighted + precision)
    response = weighted @ covariance @ matrix  # Of the model, to an error in the score.
    of_noise = noise * response.T @ response
    return Fit(mean + step, matrix.T @ covariance @ matrix, of_noise, prior, step, spans)


def _least_known(totals: StepTotals, values: Floats) -> float:
    return max(_CLEAR * totals.information_noise, _ROUNDING * float(values.max()), 1e-300)


def _squares(totals: StepTotals, information: Floats, has_dispersion: bool) -> Floats:
    """The scores' outer products, shrunk by their noise towards a multiple of the information."""
    count, trace = len(information), float(np.trace(information))
    measured = float(np.trace(totals.squares)) / trace
    error = totals.squares_noise * math.sqrt(count) / trace
    # Weights below 1 make the multiple smaller, so 1 is safe where the mean fixes the variance.
    multiple = max(measured, 0.0) + error
    expected = information * (multiple if has_dispersion else min(multiple, 1.0))
    doubt = _HETEROGENEITY * float(np.trace(expected)) / count
    trust = doubt**2 / (doubt**2 + totals.squares_noise**2 + 1e-300)
    values, vectors = np.linalg.eigh(expected + trust * (totals.squares - expected))
    squares: Floats = (vectors * np.maximum(values, 0)) @ vectors.T
    return squares
