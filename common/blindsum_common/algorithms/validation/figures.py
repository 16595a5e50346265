"""The definitions of an evaluation's figures, for a noisy sum and for a local table alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from blindsum_common.algorithms.validation import calibration
from blindsum_common.algorithms.validation.calibration import CalibrationPoint
from blindsum_common.algorithms.validation.counts import TOO_NOISY, Counts, estimate
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.metrics.auc import area_under_curve
from blindsum_common.metrics.estimates import Estimate, Z
from blindsum_common.tabular.preprocessing import Preprocessing

# The rows of a table of counts by class: first the negatives, then the positives.
SECOND_ROW = np.array([[0.0], [1.0]])
_AT_THRESHOLD = "sensitivity", "specificity", "precision", "npv"
_BINARY = "prevalence", "auc", "loss", "brier", "accuracy", "average_precision"
_CALIBRATION = "calibration_slope", "calibration_intercept", "observed_over_expected"
_CELLS_JOINED = 4
# A mean square needs this many units for each standard deviation of the noise in their count.
_LEAST_SIGNAL_FOR_SQUARES = 60


class Figure(NamedTuple):
    """One metric of one group of units."""

    metric: str
    estimate: Estimate
    threshold: float | None = None


@dataclass(frozen=True)
class GroupFigures:
    """All the figures of one group of units, and its calibration curve."""

    figures: list[Figure]
    curve: Sequence[CalibrationPoint] = ()


def thresholds_of(model: Preprocessing, asked: Sequence[float] | None) -> list[float]:
    """The thresholds that were asked for, or else the one at which the prediction changes."""
    if len(model.task.outcome.groups) != 2:
        return []
    first, second = model.class_weights or (1.0, 1.0)
    return sorted({*asked}) if asked else [first / (first + second)]


def classes_at(model: Preprocessing, scores: Floats) -> Indices:
    """The class that a model of two classes predicts at each of these log odds."""
    return model.predicted_classes(-np.logaddexp(0, scores[:, None] * [1, -1]))


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def binary_figures(
    counts: Counts, scores: Floats, bounded: Floats, chosen: Array, thresholds: Sequence[float]
) -> GroupFigures:
    """The figures of counts by class, and by log odds. `scores` gives each column's, rising.

    `bounded` is the scores without the far tails, where there may be much noise and few units.
    `chosen` is the class that the model predicts in each column.
    """
    names: list[tuple[str, float | None]] = [(name, None) for name in (*_BINARY, *_CALIBRATION)]
    names += [(name, threshold) for threshold in thresholds for name in _AT_THRESHOLD]
    if not counts.clear(1.0):
        return _withheld(counts, names)
    positive, risk = SECOND_ROW, calibration.expit(bounded)
    losses = np.logaddexp(0, bounded * (1 - 2 * positive))
    found = [
        counts.share(1.0, positive, "units"),
        _auc(counts),
        _positive_mean(counts, losses),
        _positive_mean(counts, np.square(positive - risk), most=1.0),
        counts.share(1.0, chosen == positive, "units"),
        _average_precision(counts),
        calibration.logistic_slope(counts, bounded, positive),
        calibration.logistic_intercept(counts, bounded, positive),
        calibration.observed_over_expected(counts, risk, positive),
    ]
    for threshold in thresholds:
        flagged = 1.0 * (scores >= logit(threshold))
        found += [
            counts.share(positive, flagged, "units of the second class"),
            counts.share(1 - positive, 1 - flagged, "units of the first class"),
            counts.share(flagged, positive, "units at or above the threshold"),
            counts.share(1 - flagged, 1 - positive, "units below the threshold"),
        ]
    figures = [Figure(name, it, at) for (name, at), it in zip(names, found, strict=True)]
    curve = calibration.curve(counts, risk, positive, is_share=True)
    return GroupFigures([_count(counts), *figures], curve)


def multiclass_figures(
    counts: Counts, correct: Array, losses: Floats, wide: Floats
) -> GroupFigures:
    """The figures of counts whose cells have these losses. `wide` keeps more of their tail."""
    if not counts.clear(1.0):
        return _withheld(counts, [("accuracy", None), ("loss", None)])
    accuracy = counts.share(1.0, correct, "units")
    loss = _positive_mean(counts, losses, wide)
    return GroupFigures([_count(counts), Figure("accuracy", accuracy), Figure("loss", loss)])


def numeric_figures(
    counts: Counts, predicted: Floats, errors: Floats, wide: Floats, rounding: Floats | float = 0.0
) -> GroupFigures:
    """The figures of counts whose cells have these predictions, and errors above the target.

    `wide` keeps more of the errors' tails, and `rounding` is what cells add to a squared error.
    """
    names = "rmse", "mae", "bias", "calibration_slope"
    if not counts.clear(1.0):
        return _withheld(counts, [(name, None) for name in names])
    squares, wide_squares = (np.square(it) - rounding for it in (errors, wide))
    mae = _positive_mean(counts, np.abs(errors), np.abs(wide))
    bias = _hull(*(counts.ratio(it, positive=False) for it in (errors, wide)))
    square = _positive_mean(counts, squares, wide_squares)
    # If its own interval decided, the few that were given would be those that noise had inflated.
    if counts.size < _LEAST_SIGNAL_FOR_SQUARES * math.sqrt(counts.noise(1.0)):
        square = Estimate.without_value(TOO_NOISY)
    found = [
        _root(square),
        mae,
        counts.unless_wider(bias, 4 * (mae.value or 0.0)),
        calibration.linear_slope(counts, predicted, errors),
    ]
    curve = calibration.curve(counts, predicted, predicted - errors, is_share=False)
    return GroupFigures([_count(counts), *map(Figure, names, found)], curve)


def _count(counts: Counts) -> Figure:
    """The number of units that were scored. It is no sample, so only noise makes it uncertain."""
    noise = math.sqrt(counts.noise(1.0))
    value, low, high = (max(counts.size + it * Z * noise, 0.0) for it in (0, -1, 1))
    return Figure("count", Estimate(value, low, high, noise))


def _withheld(counts: Counts, names: Sequence[tuple[str, float | None]]) -> GroupFigures:
    why = counts.too_few("units")
    return GroupFigures([_count(counts), *(Figure(name, why, at) for name, at in names)])


def _positive_mean(
    counts: Counts, values: Floats, wide: Floats | None = None, most: float = math.inf
) -> Estimate:
    """A mean that is withheld if noise leaves even its order of magnitude in doubt."""
    found = counts.ratio(values, positive=True)
    if wide is not None and not found.withheld:
        found = replace(found, high=max(found.high, counts.ratio(wide, positive=True).high))
    if found.value is not None:
        found = replace(found, value=min(found.value, most), high=min(found.high, most))
    return counts.unless_wider(found, 4 * (found.value or 0.0))


def _hull(found: Estimate, other: Estimate) -> Estimate:
    return replace(found, low=min(found.low, other.low), high=max(found.high, other.high))


def _root(squared: Estimate) -> Estimate:
    if not squared.value:
        return squared
    value, low, high = map(math.sqrt, (squared.value, squared.low, squared.high))
    return Estimate(value, low, high, squared.noise / value / 2, squared.sampling / value / 2)


def _auc(counts: Counts) -> Estimate:
    if absent := calibration.absent_class(counts, SECOND_ROW):
        return absent
    by_chance = float(np.sum(1 / counts.cells.sum(axis=1))) / 12 / counts.examples_each
    # This noise grows with the number of cells, so a small group is better off with coarser ones.
    if (product := _product_of_noises(counts)) > by_chance / 10:
        counts = counts.coarser(_CELLS_JOINED)
        product = _product_of_noises(counts)
    negatives, positives = counts.cells
    found = area_under_curve(
        negatives, positives, lambda slopes: counts.noise(slopes) + product, counts.examples_each
    )
    return counts.unless_vague(found, by_chance, found.noise**2)


def _product_of_noises(counts: Counts) -> float:
    """The variance that the AUC gains by multiplying the two classes' noisy counts."""
    if counts.covariance is None:
        return 0.0
    classes, scores = counts.covariance
    places = np.arange(len(scores))
    ranked = np.sign(places[:, None] - places) / 2 @ scores
    pairs = np.prod(counts.cells.sum(axis=1))
    return float(-np.sum(ranked * ranked.T) * classes[0, 0] * classes[1, 1] / pairs**2)


def _average_precision(counts: Counts) -> Estimate:
    """The mean, over the positives, of the precision at a threshold of their own score."""
    if absent := calibration.absent_class(counts, SECOND_ROW):
        return absent
    negatives, positives = counts.cells[:, ::-1]
    units, cases = negatives + positives, float(positives.sum())
    flagged, found = np.cumsum(units), np.cumsum(positives)
    first = int(np.argmax(flagged > 0.5))
    if counts.noisy:
        # Cells are coarse, and not ties: the typical unit of one has half of it above itself.
        flagged, found = flagged - units / 2, found - positives / 2
        # The top scores take the precision at the first threshold that is clear of the noise.
        swamped = np.flatnonzero(flagged < 3 * math.sqrt(counts.noise(1.0)))
        first = int(swamped.max(initial=-1)) + 1
        if first == len(units):
            return counts.too_few("units")
    at = np.maximum(np.arange(len(units)), first)
    precision = found[at] / flagged[at]
    value = float(positives @ precision) / cases

    def from_below(terms: Floats) -> Floats:
        return np.cumsum(np.bincount(at, terms)[::-1], dtype=np.float64)[::-1]

    pull = positives / flagged[at]
    by_positives = precision + from_below(pull * (1 - precision)) - value
    gradient = np.stack([-from_below(pull * precision), by_positives])[:, ::-1] / cases
    value, examples = min(max(value, 0.0), 1.0), cases * counts.examples_each
    # As for any bounded mean: the variance as a share of the most that its value allows.
    dispersion = (counts.sampling(gradient) * examples**2 + 1) / (
        examples * value * (1 - value) + 1
    )
    noise = counts.noise(gradient)
    result = estimate(
        value, lambda true: dispersion * true * (1 - true) / examples, lambda _: noise, 0.0, 1.0
    )
    if counts.noisy:  # Among the top scores, precision may go on rising to 1.
        top = min(max(float(precision[0]), 0.0), 1.0)
        hidden = max(float(found[first]), 0.0) / cases * (1 - top) / 2
        result = replace(result, high=min(result.high + hidden / 2, 1.0))
    return counts.unless_vague(result, 0.25 / examples, noise)
