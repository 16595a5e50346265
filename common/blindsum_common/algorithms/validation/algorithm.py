"""The job of kind `evaluate`: one sum of a model's scores, by kind of site and by group."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from blindsum_common.algorithms.base import Arrays, Findings, Saved, Step
from blindsum_common.algorithms.studies.base import StudyAlgorithm
from blindsum_common.algorithms.studies.grouping import ALL, Grouping
from blindsum_common.algorithms.validation import tables
from blindsum_common.algorithms.validation.figures import GroupFigures
from blindsum_common.algorithms.validation.histogram import Histogram
from blindsum_common.algorithms.validation.tables import EXTERNAL, HELD_OUT, MISSING, Group
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.arrays import Floats, Indices, Singles
from blindsum_common.metrics.estimates import scores_of
from blindsum_common.model.manifest import FlatModel
from blindsum_common.privacy.query import (
    Batch,
    Block,
    Outer,
    Parameters,
    Query,
    Segment,
    fixed,
    free_share,
)
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.text import listing

SCORES = "score histogram"
# Without DP: the number of rows, and of pairs of rows that are one person's.
_PAIRS = "pairs"
_SITES_SHOWN = 30
_POOLED = (
    f'Those figures pool two kinds of unit. Only the group "{EXTERNAL}" is an external validation.'
)


class _Stratum(NamedTuple):
    """The units that share a place in the sum."""

    role: str  # EXTERNAL or HELD_OUT.
    group: int  # The index of a label, or -1 for a missing one.


class Validation(StudyAlgorithm[EvaluateTask]):
    """Scores a model on all rows of the sites that did not train it, and the others' held-out ones.

    The sum is charged to both parts of every site's ledger, and padded to the size of both. So who
    is said to have trained decides only whether a site reads all of what it pays for, or less.
    """

    name = "evaluation"
    result_files = (tables.EVALUATION_FILE, tables.CALIBRATION_FILE)

    def queries(self) -> Sequence[Query]:
        privacy, (left, right) = self.job.privacy, self._histogram.shape
        scores = Segment(SCORES, len(self._strata) * left * right, l2_sensitivity=1.0)
        query = Query(
            SCORES,
            fixed(scores) if privacy.enabled else fixed(scores, Segment(_PAIRS, 2)),
            self._rows,
            budget_share=free_share(privacy),
            split="all",
            held_out_at=self._trainers,
            row_segments=fixed(scores),
            per_site=None if privacy.enabled else _with_pairs,
        )
        return [query]

    def start(self, model: FlatModel) -> Arrays:
        self.task.trained.tensors()  # Weights that do not fit are refused at submission.
        return {}

    def next(self, state: Arrays) -> Step | None:
        return None if state else Step(self.queries(), round=1)

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> tuple[Arrays, Findings]:
        (total, noise), sites = aggregate[SCORES], aggregate.survivors
        examples_each = 1.0
        if not self.job.privacy.enabled:  # One person's rows are taken to be worth one example.
            rows, pairs = aggregate[_PAIRS].values
            examples_each = max(rows, 1.0) / max(pairs, rows, 1.0)
        state = {
            "total": total,
            "terms": np.array([noise, examples_each]),
            "answered": np.array([self._answered(it, sites) for it in self._strata], np.uint8),
        }
        groups = self._groups(state)
        overall = {it.metric: it.estimate for it in groups[0].found.figures if not it.threshold}
        by_role = {
            role: [site for site in sites if self._role(site) == role]
            for role in (EXTERNAL, HELD_OUT)
        }
        idle = [] if self._held_out else by_role.pop(HELD_OUT)
        pooled = [_POOLED] if by_role[EXTERNAL] and by_role.get(HELD_OUT) else []
        lines = [*pooled, *self._sites_lines(by_role, idle), *tables.headlines(groups[1:])]
        summary = scores_of(overall).model_dump() | {
            "metrics_round": 1,
            "headlines": lines,
            "figures": {
                "model": self.task.model,
                "metrics_of": groups[0].units,
                "external_sites": by_role[EXTERNAL],
                "held_out_sites": by_role.get(HELD_OUT, []),
                "unscored_sites": idle,
            },
        }
        return state, Findings(ends_round=True, summary=summary, warnings=self._warnings(sites))

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        return tables.files(self._groups(self.restore(saved)))

    def methods(self, summary: Summary) -> str:
        external = "the sites that had not trained it"
        if self._trained_on_other_data(summary.sites):
            external = (
                f'the dataset "{self.job.dataset}", which had not trained it, at sites that '
                "included some whose other data had"
            )
        places = {
            "external_sites": f"all eligible rows of {external} ({{}})",
            "held_out_sites": f"the {self.task.trained.validation:.0%} of units that had been held "
            "out at random from training at the sites that had trained it ({})",
        }
        scored = [
            text.replace("({})", f"({', '.join(map(str, sites))})")
            for key, text in places.items()
            if isinstance(sites := summary.figures.get(key), list) and sites
        ]
        sentences = [
            f"The model of job {self.task.model} was evaluated, without refitting, on "
            f"{', and on '.join(scored) or 'no units'}.",
            "Rows without a usable outcome were left out.",
            "Sites contributed to one sum, a histogram of the model's scores, from which "
            "every figure was computed.",
        ]
        if (classes := len(self.task.trained.preprocessing.task.outcome.groups)) == 2:
            sentences.append(
                "The calibration slope is that of a logistic regression of the outcome on the "
                "predicted log odds, and the intercept is that with the slope fixed at 1. "
                "Proportions have Wilson score intervals, and the AUC has a score interval with "
                "DeLong's variance."
            )
        elif not classes:
            sentences.append(
                "Bias is the mean of prediction minus outcome, and the calibration slope is the "
                "least-squares slope of the outcome on the prediction."
            )
        covered = "sampling and privacy noise" if self.job.privacy.enabled else "sampling"
        sentences.append(
            f"Intervals are 95%, by the delta method unless stated, and cover {covered}, but not "
            "variation between sites."
        )
        if self.job.privacy.unit == "person":
            sentences.append("Each person had the same weight, shared equally among their rows.")
        return " ".join(sentences)

    @cached_property
    def _histogram(self) -> Histogram:
        model = self.task.trained.preprocessing
        return Histogram(model, self.task.thresholds, private=self.job.privacy.enabled)

    @cached_property
    def _tensors(self) -> dict[str, Singles]:
        return self.task.trained.tensors()

    @cached_property
    def _grouping(self) -> Grouping:
        return Grouping.of(self.task.by, self.task.schema_at("").columns, self.job.sites)

    @cached_property
    def _trainers(self) -> frozenset[str]:
        return self.task.trainers(self.job)

    @property
    def _held_out(self) -> bool:
        return not self.task.trained.why_none_held_out

    def _role(self, site: str) -> str:
        return HELD_OUT if site in self._trainers else EXTERNAL

    @cached_property
    def _strata(self) -> list[_Stratum]:
        labels = self._grouping.labels
        if self._grouping.by_site:
            return [_Stratum(self._role(site), place) for place, site in enumerate(labels)]
        roles = sorted({*map(self._role, self.job.sites or ["", *self._trainers])})
        groups = (
            [*range(len(labels))] if self._grouping.place is None else [*range(len(labels)), -1]
        )
        return [_Stratum(role, group) for role in roles for group in groups]

    def _rows(self, rows: Batch, given: Parameters) -> Sequence[Block]:
        left, right = self._histogram.vectors(self._tensors, rows)
        groups = np.array([stratum.group for stratum in self._strata])
        here = np.array([stratum.role == self._role(given.site) for stratum in self._strata])
        strata = here & (self._grouping.index(rows, given)[:, None] == groups)
        return [Outer((strata[:, :, None] * left[:, None, :]).reshape(len(left), -1), right)]

    def _answered(self, stratum: _Stratum, sites: Sequence[str]) -> bool:
        """Whether any of these sites could add to a stratum. Otherwise it holds only noise."""
        if stratum.role == HELD_OUT and not self._held_out:
            return False
        if self._grouping.by_site:
            return self._grouping.labels[stratum.group] in sites
        return stratum.role in map(self._role, sites)

    def _groups(self, state: Arrays) -> list[Group]:
        """All units first, then those of each kind of site, and then each group's."""
        totals = state["total"].reshape(len(self._strata), *self._histogram.shape)
        noise, examples_each = state["terms"].tolist()
        answered = [at for at, flag in enumerate(state["answered"]) if flag]

        def figures(role: str | None = None, group: int | None = None) -> GroupFigures:
            own = [
                at
                for at in answered
                if role in (None, self._strata[at].role) and group in (None, self._strata[at].group)
            ]
            total = totals[own].sum(axis=0)
            return self._histogram.figures(total, noise * len(own) ** 0.5, examples_each)

        roles = sorted({self._strata[at].role for at in answered})
        everyone = Group(ALL, " and ".join(roles), figures())
        groups = [everyone if roles else everyone.withheld(self.task.trained.why_none_held_out)]
        groups += [Group(it, it, figures(it) if roles[1:] else everyone.found) for it in roles]
        if self._grouping.by_site:
            for at, (role, group) in enumerate(self._strata):
                site = Group(self._label(group), role, figures(group=group))
                idle = self.task.trained.why_none_held_out if role == HELD_OUT else ""
                groups.append(site if at in answered else site.withheld(idle or "it sent nothing"))
        elif self.task.by:
            places = dict.fromkeys(stratum.group for stratum in self._strata)
            groups += [Group(self._label(it), everyone.units, figures(group=it)) for it in places]
            for role in roles if roles[1:] else []:
                groups += [
                    Group(f"{role}: {self._label(it)}", role, figures(role, it)) for it in places
                ]
        return groups

    def _label(self, group: int) -> str:
        if group < 0:
            return MISSING
        return tables.label_of(self.task.by or "", self._grouping.labels[group])

    def _sites_lines(self, by_role: Mapping[str, list[str]], idle: list[str]) -> list[str]:
        kinds = {
            "External sites, scored on all their rows": by_role[EXTERNAL],
            "Sites that trained, scored on their held-out units": by_role.get(HELD_OUT, []),
            "Sites that trained, and had nothing to score": idle,
        }
        return [f"{kind}: {listing(it, _SITES_SHOWN)}" for kind, it in kinds.items() if it]

    def _trained_on_other_data(self, sites: Sequence[str]) -> list[str]:
        return [] if self._trainers else sorted({*self.task.trained.sites}.intersection(sites))

    def _warnings(self, sites: Sequence[str]) -> dict[str, str]:
        trained, warnings = self.task.trained, {}
        if not self._held_out and self._trainers.intersection(sites):
            warnings["held out"] = (
                f"the sites that trained scored nothing: {trained.why_none_held_out}"
            )
        if both := self._trained_on_other_data(sites):
            warnings["dataset"] = (
                f"{listing(both, _SITES_SHOWN)} trained the model on the dataset "
                f'"{trained.dataset}", and scored all of "{self.job.dataset}". Any rows that are '
                "in both flatter it"
            )
        return warnings


def _with_pairs(total: Floats, persons: Indices, _: Parameters) -> Floats:
    return np.append(total, [persons.sum(), np.square(persons, dtype=np.float64).sum()])
