"""Survival as a job: curves by group with a log-rank test, and hazard ratios for any columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blindsum_common.algorithms.base import Arrays, Findings, Saved, Step
from blindsum_common.algorithms.regression.algorithm import ModelAlgorithm
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE, Coefficient
from blindsum_common.algorithms.regression.families import Family
from blindsum_common.algorithms.studies.grouping import Grouping
from blindsum_common.algorithms.survival.curves import (
    COUNTS,
    CURVES_FILE,
    SurvivalCounts,
    counts_query,
    curves_file,
    time_grid,
)
from blindsum_common.algorithms.survival.hazards import PiecewiseExponential
from blindsum_common.algorithms.survival.risk import RISK_FILE, RiskModel
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.survival.truncation import DRIFT, unfollowed_shares
from blindsum_common.model.manifest import Manifest
from blindsum_common.privacy.query import Query, free_share
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.settings.job import JobSettings

# Of the budget of a job that also has hazard ratios.
_CURVES_SHARE = 0.12
# Leaving out more than this share of the rows is worth a warning.
_MANY = 0.05


class Survival(ModelAlgorithm[SurvivalTask]):
    """The algorithm of a job of kind `survival`. Its curves travel in the model's first sum."""

    name = "survival"
    result_files = CURVES_FILE, ESTIMATES_FILE, RISK_FILE

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        super().__init__(job, manifest, digest)
        task = self.task
        self._groups = Grouping.of(task.by, task.columns, job.sites)
        self._grid = time_grid(task, private=job.privacy.enabled)
        share = free_share(job.privacy) * (_CURVES_SHARE if task.columns else 1.0)
        self._counts = counts_query(task, self._groups, self._grid, share)

    @property
    def rounds(self) -> int:
        return super().rounds if self.task.columns else 1

    def queries(self) -> Sequence[Query]:
        return [self._counts, *super().queries()] if self.task.columns else [self._counts]

    def next(self, state: Arrays) -> Step | None:
        if not state:
            return Step(self.queries()[:2], round=1)
        return super().next(state) if self.task.columns else None

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> tuple[Arrays, Findings]:
        warnings = {}
        if not state:
            total, noise = aggregate[COUNTS]
            state = {"curves": total, "curves noise": np.array(noise)}
            warnings["curves"] = self._left_out(state)
        if not self.task.columns:
            return state, Findings(ends_round=True, summary=self._summary(state), warnings=warnings)
        state, findings = super().update(state, step, aggregate)
        return state, replace(findings, warnings={**warnings, **findings.warnings})

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        state = self.restore(saved)
        counts = self._opened(state)
        curves = [counts.curve(group) for group in range(len(self._groups.labels))]
        files = {CURVES_FILE: curves_file(self._groups.labels, self._grid, curves)}
        if self.task.columns:
            files |= super().results(saved)
            if model := self._risk_model(state):
                files[RISK_FILE] = model.model_dump_json(indent=2).encode()
        return files

    def coefficients(self, state: Arrays) -> list[Coefficient]:
        """Under privacy, each error also allows for the events that were not followed."""
        found, fit = super().coefficients(state), self.fitting.fit(state)
        if fit is None or not self.job.privacy.enabled:
            return found
        lost = unfollowed_shares(self.terms, fit, self.fitting.coordinates(state), state["knots"])
        return [
            replace(it, std_error=math.hypot(it.std_error, DRIFT * share * it.value))
            for it, share in zip(found, lost.tolist(), strict=True)
        ]

    def methods(self, summary: Summary) -> str:
        task = self.task
        sentences = [
            f"Survival was estimated by the Kaplan-Meier method on a grid of {len(self._grid) - 1} "
            f"intervals of {task.time.column}, with follow-up censored at {task.time.max:g}. The "
            f"event was {task.event.column} = {' or '.join(map(str, task.event.values))}. "
            "Pointwise intervals are Greenwood's, on the log-log scale"
            + (", widened for the privacy noise." if self.job.privacy.enabled else ".")
        ]
        if self.job.privacy.enabled:
            sentences.append("Noisy curves were made monotone by isotonic regression.")
        if task.by:
            noise = ", with the noise in its variance" if self.job.privacy.enabled else ""
            sentences.append(f"Groups by {task.by} were compared by the log-rank test{noise}.")
        if task.columns:
            sentences.append(
                f"Hazard ratios for {', '.join(task.columns)} are from one proportional hazards "
                f"model with a piecewise constant baseline. {self.fitting_methods()}"
            )
        return " ".join(sentences)

    def _opened(self, state: Arrays) -> SurvivalCounts:
        return SurvivalCounts(
            state["curves"], float(state["curves noise"]), len(self._groups.labels)
        )

    def _left_out(self, state: Arrays) -> str:
        counts = self._opened(state)
        rows = max(float(counts.counts.sum()), 0) + counts.unusable
        if counts.unusable - 4 * counts.noise <= _MANY * rows + 1e-6:
            return ""
        return (
            f"{min(counts.unusable / rows, 1):.0%} of the rows are in no curve, since they have no "
            "usable time, event or group. `blindsum client check DIR --job JOB` shows each site "
            "its own values"
        )

    def _summary(self, state: Arrays) -> dict[str, Any]:
        if self.task.columns and not state["done"]:
            return super()._summary(state)
        counts, lines, withheld = self._opened(state), [], {}
        for group, label in enumerate(self._groups.labels):
            curve = counts.curve(group)
            if last := len(curve.survival):
                figures = curve.survival[-1], curve.low[-1], curve.high[-1]
                time = self._grid[last - 1]
                lines.append(
                    "{}: survival at {:g} is {:.3f} ({:.3f} to {:.3f})".format(
                        label, time, *figures
                    )
                )
            else:
                why = "too few rows to tell from none" if counts.noise else "no usable rows"
                withheld[f"curve of {label}"] = why
                lines.append(f"{label}: not estimable: {why}")
        found: dict[str, Any] = {}
        if test := counts.log_rank():
            found["log_rank"] = dict(zip(("chi2", "df", "p"), test, strict=True))
            lines.append("Log-rank test: chi-squared {:.4g} on {} df, p = {:.3g}".format(*test))
        elif self.task.by:
            withheld["log-rank test"] = "fewer than two groups have enough rows and events"
            lines.append(f"Log-rank test: not estimable: {withheld['log-rank test']}")
        model = super()._summary(state) if self.task.columns else {"headlines": [], "figures": {}}
        found["not_estimable"] = withheld | model["figures"].get("not_estimable", {})
        return {"headlines": lines + model["headlines"], "figures": model["figures"] | found}

    def _risk_model(self, state: Arrays) -> RiskModel | None:
        """The model, unless some column has no coefficient that is estimable."""
        fit, found, terms = self.fitting.fit(state), self.coefficients(state), self.terms
        unknown = np.array([bool(it.problem) for it in found])
        if fit is None:
            return None
        estimated = {term.place for term, lost in zip(terms.list, unknown, strict=True) if not lost}
        if estimated != {term.place for term in terms.list}:
            return None
        # The baseline is that of the rows outside the categories that have no coefficient.
        centres = np.where(unknown, 0.0, self.fitting.coordinates(state).centres)
        intercepts, scaled = np.split(fit.model, [len(fit.model) - len(terms)])
        knots = state["knots"][: len(intercepts) + 1]
        hazards = np.exp(intercepts + centres @ scaled) * np.diff(knots)
        names = [term.name for term in terms.list]
        return RiskModel(
            task=self.task,
            data=self.job.data,
            coefficients={it.term: None if it.problem else it.value for it in found},
            centres=dict(zip(names, (centres * terms.units + terms.origins).tolist(), strict=True)),
            times=(knots * self.task.time.max).tolist(),
            cumulative_hazards=[0.0, *np.cumsum(hazards).tolist()],
        )

    def _share_for_model(self) -> float:
        return 1 - _CURVES_SHARE

    def _family(self) -> Family:
        return PiecewiseExponential(self.task, private=self.job.privacy.enabled)
