"""Kaplan-Meier curves and the log-rank test, from one histogram.

The histogram is over group, grid point and outcome, so its sensitivity is 1. An event counts at the
first grid point that is not before it. A censored time is shared between the points either side of
it, so that it is at risk for the part of that interval in which it was observed. If all times are
grid points, the curves are exactly Kaplan and Meier's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blindsum_common.algorithms.studies.base import Cell, csv_file
from blindsum_common.algorithms.studies.grouping import Grouping
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.arrays import Array, Floats
from blindsum_common.metrics.estimates import Z
from blindsum_common.privacy.query import Batch, Block, Outer, Parameters, Query, Segment, fixed

CURVES_FILE = "curves.csv"
COUNTS = "survival counts"
# The most intervals by default. Each adds its own noise to the curve.
_PRIVATE_INTERVALS, _EXACT_INTERVALS = 20, 1000
# A number at risk is used as a divisor only if it is this many deviations of its noise.
_CLEAR = 5.0
_DRAWS = 400


def time_grid(task: SurvivalTask, *, private: bool) -> Floats:
    """The times at which curves are estimated, from 0 to `time.max`, by default in round steps."""
    longest = task.time.max
    if task.time.intervals:
        return np.linspace(0, longest, task.time.intervals + 1)
    least = longest / (_PRIVATE_INTERVALS if private else _EXACT_INTERVALS)
    if not private and longest >= 100:  # Such times are usually whole days.
        least = max(least, 1.0)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(it * power for it in (1, 2, 5, 10) if it * power >= least * (1 - 1e-9))
    return np.append(np.round(np.arange(math.ceil(longest / step - 1e-9)) * step, 12), longest)


def counts_query(task: SurvivalTask, groups: Grouping, grid: Floats, budget_share: float) -> Query:
    """Each group's censored times and events at each grid point, and the unusable rows."""

    def per_row(rows: Batch, given: Parameters) -> Sequence[Block]:
        time, event, usable = task.follow_up(rows)
        group = groups.index(rows, given)
        place = np.interp(time * task.time.max, grid, np.arange(len(grid)))
        gaps = np.round(place, 7)[:, None] - np.arange(len(grid))
        events = event[:, None] & (gaps > -1) & (gaps <= 0)
        censored = (usable & ~event)[:, None] * np.maximum(1 - np.abs(gaps), 0)
        member = 1.0 * (group[:, None] == np.arange(len(groups.labels)))
        unusable = (~usable | (group < 0))[:, None].astype(float)
        return [Outer(member, np.hstack([censored, events])), unusable]

    shape = fixed(Segment(COUNTS, len(groups.labels) * 2 * len(grid) + 1, 1.0))
    return Query(COUNTS, shape, per_row, budget_share)


@dataclass(frozen=True)
class Curve:
    """One group's survival with pointwise 95% intervals, at as many grid points as have any."""

    survival: Floats
    low: Floats
    high: Floats
    at_risk: Floats


class SurvivalCounts:
    """An opened histogram, with the standard deviation of the noise in each count."""

    def __init__(self, total: Floats, noise: float, groups: int) -> None:
        counts = total[:-1].reshape(groups, 2, -1)
        self.counts = counts if noise else np.round(counts, 7)  # [group, censored or event, time]
        self.unusable = float(total[-1])
        self.noise = noise
        # What the noise does to each statistic is found by adding as much again.
        draws = np.random.default_rng(0).standard_normal((_DRAWS if noise else 1, *counts.shape))
        self._again = self.counts + noise * draws
        later = np.arange(counts.shape[-1], 0, -1)
        self._least_at_risk = _CLEAR * noise * np.sqrt(2 * later) + 1e-6

    def curve(self, group: int) -> Curve:
        """The curve ends where too few are at risk to tell from the noise."""
        at_risk, events = _at_risk(self.counts[group]), self.counts[group, 1]
        count = int(np.argmin([*(at_risk > self._least_at_risk), False]))
        at_risk, events = at_risk[:count], events[:count]
        raw = np.cumprod(1 - events / at_risk)
        survival = np.minimum.accumulate(_decreasing(raw).clip(0, 1))

        again = self._again[:, group]
        hazards = again[:, 1, :count] / np.maximum(_at_risk(again)[:, :count], at_risk / 2)
        of_noise = Z * np.cumprod(1 - hazards, axis=1).std(axis=0)
        below, above = _sampling_margins(survival, at_risk)
        low = np.minimum(raw - np.hypot(below, of_noise), survival).clip(0, 1)
        high = np.maximum(raw + np.hypot(above, of_noise), survival).clip(0, 1)
        return Curve(survival, low, high, at_risk)

    def log_rank(self) -> tuple[float, int, float] | None:
        """The statistic, its degrees of freedom and its p-value, or None if it has no meaning."""
        from scipy.stats import chi2

        present = _at_risk(self.counts)[:, 0] > self._least_at_risk[0]
        counts, again = self.counts[present], self._again[:, present]
        if len(counts) < 2:
            return None
        at_risk = _at_risk(counts).clip(0)
        total, events = at_risk.sum(axis=0), counts[:, 1].sum(axis=0)
        used = total > np.maximum(self._least_at_risk * math.sqrt(len(counts)), 1)
        shares, total, events = at_risk[:, used] / total[used], total[used], events[used]
        weights = events * (total - events) / (total - 1)
        covariance = np.diag(shares @ weights) - (shares * weights) @ shares.T
        if np.trace(covariance) <= 0:
            return None
        if self.noise:
            covariance += np.cov(_excess_events(again, used).T)
        excess = _excess_events(counts, used)[1:]
        statistic = max(float(excess @ np.linalg.pinv(covariance[1:, 1:]) @ excess), 0.0)
        return statistic, len(excess), float(chi2.sf(statistic, len(excess)))


def curves_file(labels: Sequence[str], grid: Floats, curves: Sequence[Curve]) -> bytes:
    rows: list[list[Cell]] = []
    for label, curve in zip(labels, curves, strict=True):
        figures = zip(
            grid, curve.survival, curve.low, curve.high, curve.at_risk.round(), strict=False
        )
        rows += ([label, *it] for it in figures)
    return csv_file(["group", "time", "survival", "low", "high", "at_risk"], rows)


def _at_risk(counts: Floats) -> Floats:
    at_risk: Floats = np.cumsum(counts.sum(axis=-2)[..., ::-1], axis=-1)[..., ::-1]
    return at_risk


def _excess_events(counts: Floats, used: Array) -> Floats:
    """Each group's observed events less those expected of it, over the `used` times."""
    at_risk, events = _at_risk(counts)[..., used].clip(1e-12), counts[..., 1, :][..., used]
    expected = at_risk / at_risk.sum(axis=-2, keepdims=True) * events.sum(axis=-2, keepdims=True)
    excess: Floats = (events - expected).sum(axis=-1)
    return excess


def _decreasing(values: Floats) -> Floats:
    """The nearest sequence that never rises, since noise can make a count of events negative."""
    from scipy.optimize import isotonic_regression

    fitted: Floats = isotonic_regression(values, increasing=False).x if len(values) else values
    return fitted


def _sampling_margins(survival: Floats, at_risk: Floats) -> tuple[Floats, Floats]:
    """How far Greenwood's interval, on the log-log scale, reaches below and above the curve."""
    with np.errstate(all="ignore"):
        hazards = 1 - survival / np.r_[1.0, survival][:-1]
        error = np.sqrt(np.cumsum(hazards / (1 - hazards) / at_risk)) / -np.log(survival)
        low, high = survival ** np.exp(Z * error), survival ** np.exp(-Z * error)
    # With no event yet, or nobody left, that has no width. The exact binomial bound is used there.
    certain = 1 - 0.025 ** (1 / np.maximum(at_risk, 1))
    ended = np.minimum.accumulate(np.where(survival > 0, 1, certain * np.r_[1.0, survival][:-1]))
    inside = (survival > 0) & (survival < 1)
    below = np.where(inside, survival - low, certain * (survival > 0))
    return below, np.where(inside, high - survival, ended * (survival <= 0))
