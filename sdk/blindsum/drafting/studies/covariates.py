"""Choosing the covariates of a regression or a survival model, where nobody has named them."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from blindsum.drafting.columns.relations import Cells, gives_away, read_column
from blindsum.drafting.entries import ColumnDescription, ExcludedColumn
from blindsum.drafting.studies.outcomes import percent
from blindsum_client.datasets.identifiers import name_words
from blindsum_common.algorithms.regression.terms import MOST_TERMS
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import listing

# Every term adds to the noise of all the others, so a draft stays well below the job's limit.
# Hazard ratios bear fewer, since all that is known of them comes from the rows with an event.
_MOST_IN_REGRESSION, _MOST_IN_SURVIVAL, _MOST_OF_A_COLUMN = 20, 12, 10
# The share of rows that covariates may cost, by their missing values, without being asked for.
_MOST_LOST = 0.1
# A category settles the outcome if the other class is so much rarer in it than overall, although
# at least so many of its rows would be expected to have that class.
_SEPARATION, _LEAST_EXPECTED = 0.01, 10
_OUTCOME_NAME = re.compile(
    r"(^| )(dead|death|died|deceased|mortality|surviv|censor|cnsr|follow ?up|fu ?time|vital status"
    r"|outcome|time to |relapse|recurrence|progression|(os|pfs|dfs|rfs|efs)( |$))"
)
_GIVES_AWAY = "gives the outcome away"


class Covariates:
    """Takes the columns that were asked for, and then in their order the others that fit."""

    def __init__(self, outcomes: Sequence[ColumnDescription], cells: Cells | None) -> None:
        """The `outcomes` are a target, or a time and an event. A dictionary has no `cells`."""
        self._cells = cells
        self._is_survival = len(outcomes) > 1
        self._outcomes = [(it, self._read(it)) for it in outcomes]
        outcome_values = np.column_stack([values for _, values in self._outcomes])
        self._has_outcome: Array = np.asarray(~np.isnan(outcome_values).any(axis=1))
        self._complete = self._has_outcome
        self._design = np.empty((len(self._complete), 0))
        self._terms = 0
        self.warnings: list[str] = []

    def choose(
        self, entries: Sequence[ColumnDescription | ExcludedColumn], asked: Collection[str]
    ) -> list[ColumnDescription | ExcludedColumn]:
        """Return each entry, or the reason why it is left out."""
        reasons = {}
        usable = [entry for entry in entries if isinstance(entry, ColumnDescription)]
        for entry in usable:
            if not _terms_of(entry):
                reasons[entry.name] = "one category, and so no term"
            elif entry.name in asked:
                if flaw := self._flaw(entry, self._read(entry)):
                    self.warnings.append(f"Warning: check {quoted(entry.name)}: {flaw}.")
                self._add(entry)
        if self._terms > MOST_TERMS:
            widest = sorted((it for it in usable if it.name in asked), key=_terms_of, reverse=True)
            raise InputError(
                f"These columns give {self._terms:,} terms, over the limit of {MOST_TERMS}: "
                f"{listing([f'{quoted(it.name)} ({_terms_of(it)})' for it in widest], 5)}. "
                "Name fewer in --features."
            )
        fewest_rows = (1 - _MOST_LOST) * self._complete.sum()
        for entry in usable:
            if entry.name not in asked and entry.name not in reasons:
                if reason := self._objection(entry, fewest_rows):
                    reasons[entry.name] = reason
                else:
                    self._add(entry)
        self.warnings += self._rows_lost([it for it in usable if it.name not in reasons])
        return [
            ExcludedColumn(it.name, reasons[it.name]) if it.name in reasons else it
            for it in entries
        ]

    def _read(self, entry: ColumnDescription) -> Floats:
        return read_column(entry, *self._cells[entry.name]) if self._cells else np.empty(0)

    def _add(self, entry: ColumnDescription) -> None:
        values = self._read(entry)
        self._terms += _terms_of(entry)
        self._complete = self._complete & ~np.isnan(values)
        if self._terms <= MOST_TERMS:
            self._design = np.hstack([self._design, _design(entry, values)])

    def _objection(self, entry: ColumnDescription, fewest_rows: float) -> str:
        """Say why a column should not be a covariate unasked, or return ""."""
        if self._is_survival and _OUTCOME_NAME.search(name_words(entry.name)):
            return "named like an outcome"
        if _terms_of(entry) > _MOST_OF_A_COLUMN:
            return f"over {_MOST_OF_A_COLUMN} terms; merge its categories"
        most = _MOST_IN_SURVIVAL if self._is_survival else _MOST_IN_REGRESSION
        if self._terms + _terms_of(entry) > most:
            return f"the draft stops at {most} terms; choose with --features"
        values = self._read(entry)
        if flaw := self._flaw(entry, values):
            return flaw
        if (self._complete & ~np.isnan(values)).sum() < fewest_rows:
            return "often missing, and a row needs every covariate"
        return ""

    def _flaw(self, entry: ColumnDescription, values: Floats) -> str:
        """Say what the sample shows to be wrong with a covariate, or return ""."""
        own = values[self._has_outcome]
        for outcome, results in self._outcomes:
            results = results[self._has_outcome]
            if gives_away(entry, own, outcome, results):
                return _GIVES_AWAY
            if not (outcome.bounds or entry.bounds) and _separates(own, results):
                return f"a category {_GIVES_AWAY}"
        rows = self._complete & ~np.isnan(values)
        before, added = self._design[rows], _design(entry, values[rows])
        if len(added) > 3 * (before.shape[1] + added.shape[1]):
            if not (varying := np.ptp(added, axis=0) > 0).any():
                return "constant in the rows that are used"
            if _rank(np.hstack([before, added])) < _rank(before) + _rank(added[:, varying]):
                return "collinear with other covariates"
        return ""

    def _rows_lost(self, kept: Sequence[ColumnDescription]) -> list[str]:
        if self._complete.all():
            return []
        entries = [*kept, *(it for it, _ in self._outcomes)]
        lacking = {it.name: float(np.isnan(self._read(it)).mean()) for it in entries}
        worst = sorted((name for name in lacking if lacking[name]), key=lambda it: -lacking[it])
        lost = 1 - float(self._complete.mean())
        return [
            f"{'Warning: a' if lost > _MOST_LOST else 'A'} row needs the outcome and every "
            f"covariate, so the model would leave out {percent(lost)} of the sample. No usable "
            f"value: {listing([f'{quoted(it)} in {percent(lacking[it])}' for it in worst], 5)}."
        ]


def _terms_of(entry: ColumnDescription) -> int:
    return 1 if entry.bounds else len(entry.categories) - 1


def _design(entry: ColumnDescription, values: Floats) -> Floats:
    """Return a column's terms, in the range from 0 to 1 unless the value is missing."""
    if entry.bounds:
        return (values[:, None] - entry.bounds[0]) / (entry.bounds[1] - entry.bounds[0])
    return np.asarray(values[:, None] == np.arange(1, len(entry.categories)), np.float64)


def _rank(design: Floats) -> int:
    """Return the number of terms that are independent of each other and of an intercept."""
    varying = design[:, np.ptp(design, axis=0) > 0]
    if not varying.shape[1]:
        return 0
    return int(np.linalg.matrix_rank(np.atleast_2d(np.corrcoef(varying.T)), 1e-4, hermitian=True))


def _separates(categories: Floats, outcome: Floats) -> bool:
    """Whether some category, such as a cause of death, all but rules out one of two classes."""
    known = ~np.isnan(categories)
    for is_class in (outcome == 0, outcome == 1) if known.any() else ():
        indices = categories[known].astype(np.int64)
        expected = np.bincount(indices) * is_class.mean()
        seen = np.bincount(indices, is_class[known])
        if ((expected >= _LEAST_EXPECTED) & (seen <= _SEPARATION * expected)).any():
            return True
    return False
