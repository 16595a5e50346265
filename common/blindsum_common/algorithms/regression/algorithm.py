"""Regression as a job: logistic, linear or Poisson, with intervals and p-values."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from blindsum_common.algorithms.base import (
    Arrays,
    BudgetSpentError,
    Findings,
    Saved,
    Step,
    TooFewSitesError,
)
from blindsum_common.algorithms.regression.estimates import (
    ESTIMATES_FILE,
    Coefficient,
    coefficients,
    estimates_file,
)
from blindsum_common.algorithms.regression.families import Family, Linear, Logistic, Poisson
from blindsum_common.algorithms.regression.fitting import LOST_STEPS, Fitting
from blindsum_common.algorithms.regression.task import ModelTask, RegressionTask
from blindsum_common.algorithms.studies.base import StudyAlgorithm
from blindsum_common.algorithms.studies.grouping import SITE, Grouping
from blindsum_common.model.manifest import Manifest
from blindsum_common.privacy.query import Query, free_share
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.settings.job import JobSettings

ModelTaskT = TypeVar("ModelTaskT", bound=ModelTask)
_MOST_HEADLINES = 30


class ModelAlgorithm(StudyAlgorithm[ModelTaskT]):
    """Fits a family's model, one sum in each round, and reports its coefficients."""

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        super().__init__(job, manifest, digest)
        self.terms = self.task.terms
        self.family = self._family()
        share = free_share(job.privacy) * self._share_for_model()
        self.fitting = Fitting(self.terms, self.family, share, private=job.privacy.enabled)

    @property
    def rounds(self) -> int:
        return self.fitting.sums

    def queries(self) -> Sequence[Query]:
        return [*self.fitting.queries.values()]

    def next(self, state: Arrays) -> Step | None:
        return self.fitting.next(state) if state else Step([self.fitting.first_query()], round=1)

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> tuple[Arrays, Findings]:
        warnings = {}
        if step.round == 1:
            begun, moments = self.fitting.begin(aggregate)
            counts = [moments.rows, moments.left_out, moments.noise]
            problem = np.frombuffer(moments.start.problem.encode(), np.uint8)
            state = {**state, **begun, "counts": np.array(counts), "problem": problem}
            warnings["data"] = moments.warning
        else:
            state = self.fitting.update(state, step, aggregate)
        return state, Findings(ends_round=True, summary=self._summary(state), warnings=warnings)

    def without(self, state: Arrays, step: Step, why: TooFewSitesError) -> tuple[Arrays, Findings]:
        """If sums have failed after they were paid for, make do with fewer steps."""
        if (
            isinstance(why, BudgetSpentError)
            and state
            and (after := self.fitting.without(state, step))
        ):
            return after, Findings(summary=self._summary(after), warnings={"steps": LOST_STEPS})
        return super().without(state, step, why)

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        if not (found := self.coefficients(self.restore(saved))):
            return {}
        return {ESTIMATES_FILE: estimates_file(found, ratios=bool(self.family.ratio))}

    def coefficients(self, state: Arrays) -> list[Coefficient]:
        """Each intercept and term, once the fit is done."""
        intercepts = self._intercept_names()
        if problem := state["problem"].tobytes().decode():
            names = [*intercepts, *(term.name for term in self.terms.list)]
            return [Coefficient(name, problem=problem) for name in names]
        if (fit := self.fitting.fit(state)) is None:
            return []
        private, linear = self.job.privacy.enabled, self.family.is_linear
        return coefficients(fit, self.terms, intercepts, private=private, linear=linear)

    def fitting_methods(self) -> str:
        """Some sentences on how the model was fitted, which any family shares."""
        columns = self.terms.columns
        references = [
            f"{name} = {[*columns[name].groups][index]}"
            for name, index in self.terms.references.items()
        ]
        sentences = [
            "Rows that lacked any of its values were left out, and numbers were clipped to bounds "
            "that were fixed in advance."
        ]
        if references:
            sentences.append(f"The reference categories were {', '.join(references)}.")
        if not self.job.privacy.enabled:
            sentences.append(
                "The likelihood was maximised by Newton's method on sums over the sites. Intervals "
                "and p-values are Wald's, from the sandwich estimator."
            )
            return " ".join(sentences)
        sentences.append(
            "The model was fitted by Newton's method on noisy sums over the sites, with rows of "
            "unusual covariates weighted down so that each score was bounded (Avella-Medina, "
            "Bradshaw and Loh 2023). Intervals and p-values are Wald's, from a sandwich estimator "
            "that includes the privacy noise."
        )
        if self.job.privacy.unit == "person":
            sentences.append("Each person counted once, by the mean of their rows.")
        return " ".join(sentences)

    def _summary(self, state: Arrays) -> dict[str, Any]:
        rows, left_out, noise = state["counts"].tolist()
        about = "about " if noise else ""
        units = "persons" if self.job.privacy.unit == "person" else "rows"
        found, rows, left_out = (
            self.coefficients(state),
            max(round(rows), 0),
            max(round(left_out), 0),
        )
        head = f"{self.family.method.capitalize()} on {about}{rows:,} complete {units}"
        if left_out > 2 * noise:
            head += f"; {about}{left_out:,} left out"
        lines = [it.text(self.family.ratio) for it in found[len(self._intercept_names()) :]]
        figures = {
            "rows": rows,
            "rows_left_out": left_out,
            "ratio": self.family.ratio,
            "not_estimable": {it.term: it.problem for it in found if it.problem},
        }
        return {
            "headlines": [head, *(f"  {it}" for it in lines[:_MOST_HEADLINES])],
            "figures": figures,
        }

    def _share_for_model(self) -> float:
        return 1.0

    def _intercept_names(self) -> list[str]:
        """The names of the intercepts, if they are reported."""
        return []

    @abstractmethod
    def _family(self) -> Family: ...


class Regression(ModelAlgorithm[RegressionTask]):
    """The algorithm of a job of kind `regression`."""

    name = "regression"
    result_files = (ESTIMATES_FILE,)

    def methods(self, summary: Summary) -> str:
        task = self.task
        outcome = f"{task.target} = {[*task.outcome.groups][1]}" if task.classes else task.target
        intercepts = ", with an intercept for each site" if task.site_intercepts else ""
        head = f"We fitted a {self.family.method} of {outcome} on {', '.join(task.columns)}"
        return f"{head}{intercepts}. {self.fitting_methods()}"

    def _strata(self) -> Grouping:
        return Grouping.of(SITE if self.task.site_intercepts else None, {}, self.job.sites)

    def _intercept_names(self) -> list[str]:
        if not self.task.site_intercepts:
            return ["(intercept)"]
        return [f"(intercept at {site})" for site in self._strata().labels]

    def _family(self) -> Family:
        if self.task.classes:
            return Logistic(self._strata())
        kind = Poisson if self.task.family == "poisson" else Linear
        return kind(self._strata(), *self.task.outcome.bounds)
