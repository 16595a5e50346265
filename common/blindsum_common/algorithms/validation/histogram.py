"""What each row adds to an evaluation's sum, and the figures that a total gives.

The sum is a histogram with two axes: class by log odds, or right or wrong by loss, or prediction by
error. Figures add up many of its cells, and with independent noise in each, most of that would be
noise. So under DP a row sends its cell's column of a fixed matrix, in which near cells have similar
columns of norm 1 (the matrix mechanism of Li, Hay, Rastogi, Miklau and McGregor, 2010). The
sensitivity is still 1, and the sum of any run of cells has only about twice the noise of one count.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from blindsum_common.algorithms.validation import figures
from blindsum_common.algorithms.validation.counts import Counts
from blindsum_common.algorithms.validation.figures import SECOND_ROW, GroupFigures
from blindsum_common.arrays import Floats, Singles
from blindsum_common.privacy.query import Batch
from blindsum_common.tabular.network import forward
from blindsum_common.tabular.preprocessing import Preprocessing

# The inner product of the columns of an axis's two ends.
_LEAST_LIKENESS = 0.2
# The gap between the two knots on either side of a threshold.
_GAP = 1e-9
# Beyond its last units that are clear of the noise, a tail is kept as far as a normal one would
# need for this many standard deviations.
_TAIL_DEVIATIONS = 3.0


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of the histogram, with a cell at each knot."""

    knots: Floats
    interpolates: bool = False  # A value is shared by the knots around it, which keeps its mean.
    correlated: bool = False  # Near cells have similar columns.

    def __len__(self) -> int:
        return len(self.knots)

    @cached_property
    def _columns(self) -> Floats:
        """Each cell's vector, as a row. Their likeness falls with the logarithm of distance."""
        places = np.arange(len(self))
        distance = np.log1p(np.abs(places[:, None] - places)) / math.log(len(self))
        return np.linalg.cholesky(1 - (1 - _LEAST_LIKENESS) * distance).astype(np.float64)

    @cached_property
    def decoder(self) -> Floats:
        """The matrix that turns a sum of vectors into counts."""
        if not self.correlated:
            return np.eye(len(self))
        return np.linalg.inv(self._columns).astype(np.float64)

    def vectors(self, values: Floats) -> Floats:
        """Each value's vector, of norm at most 1."""
        values = np.clip(np.nan_to_num(values), self.knots[0], self.knots[-1])
        above = np.maximum(np.searchsorted(self.knots, values), 1)
        upper = (values - self.knots[above - 1]) / (self.knots[above] - self.knots[above - 1])
        upper = upper if self.interpolates else upper.round()
        cells, rows = np.zeros((len(values), len(self))), np.arange(len(values))
        cells[rows, above], cells[rows, above - 1] = upper, 1 - upper
        return cells @ self._columns if self.correlated else cells


class Histogram:
    """The histogram of one model's scores. Without DP its cells are many, and hold plain counts."""

    def __init__(
        self, model: Preprocessing, thresholds: Sequence[float] | None, *, private: bool
    ) -> None:
        self._model = model
        self._thresholds = figures.thresholds_of(model, thresholds)
        self._classes = len(model.task.outcome.groups)
        self.left = Axis(np.array([0.0, 1.0]))
        if self._classes == 2:
            prior = min(max(model.output_centre[0], -10.0), 10.0)
            far = 16 if private else 60
            # Coarse cells flatten the slope and the AUC, most of all at a site whose risks are far
            # from the prior. The noise's variance grows only with the logarithm of their number.
            knots = _knots(prior, 1.0, prior - far, prior + far, 255 if private else 8191)
            own = figures.thresholds_of(model, None)
            cuts = np.array([*map(figures.logit, own + self._thresholds)])
            # A score on a threshold is flagged, and one on the model's own is of the first class.
            knots = np.unique(np.concatenate([knots, cuts - _GAP, cuts, cuts[:1] + _GAP]))
        elif self._classes:
            knots = _knots(0.0, 0.1, 0.0, 20 if private else 100, 32 if private else 4096)
        else:
            low, high = model.task.outcome.bounds
            centre = min(max(model.output_centre[0], low), high)
            scale = min(max(model.output_scale, (high - low) * 1e-6), high - low)
            places = _knots(centre, scale, low, high, 25 if private else 64)
            self.left = Axis(np.unique(places), interpolates=True, correlated=private)
            sizes = _knots(0.0, scale / 30, 0.0, 2 * (high - low), 25 if private else 160)
            knots = np.concatenate([-sizes[:0:-1], sizes])
        self.right = Axis(knots, private or not self._classes, correlated=private)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def vectors(self, tensors: Mapping[str, Singles], rows: Batch) -> tuple[Floats, Floats]:
        """Each row's vector along each axis. Its part in the sum is their outer product."""
        model = self._model
        outputs = forward(tensors, model.features(rows.values[:, : len(model.task.columns)]))
        if not self._classes:
            predicted = model.numbers(outputs)
            return self.left.vectors(predicted), self.right.vectors(predicted - rows.target)
        if self._classes == 2:
            return self.left.vectors(rows.target), self.right.vectors(model.log_odds(outputs))
        logs, classes = model.log_probabilities(outputs), rows.target.astype(np.int64)
        correct = model.predicted_classes(logs) == classes
        losses = -logs[np.arange(len(logs)), classes]
        return self.left.vectors(1.0 * correct), self.right.vectors(losses)

    def figures(self, total: Floats, noise: float, examples_each: float = 1.0) -> GroupFigures:
        """The figures of a total, with noise of this standard deviation in each of its values."""
        counts = Counts(total, None, examples_each)
        if self.right.correlated:
            left, right = self.left.decoder, self.right.decoder
            counts = Counts(left.T @ total @ right, (noise**2 * left.T @ left, right.T @ right))
        knots = self.right.knots
        bounded, wide = _without_tails(counts, knots, axis=1)
        if self._classes == 2:
            chosen = figures.classes_at(self._model, knots)
            return figures.binary_figures(counts, knots, bounded, chosen, self._thresholds)
        if self._classes:
            return figures.multiclass_figures(counts, SECOND_ROW, bounded, wide)
        predicted = _without_tails(counts, self.left.knots, axis=0)[0][:, None]
        # Sharing a value between two knots adds a sixth of their squared distance to its square.
        rounding = np.square(np.gradient(bounded)) / 6
        return figures.numeric_figures(counts, predicted, bounded, wide, rounding)


def _knots(centre: float, scale: float, low: float, high: float, count: int) -> Floats:
    """Knots that are evenly spaced within `scale` of the centre, and geometrically beyond it."""
    ends = np.arcsinh((np.array([low, high]) - centre) / scale)
    knots: Floats = centre + scale * np.sinh(np.linspace(ends[0], ends[1], count))
    return knots


def _without_tails(counts: Counts, knots: Floats, axis: int) -> tuple[Floats, Floats]:
    """The knots, clamped a little beyond the units that stand out, and clamped twice as far out.

    Far cells hold little but noise, which their large values would multiply.
    """
    if not (counts.noisy and counts.clear(1.0)):
        return knots, knots
    sizes = counts.cells.sum(axis=1 - axis)
    tail = min(max(2 * math.sqrt(counts.noise(1.0)) / counts.size, 1e-12), 0.2)
    stretch = max(_TAIL_DEVIATIONS / NormalDist().inv_cdf(1 - tail), 1.1)
    # The share below each knot, made to rise outwards from the middle: noise far out is no units.
    below = (np.cumsum(sizes) - sizes / 2) / counts.size
    half = int(np.argmax(below >= 0.5))
    below[:half] = np.minimum.accumulate(below[:half][::-1])[::-1]
    below[half:] = np.maximum.accumulate(below[half:])
    low, middle, high = np.interp([tail, 0.5, 1 - tail], below, knots)
    reach = stretch * (np.array([low, high]) - middle)
    near, far = (np.clip(knots, *(middle + times * reach)) for times in (1, 2))
    return near, far
