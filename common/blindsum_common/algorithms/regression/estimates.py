"""A fitted model as `estimates.csv`: each term in its column's units, or why it has no value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from blindsum_common.algorithms.regression.inference import Fit
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.algorithms.studies.base import Cell, csv_file
from blindsum_common.metrics.estimates import Z

ESTIMATES_FILE = "estimates.csv"
_HEADER = "term", "coefficient", "std_error", "low", "high", "p"
_RATIOS = "ratio", "ratio_low", "ratio_high"
# A term is reported if the data have cut its variance to this share of the prior's, or less.
_MOST_LEFT = 0.08
# Without noise the prior is far wider, and any real part of it that is left shows collinearity.
_MOST_LEFT_EXACT = 1e-5
# Under separation there is no finite estimate, and every Newton step moves the linear predictor on
# by 1. With noise, a term is reported only if its last step is this many deviations short of that.
_SURE = 2.5
# Without noise, such a term still moves in the last step, or has lost its information on the way.
_UNSETTLED, _ENORMOUS = 1e-3, 10.0
# A Newton step misses its aim by up to this share of its length, where the model is not linear.
_CURVATURE = 0.3

_SWAMPED = (
    "the noise swamps it. It may be rare, separate the outcomes, or be collinear with other "
    "terms. Use more rows, fewer terms or a larger epsilon"
)
_COLLINEAR = "it is constant, or collinear with other terms. Remove it or one of those"
_SEPARATION = "separation, since it predicts some outcomes perfectly. Merge or remove it"


@dataclass(frozen=True)
class Coefficient:
    """One term's coefficient, for one unit of its column. With a `problem` it has no value."""

    term: str
    value: float = math.nan
    std_error: float = math.nan
    problem: str = ""

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - Z * self.std_error, self.value + Z * self.std_error

    @property
    def p(self) -> float:
        if not self.std_error > 0:
            return math.nan
        return 2 * NormalDist().cdf(-abs(self.value) / self.std_error)

    def text(self, ratio: str) -> str:
        """The term for a terminal, as the kind of ratio that is named, if any."""
        if self.problem:
            return f"{self.term}: not estimable: {self.problem.partition('. ')[0]}"
        figures = [_exp(it) if ratio else it for it in (self.value, *self.interval)]
        return "{}: {} {:.4g} ({:.4g} to {:.4g})".format(
            self.term, ratio or "coefficient", *figures
        )


def coefficients(
    fit: Fit, terms: Terms, intercepts: Sequence[str], *, private: bool, linear: bool
) -> list[Coefficient]:
    """The named intercepts, with every number at zero, and then the terms."""
    count = len(fit.model) - len(terms)
    to_units = np.diag(np.r_[np.ones(count), 1 / terms.units])
    to_units[:count, count:] = -terms.origins / terms.units
    names = {
        **dict(enumerate(intercepts)),
        **{count + k: it.name for k, it in enumerate(terms.list)},
    }
    found, spans = [], np.r_[np.ones(count), fit.spans * terms.units]
    for index, name in names.items():
        row = to_units[index]
        value, step = float(row @ fit.model), float(row @ fit.last_step)
        variance = float(row @ fit.covariance @ row)
        left = variance / float(row @ fit.prior @ row)
        unknown = not 0 <= left <= (_MOST_LEFT if private else _MOST_LEFT_EXACT)
        if linear or (private and index < count):
            unbounded = False
        elif private:
            noise = math.sqrt(row @ fit.of_noise @ row)
            unbounded = (abs(step) + _SURE * noise) * spans[index] > 1
        else:
            moving = abs(step) * spans[index] > _UNSETTLED
            unbounded = moving or (unknown and abs(value) * spans[index] > _ENORMOUS)
        if unbounded or unknown:
            exact = _SEPARATION if unbounded else _COLLINEAR
            found.append(Coefficient(name, problem=_SWAMPED if private else exact))
        else:
            # The prior plays no part in the estimate, so it is taken out of the variance again.
            miss = 0.0 if linear else _CURVATURE * step
            found.append(Coefficient(name, value, math.sqrt(variance / (1 - left) + miss**2)))
    return found


def estimates_file(found: Sequence[Coefficient], *, ratios: bool) -> bytes:
    rows: list[list[Cell]] = []
    for it in found:
        exponentials = [_exp(value) if ratios else None for value in (it.value, *it.interval)]
        note = f"not estimable: {it.problem}" if it.problem else ""
        rows.append([it.term, it.value, it.std_error, *it.interval, it.p, *exponentials, note])
    return csv_file([*_HEADER, *_RATIOS, "note"], rows)


def _exp(value: float) -> float:
    return math.exp(min(value, 700.0)) if math.isfinite(value) else math.nan
