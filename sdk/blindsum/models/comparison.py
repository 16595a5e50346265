"""Comparing finished table jobs by their stored validation scores, which costs no budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from blindsum.models.trained import SIMULATOR, Remote, trained_job, training_history
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.metrics import higher_is_better
from blindsum_common.metrics.estimates import Z
from blindsum_common.results.summary import Scores, Summary, epsilon_text
from blindsum_common.settings.columns import match_key
from blindsum_common.settings.data import with_data
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.expressions.program import Expression, Program
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import aligned, listing

MOST_JOBS = 50
FLATTERY = (
    "Choosing by these scores flatters the winner: its score is partly luck with these units and "
    'this noise. Report its score from a job of kind "evaluate", at sites that did not train.'
)


class Candidate(NamedTuple):
    """One of the jobs that are compared, under the name by which it was given."""

    reference: str
    job: Job
    summary: Summary

    @property
    def task(self) -> TableTask:
        return cast(TableTask, self.job.task)

    @property
    def model(self) -> str:
        hidden = "x".join(map(str, self.task.hidden))
        return f"mlp {hidden}" if self.task.model == "mlp" else self.task.model

    def deviation(self, metric: str) -> float:
        """The standard deviation of a score, from sampling and noise together."""
        low, high = self.summary.metrics_interval.get(metric, (-math.inf, math.inf))
        return (high - low) / (2 * Z)


@dataclass(frozen=True)
class Lead:
    """How far the best job is ahead of another, with 95% margins."""

    over: str
    difference: float
    noise_margin: float
    # With sampling too, as if the jobs' units were independent. They are not, so this is cautious.
    margin: float

    @property
    def clear_of_noise(self) -> bool:
        return self.difference > self.noise_margin

    @property
    def clear(self) -> bool:
        return self.clear_of_noise and self.difference > self.margin

    def text(self) -> str:
        head = f"  {self.difference:.3g} ahead of {self.over}: "
        if self.clear:
            return head + f"clear of both privacy noise and sampling (+/- {self.margin:.2g})."
        if not self.clear_of_noise:
            return head + f"not clear of the privacy noise (+/- {self.noise_margin:.2g})."
        return head + (
            f"clear of the privacy noise (+/- {self.noise_margin:.2g}), but it may be chance which "
            f"units were held out (at most +/- {self.margin:.2g})."
        )


@dataclass(frozen=True)
class Comparison:
    """Some jobs' scores. There is a `best` only if they have the same held-out units."""

    candidates: Sequence[Candidate]
    metric: str
    differences: list[str]  # Why the jobs cannot be compared.
    notes: list[str]
    best: str | None = None
    leads: Sequence[Lead] = ()

    @classmethod
    def of(cls, candidates: Sequence[Candidate], metric: str | None = None) -> Self:
        """Rank by `metric`, or else by AUC, accuracy or RMSE, whichever the jobs have."""
        first = candidates[0]
        if metric not in (None, *first.task.metric_names):
            raise InputError(f"--metric should be one of: {', '.join(first.task.metric_names)}.")
        metric = metric or first.task.metric_names[-1]
        differences, notes = _differences(candidates), _notes(candidates, metric)
        scores = {
            it.reference: value * (1 if higher_is_better(it.job, metric) else -1)
            for it in candidates
            if (value := it.summary.metrics.get(metric)) is not None
            and _is_final(it.summary)
            and not _saw_held_out(it)
        }
        if differences or len(scores) < 2:
            return cls(candidates, metric, differences, notes)
        ranked = (it for it in candidates if it.reference in scores)
        best, *others = sorted(ranked, key=lambda it: -scores[it.reference])
        leads = [
            Lead(
                other.reference,
                scores[best.reference] - scores[other.reference],
                Z * math.hypot(*(it.summary.metrics_noise.get(metric, 0) for it in (best, other))),
                Z * math.hypot(best.deviation(metric), other.deviation(metric)),
            )
            for other in others
        ]
        return cls(candidates, metric, [], [*notes, FLATTERY], best.reference, leads)

    def as_json(self) -> dict[str, Any]:
        """Return the comparison as plain values that `json` can write."""
        shown = {"id", "name", "epsilon", *Scores.model_fields}
        return {
            "jobs": [
                {"job": it.reference, "model": it.model, **it.summary.model_dump(include=shown)}
                for it in self.candidates
            ],
            "comparable": not self.differences,
            "differences": self.differences,
            "metric": self.metric,
            "best": self.best,
            "leads": [
                vars(it) | {"clear_of_noise": it.clear_of_noise, "clear": it.clear}
                for it in self.leads
            ],
            "notes": self.notes,
        }

    def lines(self) -> list[str]:
        """Return the comparison as text for a terminal."""
        names = [*dict.fromkeys(name for it in self.candidates for name in it.summary.metrics)]
        rows = [["job", "model", *names, "epsilon"]]
        for it in self.candidates:
            summary = it.summary
            scores = [summary.score_text(name) if name in summary.metrics else "" for name in names]
            epsilon = "no DP" if summary.epsilon is None else epsilon_text(summary.epsilon)
            rows.append([it.reference, it.model, *scores, epsilon])
        if self.differences:
            verdict = ["These jobs were not scored on the same units, so none is called best."]
            verdict += [f"  {difference}" for difference in self.differences]
        elif self.best:
            verdict = [f"Best by {self.metric}: {self.best}", *(it.text() for it in self.leads)]
        else:
            verdict = [
                f"Fewer than two jobs can be ranked by {self.metric}, so none is called best."
            ]
        return [*aligned(rows), "", *verdict, *self.notes]


def compare(
    references: Sequence[str], remote: Remote | None = None, metric: str | None = None
) -> Comparison:
    """Compare the jobs that these ids or results folders name."""
    if not 2 <= len(references) <= MOST_JOBS:
        raise InputError(f"Name from 2 to {MOST_JOBS} jobs to compare.")
    candidates = [Candidate(it, *trained_job(it, Path(), remote)) for it in references]
    if len({it.summary.id for it in candidates}) < len(candidates):
        raise InputError("One job is named twice. Name each once.")
    return Comparison.of(candidates, metric)


def _is_final(summary: Summary) -> bool:
    return summary.metrics_round == summary.rounds


def _definitions(candidate: Candidate) -> list[Expression]:
    """The job's filter, after the derivations on which that or its target depends."""
    program = Program.of(with_data(candidate.task, candidate.job.data))
    needed = program.only([candidate.task.target], where=True)
    return [*(it for _, it in sorted(needed.derived.items())), *filter(None, [needed.where])]


def _null_codes(candidate: Candidate) -> str:
    """The `missing` codes that those expressions read as NULL, which change who passes."""
    named = {key for it in _definitions(candidate) for key in it.names}
    codes = (
        f"{cell_key(name)} {sorted(map(match_key, column.missing))}"
        for name, column in candidate.task.columns.items()
        if column.missing and cell_key(name) in named
    )
    return ", ".join(sorted(codes)) or "none"


def _saw_held_out(candidate: Candidate) -> bool:
    """Whether a model that the job started from was trained on units that the job held out."""
    *earlier, own = training_history(candidate.job, candidate.summary)
    return any(
        it.dataset == own.dataset
        and not {*it.sites}.isdisjoint(own.sites)
        and (it.validation < own.validation or it.split != own.split)
        for it in earlier
    )


def _target(candidate: Candidate) -> str:
    outcome = candidate.task.outcome
    values = outcome.groups or "from {:g} to {:g}".format(*outcome.bounds)
    missing = f" without {outcome.missing}" if outcome.missing else ""
    return f"{candidate.task.target} {values}{missing}"


def _split(candidate: Candidate) -> str:
    if not candidate.summary.holds_out_by_coins:
        return f"one of its own, as {candidate.summary.id} is from an earlier release"
    return "a simulation's" if candidate.summary.submitter == SIMULATOR else "the sites' own"


_FILTER = "row filter or derived target"
_MUST_AGREE: dict[str, Callable[[Candidate], str]] = {
    "dataset": lambda it: it.job.dataset,
    "sites": lambda it: ", ".join(sorted(it.summary.sites)),
    "target": _target,
    _FILTER: lambda it: "; ".join(f"{e.key} = {e.text}" for e in _definitions(it)) or "none",
    "missing codes behind the row filter or the target": _null_codes,
    "validation share": lambda it: str(it.job.training.validation),
    "split": _split,
    "unit that scores are averaged over": lambda it: (
        it.job.privacy.unit if it.job.privacy.unit in ("person", "site") else "row"
    ),
}


def _differences(candidates: Sequence[Candidate]) -> list[str]:
    found = []
    for what, describe in _MUST_AGREE.items():
        jobs: dict[object, list[Candidate]] = {}
        for it in candidates:
            meaning = (
                tuple(e.meaning for e in _definitions(it)) if what == _FILTER else describe(it)
            )
            jobs.setdefault(meaning, []).append(it)
        if len(jobs) > 1:
            each = (
                f"{describe(these[0])[:300]} ({listing([it.reference for it in these], 5)})"
                for these in jobs.values()
            )
            found.append(f"They differ in {what}: {'; '.join(each)}.")
    return found


def _notes(candidates: Sequence[Candidate], metric: str) -> list[str]:
    notes = []
    for candidate in candidates:
        reference, job, summary = candidate
        if not job.training.validation:
            notes.append(f"{reference} has no scores: it was trained with validation = 0.")
        elif not _is_final(summary):
            notes.append(f"{reference} is not ranked: it ended before its last model was scored.")
        elif _saw_held_out(candidate):
            notes.append(
                f"{reference} is not ranked: it started from a model that was trained on some of "
                "its held-out units."
            )
        elif why := summary.metrics_withheld.get(metric):
            notes.append(f"{reference} is not ranked, and its {metric} is withheld: {why}.")
    if all(it.summary.submitter == SIMULATOR for it in candidates):
        notes.append(
            "Simulations hold out the same units only if their sites had the same files, or the "
            "same --data, --split and seed."
        )
    return notes
