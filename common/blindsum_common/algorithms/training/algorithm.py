"""Federated training: statistics and skew first, then rounds of updates and evaluations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from blindsum_common.algorithms.base import (
    Algorithm,
    BudgetSpentError,
    Findings,
    Saved,
    Snapshot,
    Step,
    TooFewSitesError,
)
from blindsum_common.algorithms.training import monitor
from blindsum_common.algorithms.training.combining import table_statistics
from blindsum_common.algorithms.training.queries import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    SCORES,
    STATISTICS,
    TRAINING,
    evaluation_rounds,
    training_queries,
)
from blindsum_common.algorithms.training.results import MODEL_FILES, model_files
from blindsum_common.algorithms.training.screening import Finding, screen
from blindsum_common.algorithms.training.selection import with_score
from blindsum_common.algorithms.training.skew import assess
from blindsum_common.algorithms.training.state import Progress, TrainingState, TrainingStep
from blindsum_common.algorithms.training.update import server_update
from blindsum_common.arrays import Array
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import BlindsumError
from blindsum_common.metrics import Scorecard, higher_is_better, scores_of
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.privacy.query import Query
from blindsum_common.secagg import layout
from blindsum_common.secagg.aggregate import Aggregate, NoisyTotal
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.statistics import with_faults
from blindsum_common.tasks.start import Start
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import count_of


class FederatedTraining(Algorithm[TrainingState]):
    """FedSGD, FedAvg and FedProx, with any server optimiser, robust rule and compression."""

    result_files = MODEL_FILES

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        super().__init__(job, manifest, digest)
        self.compressor = compressor_for(job, manifest, digest)
        self._queries = {query.name: query for query in training_queries(job, self.compressor)}

    @property
    def name(self) -> str:
        return self.job.training.algorithm

    @property
    def rounds(self) -> int:
        return self.job.training.rounds if self.job.trains else 0

    def queries(self) -> Sequence[Query]:
        return [*self._queries.values()]

    def start(self, model: FlatModel) -> TrainingState:
        return TrainingState(Progress(clip=self.job.privacy.clip or 0.0), model)

    def next(self, state: TrainingState) -> Step | None:
        progress = state.progress
        if not progress.round and (step := self._preparation(state)):
            return step
        if state.progress.due:
            inputs = self._inputs(state) | {"model": state.result().data}
            query = self._queries[state.progress.due]
            return Step(
                [query], progress.round, inputs, state.patches, suspended=progress.suspended
            )
        if state.progress.stopped or progress.round >= self.rounds:
            return None
        round = progress.round + 1
        # The draw follows from the state, so a restart repeats it.
        random = np.random.default_rng([self.job.seed, round])
        codec = self.compressor.codec(state.model, state.codec_memory, round, random)
        return TrainingStep(
            [self._queries[TRAINING]],
            round,
            {**self._inputs(state), "model": state.model.data, **codec.inputs},
            state.patches,
            progress.clip,
            progress.least_ranges,
            progress.suspended,
            codec=codec,
            random=random,
        )

    def update(
        self, state: TrainingState, step: Step, aggregate: Aggregate
    ) -> tuple[TrainingState, Findings]:
        if isinstance(step, TrainingStep):
            return self._trained(state, step, aggregate)
        if step.round:
            return self._evaluated(state, step.queries[0], aggregate)
        return self._prepared(state, {query.name for query in step.queries}, aggregate)

    def without(
        self, state: TrainingState, step: Step, why: TooFewSitesError
    ) -> tuple[TrainingState, Findings]:
        """An evaluation can be done without, and a spent budget ends training with its model."""
        if state.progress.due:
            after = replace(state, progress=state.progress.but(due=""), in_round=False)
            return after, Findings(ends_round=state.in_round)
        if isinstance(why, BudgetSpentError) and state.progress.round:
            return self._stopped(state, str(why)), Findings()
        raise why

    def conclusion(self, state: TrainingState) -> str:
        progress = state.progress
        notes = [f"stopped early: {state.progress.stopped}"] if state.progress.stopped else []
        if progress.skipped:
            notes.append(
                f"{count_of(progress.skipped, 'round')} skipped, since too few groups opened"
            )
            if progress.skipped == progress.round:
                raise BlindsumError(f"nothing was learnt: {notes[-1]}")
        if self.job.training.validation and state.metrics_round != progress.round:
            notes.append("too few sites could evaluate the last round")
        return "; ".join(notes)

    def save(self, state: TrainingState) -> Snapshot:
        return state.snapshot()

    def restore(self, saved: Saved) -> TrainingState:
        state, task = TrainingState.from_snapshot(saved.latest, self.manifest), self.job.task
        statistics = state.statistics
        if isinstance(task, TableTask) and statistics is not None:
            statistics = np.concatenate([statistics[:1], with_faults(task, statistics[1:])])
        state = replace(
            state,
            statistics=statistics,
            frozen=saved.frozen,
            assessed=saved.summary.assessment is not None,
            in_round=state.progress.round > saved.summary.rounds,
            metrics_round=saved.summary.metrics_round,
            peak_round=saved.summary.kept_round,
        )
        return self._with_patience(state)

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        return model_files(self.job, self.manifest, saved)

    def _preparation(self, state: TrainingState) -> Step | None:
        """The next sum that comes before training. Statistics can show that training is futile."""
        ruins = [finding.text for finding in self._screened(state) if finding.ruins]
        if ruins and self.job.trains:
            raise BlindsumError(f"stopped before training: {'; '.join(ruins)}")
        if state.histograms is not None and not state.assessed:
            inputs = {HISTOGRAMS: state.histograms[2:]}
            return Step([self._queries[DISTANCES]], 0, inputs)
        wanted = {STATISTICS: state.statistics is None, HISTOGRAMS: not state.assessed}
        queries = [query for name, query in self._queries.items() if wanted.get(name)]
        if not self.job.trains:  # Its budget has room to repeat one query, and not two.
            queries = queries[:1]
        return Step(queries, 0) if queries else None

    def _prepared(
        self, state: TrainingState, names: set[str], aggregate: Aggregate
    ) -> tuple[TrainingState, Findings]:
        if state.histograms is not None:
            noise, sites = state.histograms[:2].tolist()
            counts = NoisyTotal(state.histograms[2:], noise)
            found = assess(self.job, counts, round(sites), aggregate, state.statistics)
            findings = Findings(
                summary={"assessment": found}, notes=[" | ".join(found.lines()[:2])]
            )
            return replace(state, histograms=None, assessed=True), findings
        exact = self.job.filters_rows and not self.job.privacy.enabled
        if exact and not any(size for total in aggregate.totals for size in total.sizes):
            raise BlindsumError(
                "stopped before training: no site that was asked has a row that passes data.where "
                "and has a usable target. Sites can see why with `blindsum client check --job`"
            )
        if HISTOGRAMS in names:
            values, noise = aggregate[HISTOGRAMS]
            state = replace(state, histograms=np.r_[noise, len(aggregate.survivors), values])
        if STATISTICS in names:
            values, noise = table_statistics(self.job, aggregate)
            state = replace(state, statistics=np.concatenate([[noise], values]))
        mild = (it.text for it in self._screened(state) if not (it.ruins and self.job.trains))
        warnings, task = {"data": "; ".join(mild)}, self.job.task
        if isinstance(task, TableTask) and isinstance(task.start, Start):
            warnings["start"] = " ".join(task.start.caveats(self.job))
        return state, Findings(warnings=warnings)

    def _screened(self, state: TrainingState) -> list[Finding]:
        if not isinstance(self.job.task, TableTask) or state.statistics is None:
            return []
        return screen(self.job.task, state.statistics[1:], float(state.statistics[0]))

    def _trained(
        self, before: TrainingState, step: TrainingStep, aggregate: Aggregate
    ) -> tuple[TrainingState, Findings]:
        job, state = self.job, server_update(self.compressor, before, step, aggregate)
        progress, due = state.progress, ""
        if job.training.validation and progress.round == self.rounds:
            due = FINAL_EVALUATION
        elif progress.round in evaluation_rounds(job, self.compressor):
            due = EVALUATION
        scores = {site: round(it.score, 3) for site, it in sorted(progress.contributions.items())}
        summary = {"contributions": scores, "suspended": [*progress.suspended], **_best(state)}
        for total in aggregate.totals[:1]:
            summary["noise_multiplier"] = [
                *total.plan.noise_multipliers,
                job.privacy.noise_multiplier,
            ][0]
        adaptive = job.privacy.enabled and job.privacy.clip_quantile
        findings = Findings(
            ends_round=not due,
            summary=summary,
            record={
                "clip": step.clip if adaptive else None,
                "step": progress.step,
                "skipped": progress.skipped > before.progress.skipped,
                "contributions": scores,
            },
            warnings={"noise": monitor.drowning(job, progress.signal)},
            alerts=dict.fromkeys(
                progress.suspended[len(before.progress.suspended) :],
                "is suspended: its contribution score stayed low",
            ),
        )
        return replace(state, progress=progress.but(due=due), in_round=bool(due)), findings

    def _evaluated(
        self, before: TrainingState, query: Query, aggregate: Aggregate
    ) -> tuple[TrainingState, Findings]:
        job, round, select = self.job, before.progress.round, self.job.training.select
        resolution = layout.parameters(job, aggregate.totals[0].plan, query).resolution
        estimates = Scorecard(job, resolution).read(*aggregate[SCORES])
        least_loss, warnings = monitor.watch_loss(before.progress.least_loss, estimates["loss"])
        progress, is_best = with_score(
            before.progress.but(least_loss=least_loss),
            estimates[select],
            higher_is_better=higher_is_better(job, select),
        )
        state = replace(before, progress=progress.but(due=""), in_round=False, metrics_round=round)
        best = None
        if is_best:
            state = replace(state, peak_round=round)
            best = TrainingState(progress, state.result()).snapshot()
        summary = scores_of(estimates).model_dump() | {"metrics_round": round} | _best(state)
        findings = Findings(before.in_round, summary, warnings=warnings, best=best)
        return self._with_patience(state), findings

    def _with_patience(self, state: TrainingState) -> TrainingState:
        """Stop training if the scores have been clearly worse for `training.patience` in a row."""
        training, progress = self.job.training, state.progress
        worse = progress.evaluations_since_best >= (training.patience or math.inf)
        if worse and not state.progress.stopped and progress.round < self.rounds:
            return self._stopped(state, f"{training.select} had clearly got worse")
        return state

    def _stopped(self, state: TrainingState, why: str) -> TrainingState:
        due = FINAL_EVALUATION if self.job.training.validation else ""
        return replace(state, progress=state.progress.but(stopped=why, due=due))

    def _inputs(self, state: TrainingState) -> dict[str, Array]:
        given = {"frozen": state.frozen, STATISTICS: state.statistics}
        return {name: array for name, array in given.items() if array is not None}


def _best(state: TrainingState) -> dict[str, object]:
    """Name the latest model as the best, unless its last score was clearly worse than the peak."""
    if not state.peak_round:
        return {}
    worse = state.progress.evaluations_since_best
    return {
        "peak_round": state.peak_round,
        "best_round": state.peak_round if worse else state.progress.round,
    }
