"""Proportional hazards, with a baseline hazard that is constant within each of some intervals.

Cox's partial likelihood is not a sum over people. This model's likelihood is, and with intervals
that hold equally many events its hazard ratios are close to Cox's.
"""

import numpy as np

from blindsum_common.algorithms.regression.families import (
    LARGEST_PREDICTOR,
    Family,
    Predictions,
    Residuals,
    Start,
)
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.arrays import Array, Floats
from blindsum_common.privacy.query import Batch, Parameters
from blindsum_common.secagg.aggregate import NoisyTotal

_PRIVATE_INTERVALS = 8
# Each interval holds at least this many events, and so many deviations of their noise.
_LEAST_EVENTS, _CLEAR = 5.0, 15.0


class PiecewiseExponential(Family):
    """The family of survival times. Time is measured as a share of `time.max`."""

    method, ratio = "proportional hazards regression", "hazard ratio"

    def __init__(self, task: SurvivalTask, *, private: bool) -> None:
        self._task = task
        self._private = private
        # Intervals are made by joining these bins. Hazards change fastest early on.
        bins = 12 if private else 60
        self._edges = np.linspace(0, 1, bins + 1) ** 2.5
        self.intercepts = _PRIVATE_INTERVALS if private else bins
        self.summary_length = 2 * bins
        self.knot_count = self.intercepts + 1

    def usable(self, rows: Batch) -> Array:
        return self._task.follow_up(rows)[2]

    def informative(self, rows: Batch) -> Array:
        return self._task.follow_up(rows)[1]

    def summary(self, rows: Batch) -> Floats:
        """Count each censored time, and then each event, in the bin in which it falls."""
        time, event, _ = self._task.follow_up(rows)
        inside = _interval_of(time, self._edges)
        return np.hstack([inside & ~event[:, None], inside & event[:, None]]).astype(float)

    def start(self, summary: NoisyTotal, count: float, sizes: dict[str, int]) -> Start:
        censored, events = np.split(summary.values.clip(0), 2)
        # Those who leave within a bin are taken to be at risk for half of it, but in the last.
        leaving = censored + events
        at_risk = np.cumsum(leaving[::-1])[::-1] - leaving / 2
        at_risk[-1] += censored[-1] / 2
        exposure = np.maximum(at_risk, 1) * np.diff(self._edges)

        least = max(_LEAST_EVENTS, _CLEAR * summary.noise, 0.8 * events.sum() / self.intercepts)
        firsts = _first_bins(events, least, self.intercepts)
        events = np.maximum(np.add.reduceat(events, firsts), 0.5)
        rates = events / np.add.reduceat(exposure, firsts)
        knots = np.pad(self._edges[firsts], (0, self.knot_count - len(firsts)), constant_values=1)
        too_few = count <= 3 * summary.noise * 2 + 0.5
        return Start(
            np.log(rates),
            events / events.sum(),
            count,
            residual=1.0,
            variance=1.0,
            knots=tuple(knots.tolist()),
            problem="there are too few events" if too_few else "",
        )

    def residuals(self, rows: Batch, given: Parameters, model: Predictions) -> Residuals:
        """Follow each row until its cumulative hazard would leave no room for its residual.

        That time depends on its covariates alone, so this is independent censoring. It spares rows
        of high risk a low weight, since few of them last so long.
        """
        time, event, _ = self._task.follow_up(rows)
        rates = np.exp(model.linear.clip(-LARGEST_PREDICTOR, LARGEST_PREDICTOR))
        widths, limit = np.maximum(np.diff(model.knots), 0), followed_hazard(model.room)
        whole = rates * widths
        most = np.minimum(whole, np.maximum(limit[:, None] - (whole.cumsum(axis=1) - whole), 0))
        hazards = rates * np.minimum(np.maximum(time[:, None] - model.knots[:-1], 0), widths)
        followed = hazards.sum(axis=1) <= limit
        observed = (_interval_of(time, model.knots) & (event & followed)[:, None]).astype(float)
        expected = np.minimum(hazards, most)
        scale = np.full(len(time), np.abs(model.scales).max())
        return Residuals(
            observed - expected,
            # The two have the same mean, and a row has at most one event.
            observed if self._private else expected,
            most_total=np.maximum(most.sum(axis=1), 1),
            most_scaled=np.sqrt(scale**2 + most**2 @ model.scales**2),
            most_variance=np.ones(len(time)),
            most_scale=scale,
        )


def followed_hazard(room: Floats) -> Floats:
    """The cumulative hazard up to which a row is followed. An event's residual is 1 in any case."""
    return np.maximum(room, 1)


def _interval_of(time: Floats, knots: Floats) -> Array:
    """For each time, which interval it is in. An interval has its end, and the first also zero."""
    index = (time[:, None] > knots[1:-1]).sum(axis=1)
    inside: Array = index[:, None] == np.arange(len(knots) - 1)
    return inside


def _first_bins(events: Floats, least: float, most: int) -> list[int]:
    """The first bin of each interval, so that each has at least so many events."""
    firsts, held = [0], 0.0
    for index, count in enumerate(events[:-1].tolist()):
        held += count
        if held >= least and events[index + 1 :].sum() >= least and len(firsts) < most:
            firsts.append(index + 1)
            held = 0.0
    return firsts
