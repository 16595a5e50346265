"""The sequence of sums that fits a regression, and the state between them.

One sum finds where the covariates lie. Some cheap Newton steps then approach the estimate, and
whiten the covariates on the way. The last steps have most of the budget, and are averaged. Without
noise, the steps simply go on until the model has settled.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from blindsum_common.algorithms.base import Arrays, Step
from blindsum_common.algorithms.regression.families import Family
from blindsum_common.algorithms.regression.inference import Fit, infer, newton_step
from blindsum_common.algorithms.regression.moments import (
    MOMENTS,
    Moments,
    moments_query,
    read_moments,
)
from blindsum_common.algorithms.regression.scores import (
    MODEL,
    Coordinates,
    ScoreQueries,
    StepTotals,
)
from blindsum_common.algorithms.regression.terms import Terms
from blindsum_common.algorithms.regression.whitening import (
    first_coordinates,
    for_final_steps,
    noise_edge,
    whitened,
)
from blindsum_common.arrays import Array, Floats
from blindsum_common.privacy.query import Query
from blindsum_common.secagg.aggregate import Aggregate

APPROACH, ESTIMATE = "regression steps", "final regression steps"
MOST_SUMS = 30
LOST_STEPS = (
    "a sum failed after sites had paid for it, so the fit took fewer steps than planned. Its "
    "intervals allow for that, and are wider"
)
_APPROACH_STEPS, _FINAL_STEPS, _FEWEST_FINAL_STEPS = 7, 6, 3
_WHITEN_AFTER = 1, 3, _APPROACH_STEPS
# Shares of the fit's budget. The last steps get the rest.
_MOMENTS_SHARE, _APPROACH_SHARE = 0.05, 0.16
_FINAL_SHARE = 1 - _MOMENTS_SHARE - _APPROACH_SHARE
# No step changes a term's part in the linear predictor by more than this, unless that is linear.
_LONGEST_STEP = 1.5
# Where the data say nothing, a coefficient has this deviation, for a category or for two
# deviations of a number (Gelman et al. 2008).
_WIDE = 2.5
_SETTLED = 1e-7


class Fitting:
    """Fits one model within a share of a job's budget. Its state is some arrays by name."""

    def __init__(self, terms: Terms, family: Family, budget_share: float, *, private: bool) -> None:
        self._terms = terms
        self._family = family
        self._private = private
        self._scores = scores = ScoreQueries(terms, family, weighted=private)
        queries = [
            moments_query(terms, family, budget_share * _MOMENTS_SHARE),
            scores.query(APPROACH, budget_share * _APPROACH_SHARE, _APPROACH_STEPS),
            scores.query(ESTIMATE, budget_share * _FINAL_SHARE, _FINAL_STEPS),
        ]
        self.queries = {query.name: query for query in queries}
        self.sums = 1 + _APPROACH_STEPS + _FINAL_STEPS if private else MOST_SUMS

    def first_query(self) -> Query:
        return self.queries[MOMENTS]

    def begin(self, aggregate: Aggregate) -> tuple[Arrays, Moments]:
        """The state after the first sum."""
        moments = read_moments(self._terms, self._family, aggregate)
        start = moments.start
        coordinates = first_coordinates(start, moments.centres, moments.covariance)
        state = {
            "model": np.concatenate([start.intercepts, np.zeros(len(self._terms))]),
            # The size of a large change in each term: two deviations, or from 0 to 1.
            "spans": np.where(self._terms.is_number, 2 * np.sqrt(np.diag(moments.covariance)), 1.0),
            "knots": np.array(start.knots, float),
            "information": np.array(start.information),
            "spread": np.array(start.spread),
            "round": np.array(1),
            "approached": np.array(0 if self._private else _APPROACH_STEPS),
            "done": np.array(bool(start.problem)),
        }
        return state | _stored("coordinates", coordinates), moments

    def next(self, state: Arrays) -> Step | None:
        if state["done"]:
            return None
        query = self.queries[APPROACH if state["approached"] < _APPROACH_STEPS else ESTIMATE]
        model = self._scores.as_input(state["model"], _coordinates(state), state["knots"])
        return Step([query], int(state["round"]) + 1, {MODEL: model})

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> Arrays:
        """The state after a Newton step's sum."""
        totals = self._scores.read(aggregate, _coordinates(state))
        history = (
            [*_history(state), (state["model"], totals)]
            if self._private
            else [(state["model"], totals)]
        )
        state = {**state, "round": np.array(step.round)}
        if step.queries[0].name == APPROACH:
            state = self._approached(state, history)
            state["approach noise"] = np.array(self._scores.noise(aggregate))
            return self._ready(state) if state["approached"] == _APPROACH_STEPS else state
        mean, totals = _averaged(history)
        change = self._limited(state, newton_step(totals, _coordinates(state).matrix))
        if self._private:
            done = len(history) == _FINAL_STEPS
        else:
            done = step.round == MOST_SUMS or self._size_of(state, change).max() < _SETTLED
        return _with_history(state, history) | {"model": mean + change, "done": np.array(done)}

    def without(self, state: Arrays, step: Step) -> Arrays | None:
        """The state if a step's budget has gone on failed sums, or None if too little is left."""
        if step.queries[0].name == APPROACH:
            return self._ready(state) if "approach noise" in state else None
        enough = len(_history(state)) >= _FEWEST_FINAL_STEPS
        return {**state, "done": np.array(True)} if enough else None

    def fit(self, state: Arrays) -> Fit | None:
        """The estimate, once the last step is in."""
        if not (state["done"] and (history := _history(state))):
            return None
        (mean, totals), coordinates = _averaged(history), _coordinates(state)
        count, wide = len(coordinates.scales), _WIDE * float(state["spread"])
        # An intercept is the linear predictor at zero, and its range is about the centres.
        shift = np.eye(len(mean))
        shift[:count, count:] = -coordinates.centres
        variances = np.r_[
            np.full(count, (2 * wide) ** 2), (wide / state["spans"]) ** 2 + mean[count:] ** 2
        ]
        prior = (shift * variances) @ shift.T * (1 if self._private else 1e6)
        return infer(
            totals,
            coordinates.matrix,
            mean,
            prior,
            state["spans"],
            has_dispersion=self._family.has_dispersion,
        )

    def coordinates(self, state: Arrays) -> Coordinates:
        """The latest coordinates. Their centres are the terms' means, weighted by information."""
        return _coordinates(state)

    def _size_of(self, state: Arrays, change: Floats) -> Floats:
        """How much each entry of a change in the model alters the linear predictor."""
        coordinates = _coordinates(state)
        intercepts, coefficients = np.split(change, [len(coordinates.scales)])
        sizes = np.r_[
            intercepts + coordinates.centres @ coefficients, coefficients * state["spans"]
        ]
        found: Floats = np.abs(sizes) / state["spread"]
        return found

    def _approached(
        self, state: Arrays, history: list[tuple[Floats, StepTotals]]
    ) -> dict[str, Array]:
        """Step by the latest score and the recent information, and perhaps whiten by that."""
        coordinates, count = _coordinates(state), int(state["approached"]) + 1
        totals = replace(_averaged(history)[1], score=history[-1][1].score)
        change = newton_step(totals, coordinates.matrix, least=noise_edge(totals))
        changes = {
            "model": state["model"] + self._limited(state, change),
            "approached": np.array(count),
        }
        if count in _WHITEN_AFTER:
            coordinates, history = whitened(coordinates, totals, float(state["information"])), []
        return _with_history(state, history) | changes | _stored("coordinates", coordinates)

    def _ready(self, state: Arrays) -> Arrays:
        """Settle the coordinates of the last steps."""
        coordinates, family = _coordinates(state), self._family
        each = _APPROACH_SHARE / _APPROACH_STEPS
        noise = float(state["approach noise"]) * math.sqrt(each / _FINAL_SHARE)
        dispersion = float(state["spread"]) ** 2 if family.has_dispersion else None
        coordinates = for_final_steps(coordinates, float(state["information"]), dispersion, noise)
        approached = {"approached": np.array(_APPROACH_STEPS)}
        return _with_history(state, []) | approached | _stored("coordinates", coordinates)

    def _limited(self, state: Arrays, change: Floats) -> Floats:
        """Shorten a step that would go beyond where the likelihood is roughly quadratic."""
        if self._family.is_linear:
            return change
        return change / max(float(self._size_of(state, change).max()) / _LONGEST_STEP, 1.0)


def _stored(prefix: str, value: Coordinates | StepTotals) -> dict[str, Array]:
    return {f"{prefix}.{name}": np.asarray(it) for name, it in asdict(value).items()}


def _under(prefix: str, state: Arrays) -> dict[str, Any]:
    """The fields that `_stored` wrote. An array of no dimensions was a number."""
    own = {k.removeprefix(f"{prefix}."): v for k, v in state.items() if k.startswith(f"{prefix}.")}
    return {name: it if it.ndim else float(it) for name, it in own.items()}


def _coordinates(state: Arrays) -> Coordinates:
    return Coordinates(**_under("coordinates", state))


def _history(state: Arrays) -> list[tuple[Floats, StepTotals]]:
    """The model and the totals of each step since the coordinates last changed."""
    count = sum(name.startswith("step model ") for name in state)
    return [
        (state[f"step model {n}"], StepTotals(**_under(f"step {n}", state))) for n in range(count)
    ]


def _with_history(state: Arrays, history: Sequence[tuple[Floats, StepTotals]]) -> dict[str, Array]:
    after = {name: array for name, array in state.items() if not name.startswith("step ")}
    for number, (model, totals) in enumerate(history):
        after |= {f"step model {number}": model} | _stored(f"step {number}", totals)
    return after


def _averaged(history: Sequence[tuple[Floats, StepTotals]]) -> tuple[Floats, StepTotals]:
    return np.mean([model for model, _ in history], axis=0), StepTotals.mean(
        [it for _, it in history]
    )
