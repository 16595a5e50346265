"""How well predictions agree with outcomes: the calibration curve, slope and intercept."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blindsum_common.algorithms.validation.counts import TOO_NOISY, Counts, estimate
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import Estimate, Z

_MOST_POINTS = 10
_LEAST_UNITS_A_POINT = 20
# A point of the curve has at least this many standard deviations of a count's noise.
_LEAST_SIGNAL_A_POINT = 10
# A slope or an intercept says nothing if its interval is wider than this.
_WIDEST = 2.0
_NEWTON_STEPS = 50
_HALVINGS = 16
_ALL_ALIKE = "the predictions hardly vary"


class CalibrationPoint(NamedTuple):
    """Units with similar predictions: how many, their mean prediction and their mean outcome."""

    rows: float
    predicted: float
    observed: Estimate


def expit(scores: Floats) -> Floats:
    probabilities: Floats = np.exp(-np.logaddexp(0, -scores))
    return probabilities


def curve(
    counts: Counts, predicted: Floats, observed: Floats, *, is_share: bool
) -> list[CalibrationPoint]:
    """Sort the units by prediction into groups of about equal size, keeping ties together."""
    least = max(_LEAST_UNITS_A_POINT, _LEAST_SIGNAL_A_POINT * math.sqrt(counts.noise(1.0)))
    wanted = min(max(int(counts.size // least), 1), _MOST_POINTS)
    levels, places = np.unique(np.broadcast_to(predicted, counts.cells.shape), return_inverse=True)
    sizes = np.bincount(places.ravel(), counts.cells.ravel(), len(levels))
    below = np.maximum.accumulate(np.cumsum(sizes) - sizes)
    groups = np.minimum(below * wanted // counts.size, wanted - 1)[places]
    points = []
    for group in range(wanted):
        members = 1.0 * (groups == group).reshape(counts.cells.shape)
        if not counts.clear(members):
            continue
        if is_share:
            outcome = counts.share(members, observed, "units")
        else:
            outcome = counts.ratio(np.where(members, observed, 0.0), members, positive=False)
        rows, own = counts.total(members), levels[np.unique(places.ravel()[members.ravel() > 0])]
        mean = min(max(counts.total(members * predicted) / rows, own[0]), own[-1])
        points.append(CalibrationPoint(rows, float(mean), outcome))
    return points


def absent_class(counts: Counts, positive: Floats) -> Estimate | None:
    """What to say of a figure that needs both classes, if one is as good as absent."""
    for members, which in ((positive, "second"), (1 - positive, "first")):
        if not counts.clear(members):
            return counts.too_few(f"units of the {which} class")
    return None


def observed_over_expected(counts: Counts, risk: Floats, positive: Floats) -> Estimate:
    """The number of positives over the sum of the predicted probabilities."""
    if not counts.clear(positive):
        return counts.too_few("units of the second class")
    if not counts.clear(risk):
        return counts.too_few("expected cases")
    found = counts.ratio(positive, risk, positive=True)
    return counts.unless_wider(found, _WIDEST * (found.value or 0.0))


def logistic_slope(counts: Counts, scores: Floats, positive: Floats) -> Estimate:
    """The slope of a logistic regression of the outcome on the predicted log odds (Cox 1958)."""
    if absent := absent_class(counts, positive):
        return absent
    centred = scores - counts.total(scores) / counts.size
    if not counts.clear(np.square(centred)):
        return Estimate.without_value(TOO_NOISY if counts.noisy else _ALL_ALIKE)
    design = np.column_stack([np.ones(len(scores)), centred])
    if (fit := _logistic(counts, design, np.zeros(len(scores)), positive)) is None:
        return _no_fit(counts)
    sampling, noise = _variances(counts, design, expit(design @ fit), positive)
    # Noise that flattens the slope also makes it look precise. So it is given at least the noise
    # that a slope of 1 would have, or else the flat ones would be those that are not withheld.
    if counts.noisy and fit[1] < 1:
        if (level := _logistic(counts, design[:, :1], scores, positive)) is None:
            return _no_fit(counts)
        noise = max(noise, _variances(counts, design, expit(scores + level), positive)[1])
    return _coefficient(counts, float(fit[1]), sampling, noise)


def logistic_intercept(counts: Counts, scores: Floats, positive: Floats) -> Estimate:
    """Calibration in the large: the intercept of that regression with its slope fixed at 1."""
    if absent := absent_class(counts, positive):
        return absent
    design = np.ones((len(scores), 1))
    if (fit := _logistic(counts, design, scores, positive)) is None:
        return _no_fit(counts)
    value, units = float(fit[0]), counts.cells.sum(axis=0)
    sampling, noise = _variances(counts, design, fitted := expit(scores + fit), positive)
    found = _coefficient(counts, value, sampling, noise)
    if found.withheld or not counts.noisy:
        return found
    # With few cases, noise that raises their count also narrows Wald's interval. So invert the
    # score test, whose variance is that at each true value.
    dispersion = sampling * float(units @ (fitted * (1 - fitted)))

    def end(outside: float) -> float:
        inside = value
        for _ in range(_HALVINGS):
            risks = expit(scores + (middle := (inside + outside) / 2))
            variance = dispersion * max(float(units @ (risks * (1 - risks))), 0.0)
            variance += counts.noise(positive - risks)
            fits = counts.total(positive - risks) ** 2 <= Z**2 * variance
            inside, outside = (middle, outside) if fits else (inside, middle)
        return outside

    found = replace(found, low=end(value - 2 * _WIDEST), high=end(value + 2 * _WIDEST))
    return counts.unless_wider(found, _WIDEST)


def linear_slope(counts: Counts, predicted: Floats, errors: Floats) -> Estimate:
    """The least-squares slope of the target on the prediction."""
    centred = predicted - counts.total(predicted) / counts.size
    spread = np.square(centred)
    if not counts.clear(spread / max(float(spread.max()), 1e-300)):
        return Estimate.without_value(TOO_NOISY if counts.noisy else _ALL_ALIKE)
    residuals = counts.total(errors) / counts.size - errors
    excess = counts.ratio(centred * residuals, spread, positive=False)
    if excess.value is None:
        return excess
    found = replace(excess, value=excess.value + 1, low=excess.low + 1, high=excess.high + 1)
    return counts.unless_wider(found, _WIDEST)


def _logistic(counts: Counts, design: Floats, offset: Floats, positive: Floats) -> Floats | None:
    """Fit counts by class, with a row of `design` for each column. None if there is no maximum."""
    units, cases = counts.cells.sum(axis=0), (counts.cells * positive).sum(axis=0)
    coefficients = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        fitted = expit(offset + design @ coefficients)
        if (inverse := _inverse_information(counts, design, fitted)) is None:
            return None
        step = inverse @ design.T @ (cases - units * fitted)
        # A full step from afar can overshoot, so none moves a typical unit's log odds by over 2.
        moved = math.sqrt(abs(float(units @ np.square(design @ step))) / counts.size)
        coefficients += step * 2 / max(moved, 2.0)
        if moved < 1e-8:
            return coefficients
    return None


def _inverse_information(counts: Counts, design: Floats, fitted: Floats) -> Floats | None:
    information = design.T * (counts.cells.sum(axis=0) * fitted * (1 - fitted)) @ design
    if not (np.isfinite(information).all() and np.linalg.eigvalsh(information)[0] > 1e-12):
        return None
    return np.linalg.inv(information).astype(np.float64)


def _variances(
    counts: Counts, design: Floats, fitted: Floats, positive: Floats
) -> tuple[float, float]:
    """The last coefficient's variance from sampling and from noise, if these are the true risks."""
    if (inverse := _inverse_information(counts, design, fitted)) is None:
        return math.inf, math.inf
    gradient = (positive - fitted) * (design @ inverse[-1])
    # The sandwich variance holds if the line is wrong, but it runs low on few or noisy counts.
    sampling = max(counts.sampling(gradient), float(inverse[-1, -1]) / counts.examples_each)
    return sampling, counts.noise(gradient)


def _coefficient(counts: Counts, value: float, sampling: float, noise: float) -> Estimate:
    if not math.isfinite(sampling + noise):
        return _no_fit(counts)
    return counts.unless_wider(estimate(value, lambda _: sampling, lambda _: noise), _WIDEST)


def _no_fit(counts: Counts) -> Estimate:
    separated = "the predictions separate the classes completely"
    return Estimate.without_value(TOO_NOISY if counts.noisy else separated)
