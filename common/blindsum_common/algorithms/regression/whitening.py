"""Choosing coordinates in which the information is about the same in every direction."""

import math
from dataclasses import replace

import numpy as np

from blindsum_common.algorithms.regression.families import Start
from blindsum_common.algorithms.regression.scores import Coordinates, StepTotals
from blindsum_common.arrays import Floats

# A row has its full weight up to this many times the mean squared norm of whitened covariates.
_ROOM = 2.0
# Several intercepts each get this share of a coefficient's information. They matter less, and at
# full scale they would take as much of a row's bound as that many covariates.
_INTERCEPTS_SHARE = 0.35
# While the estimate is approached. The squared scores are not needed yet.
_APPROACH_SHARES = 0.35, 0.65, 1e-9
# In the last steps, the bound on a score is moved until its noise has this share of the sampling
# variance, by a factor within these limits. The fewer rows lose weight, the less the weights can
# change what is estimated.
_AFFORDABLE, _FACTORS = 0.12, (0.7, 2.0)
# Where the model is wrong, weights move an estimate by more standard errors the more information
# there is. So over this range of information, the least factor for a score rises to 1.
_MUCH_INFORMATION = 500.0, 2500.0
# The information gets the share of the budget, within these limits, that keeps the largest
# eigenvalue of its noise to a tenth of its own.
_INFORMATION_SHARES = 0.12, 0.36
# How far the total information may be from that of the model without covariates.
_DOUBT = 0.2


def first_coordinates(start: Start, centres: Floats, covariance: Floats) -> Coordinates:
    """Centre the covariates, and whiten each column's by themselves."""
    count = len(start.shares)
    share = max(_INTERCEPTS_SHARE, 1 / count)
    # A very small stratum would otherwise have so large a scale that all its rows lose weight.
    scales = np.sqrt(share / np.maximum(start.shares, 0.3 / count))
    room = _ROOM * (len(centres) + share * count)
    bounds = math.sqrt(room) * start.residual, room * start.variance
    values, vectors = np.linalg.eigh(covariance)
    whitening = vectors / np.sqrt(values) @ vectors.T
    return Coordinates(centres, whitening, scales, *bounds, np.array(_APPROACH_SHARES))


def noise_edge(totals: StepTotals) -> float:
    """About the largest eigenvalue that the noise in the information has by itself."""
    return totals.information_noise * math.sqrt(2 * len(totals.score))


def whitened(before: Coordinates, totals: StepTotals, expected: float) -> Coordinates:
    """Whiten by the information, as far as it stands out of its noise.

    `expected` is the sum of the rows' variances in the model without covariates.
    """
    count, noise, information = len(before.scales), totals.information_noise, totals.information
    measured = float(np.diag(information)[:count] @ before.scales**-2)
    trust = _trust(_DOUBT * expected, noise * float(np.linalg.norm(before.scales**-2)))
    total = max(expected + trust * (measured - expected), _DOUBT * expected)

    means = information[count:, :count] @ (1 / before.scales) / total
    error = noise / total * float(np.linalg.norm(1 / before.scales)) * math.sqrt(len(means) / 2)
    means *= _share_of_signal(float(np.linalg.norm(means)), error)
    covariance = information[count:, count:] / total - np.outer(means, means)

    # Shrink towards the coordinates as they are (Ledoit and Wolf 2004).
    identity = np.eye(len(means))
    error = noise / total * math.sqrt(len(means) * (len(means) + 1) / 2)
    signal = _share_of_signal(float(np.linalg.norm(covariance - identity)), error)
    values, vectors = np.linalg.eigh(identity + signal * (covariance - identity))
    least = min(max(noise_edge(totals) / total, 0.05), 1.0)
    step = vectors / np.sqrt(np.maximum(values, least)) @ vectors.T
    centres = before.centres + np.linalg.solve(before.whitening, means)
    return replace(before, centres=centres, whitening=step @ before.whitening)


def for_final_steps(
    before: Coordinates, information: float, dispersion: float | None, noise: float
) -> Coordinates:
    """Share the last steps' budget, and choose their bounds.

    `information` is the sum of the rows' variances. `dispersion` is about the scores' variance over
    the information, if that is free. `noise` is that in the mean of the last steps, for a vector of
    norm 1.
    """
    edge = noise * before.information_bound * math.sqrt(2 * len(before.matrix))
    for_information = float(np.clip((10 * edge / information) ** 2, *_INFORMATION_SHARES))
    for_squares = 0.02 if dispersion is None else 0.12
    shares = np.array([1 - for_information - for_squares, for_information, for_squares])
    affordable = math.sqrt(_AFFORDABLE * information * (dispersion or 1) * shares[0]) / noise
    factor = float(np.clip(affordable / before.score_bound, *_FACTORS))
    least = float(np.interp(information, _MUCH_INFORMATION, (_FACTORS[0], 1.0)))
    return replace(
        before,
        score_bound=max(factor, least) * before.score_bound,
        information_bound=min(factor, 1) ** 2 * before.information_bound,
        shares=shares,
    )


def _trust(doubt: float, error: float) -> float:
    """The weight of a measurement with this error against a guess with that doubt."""
    return doubt**2 / (doubt**2 + error**2)


def _share_of_signal(observed: float, noise: float) -> float:
    return max(1 - (noise / observed) ** 2, 0.0) if observed else 0.0
