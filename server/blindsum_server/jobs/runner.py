"""One job, as a sequence of sums: statistics, then training and evaluation round by round."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Mapping

import numpy as np

from blindsum_common.algorithms.training import monitor
from blindsum_common.algorithms.training.coding import Coding
from blindsum_common.algorithms.training.combining import table_statistics
from blindsum_common.algorithms.training.screening import screen
from blindsum_common.algorithms.training.selection import note_score
from blindsum_common.algorithms.training.skew import assess
from blindsum_common.algorithms.training.update import advance
from blindsum_common.arrays import Array
from blindsum_common.errors import BlindsumError
from blindsum_common.metrics import Scorecard, higher_is_better, scores_of
from blindsum_common.results.summary import RoundRecord, Scores
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import layout
from blindsum_common.secagg.kinds import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
    Kind,
    input_names,
    kinds_of,
)
from blindsum_common.tabular.statistics import with_faults
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import count_of
from blindsum_common.transport.public_input import PublicInput
from blindsum_server.aggregation import noise_sharing
from blindsum_server.aggregation.collector import Aggregate, Collector
from blindsum_server.aggregation.scheduler import RetiredError, TooFewSitesError
from blindsum_server.jobs.base import BaseRunner
from blindsum_server.storage.checkpoint import Checkpoint


class Runner(BaseRunner):
    async def _work(self) -> str:
        self._saving: asyncio.Task[None] | None = None
        self._totals = Collector(self._context, self._scheduler, self._log, self._run)
        await asyncio.to_thread(self._load)
        try:
            return await self._train()
        finally:
            self._context.spools.close()
            await self._saved()

    def _load(self) -> None:
        self._checkpoint = checkpoint = self._folder.load(self._summary.rounds)
        if isinstance(task := self._job.task, TableTask) and checkpoint.statistics is not None:
            noise, total = np.split(checkpoint.statistics, [1])
            checkpoint.statistics = np.concatenate([noise, with_faults(task, total)])
        self._frozen = None
        if self._folder.frozen.exists():
            self._frozen = PublicInput.of("frozen", np.fromfile(self._folder.frozen, np.uint8))

    async def _train(self) -> str:
        training = self._job.training
        cohort, progress = self.cohort, self._checkpoint.progress
        cohort.last_number = max(cohort.last_number, progress.last_number)
        await self._recruit()
        self._closed_at = time.monotonic()
        notes = []
        try:
            if STATISTICS in kinds_of(self._study) and self._checkpoint.statistics is None:
                await self._gather_statistics()
            if not progress.round:
                self._screen()
            if self._job.assesses and not (self._summary.assessment or progress.round):
                await self._assess()
            while self._checkpoint.progress.round < self._summary.rounds_planned:
                if self._checkpoint.progress.evaluations_since_best >= (
                    training.patience or math.inf
                ):
                    notes.append(f"stopped early: {training.select} had clearly got worse")
                    break
                await self._round()
        except RetiredError as error:
            if not self._checkpoint.progress.round:
                raise
            notes.append(f"stopped early: {error}")
        await self._saved()
        if skipped := self._checkpoint.progress.skipped:
            notes.append(f"{count_of(skipped, 'round')} skipped, since too few groups opened")
            if skipped == self._summary.rounds:
                raise BlindsumError(f"nothing was learnt: {notes[-1]}")
        if training.validation and self._summary.rounds < training.rounds:
            self._record(**await self._evaluate(FINAL_EVALUATION))
        if training.validation and self._summary.metrics_round != self._summary.rounds:
            notes.append("too few sites could evaluate the last round")
        return "; ".join(notes)

    async def _gather_statistics(self) -> None:
        total = await self._total(STATISTICS, 0, {})
        values, noise = await asyncio.to_thread(table_statistics, self._job, total)
        self._checkpoint.statistics = np.concatenate([[noise], values])
        self._folder.save(self._checkpoint)
        self._record(sites=sorted({*self._summary.sites, *total.survivors}))

    def _screen(self) -> None:
        task, statistics = self._job.task, self._checkpoint.statistics
        if isinstance(task, TableTask) and statistics is not None:
            findings = screen(task, statistics[1:], float(statistics[0]))
            ruined = [it.text for it in findings if it.ruins and self._job.trains]
            self._warn("data", "; ".join(it.text for it in findings if it.text not in ruined))
            if ruined:
                raise BlindsumError(f"stopped before training: {'; '.join(ruined)}")

    async def _assess(self) -> None:
        counts = await self._total(HISTOGRAMS, 0, {})
        distances = await self._total(DISTANCES, 0, {"histograms": counts.values})
        moments = self._checkpoint.statistics
        found = await asyncio.to_thread(assess, self._job, counts, distances, moments)
        self._record(assessment=found, sites=sorted({*self._summary.sites, *counts.survivors}))
        self._log.info(" | ".join(found.lines()[:2]))

    async def _round(self) -> None:
        study, job, cohort = self._study, self._job, self.cohort
        number = self._checkpoint.progress.round + 1
        size = len(self._checkpoint.model.weights)
        coding = await off_loop(size * job.compression.active, Coding, study, self._checkpoint)
        total = await self._total(TRAINING, number, coding.inputs)
        await self._saved()
        before = self._checkpoint.progress
        size *= len(total.totals)
        self._checkpoint = await off_loop(size, advance, job, self._checkpoint, total, coding)
        survivors, dropped, opened = total.survivors, total.dropped, len(total.totals)
        formed = opened + len(total.spoiled)
        groups = (opened, formed) if job.aggregation.grouped or formed > 1 else None
        sigma = total.totals[0].plan.noise_multiplier if opened else self._summary.noise_multiplier
        seconds = {site: round(cohort.seats[site].seconds, 3) for site in survivors}
        del total, coding  # They are as large as the model.
        changes = self._best(self._summary.kept_round)
        if job.training.validation and number == job.training.rounds:
            changes |= await self._evaluate(FINAL_EVALUATION)
        elif number in job.evaluation_rounds:
            changes |= await self._evaluate(EVALUATION)

        now, progress = time.monotonic(), self._checkpoint.progress
        progress.last_number = cohort.last_number
        plain = study.plain_bytes * len(survivors) * job.compression.active
        record = RoundRecord(
            **Scores.model_validate(changes).model_dump(),
            round=number,
            seconds=now - self._closed_at,
            sites=len(survivors),
            participants=survivors,
            dropped=dropped,
            bytes_up=cohort.bytes_up,
            bytes_down=cohort.bytes_down,
            ratio_up=plain / cohort.bytes_up if plain else None,
            ratio_down=plain / cohort.bytes_down if plain else None,
            epsilon=self._epsilon(),
            clip=before.clip if job.privacy.enabled and job.privacy.clip_quantile else None,
            groups=groups,
            site_seconds=seconds,
            step=progress.step,
            skipped=progress.skipped > before.skipped,
            contributions={
                s: round(it.score, 3) for s, it in sorted(progress.contributions.items())
            },
        )
        self._closed_at, cohort.bytes_up, cohort.bytes_down = now, 0, 0
        changes["noise_multiplier"] = sigma or job.privacy.noise_multiplier
        changes |= {"contributions": record.contributions, "suspended": progress.suspended}
        for site in progress.suspended[len(before.suspended) :]:
            self._log.warning(f"{site} is suspended: its contribution score stayed low", site=site)
        self._warn("noise", monitor.drowning(job, progress))
        # The next round changes the progress while this one is being stored.
        checkpoint = dataclasses.replace(self._checkpoint, progress=progress.model_copy(deep=True))
        self._saving = asyncio.create_task(self._store(checkpoint, record, changes))

    async def _store(
        self, checkpoint: Checkpoint, record: RoundRecord, changes: dict[str, object]
    ) -> None:
        """Runs beside the next round's sum. A round is finished, and logged, only once stored."""
        await asyncio.to_thread(self._folder.save, checkpoint)
        if not self._summary.ended:
            sites = sorted({*self._summary.sites, *record.participants})
            self._record(record, rounds=record.round, sites=sites, **changes)
            self._log.info(record.line(self._job.training.rounds), **record.model_dump())
        size = len(checkpoint.model.weights)
        await off_loop(size, self._folder.prune, self._summary.rounds, self._summary.kept_round)

    async def _saved(self) -> None:
        if self._saving:
            await asyncio.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()

    async def _evaluate(self, kind: Kind) -> dict[str, object]:
        """The changes to the summary. There are none if too few sites can evaluate."""
        job, progress = self._job, self._checkpoint.progress
        try:
            total = await self._total(kind, progress.round, {})
        except TooFewSitesError:
            return {}
        card = Scorecard(job, layout.resolution(job, total.totals[0].plan))
        estimates = card.read(total.values, total.noise)
        changes = scores_of(estimates).model_dump() | {"metrics_round": progress.round}
        if (diverging := monitor.note_loss(progress, estimates["loss"])) is not None:
            self._warn("divergence", diverging)
        select, peak = job.training.select, self._summary.kept_round
        if note_score(progress, estimates[select], higher_is_better=higher_is_better(job, select)):
            await asyncio.to_thread(self._folder.save_best, progress, self._checkpoint.result())
            changes["peak_round"] = peak = progress.round
        return changes | self._best(peak)

    def _best(self, peak: int | None) -> dict[str, object]:
        """The latest model, unless its last score was clearly worse than the one at `peak`."""
        progress = self._checkpoint.progress
        best = peak if progress.evaluations_since_best else progress.round
        return {"peak_round": peak, "best_round": best} if peak else {}

    async def _total(self, kind: Kind, round: int, coded: Mapping[str, Array]) -> Aggregate:
        checkpoint, inputs = self._checkpoint, []
        for site in checkpoint.progress.suspended:
            self.cohort.seat(site).suspended = True
        for name in input_names(self._study, kind):
            if name == "model":
                model = checkpoint.model if kind == TRAINING else checkpoint.result()
                size, patches = len(model.weights), checkpoint.patches
                inputs.append(await off_loop(size, PublicInput.of, name, model.data, patches))
            elif name in coded:
                inputs.append(PublicInput.of(name, coded[name]))
            elif name == "statistics" and checkpoint.statistics is not None:
                inputs.append(PublicInput.of(name, checkpoint.statistics))
            elif self._frozen:
                inputs.append(self._frozen)
        aggregate = await self._totals.get(kind, round, inputs, checkpoint.progress)
        self._noise_sharing = noise_sharing.with_tally(self._noise_sharing, aggregate, self.cohort)
        return aggregate
