"""Driving a job's algorithm: one secure sum for each step, and a checkpoint after each round."""

import asyncio
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from blindsum_common.algorithms.base import Algorithm, Findings, Step, TooFewSitesError
from blindsum_common.arrays import Array
from blindsum_common.results.summary import RoundRecord, Scores
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import layout
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.transport.public_input import PublicInput
from blindsum_server.aggregation import noise_sharing
from blindsum_server.aggregation.collector import Collector
from blindsum_server.aggregation.history import SumHistory
from blindsum_server.jobs.base import BaseRunner, RunnerSetup
from blindsum_server.storage.checkpoint import Checkpoint


@dataclass
class _OpenRound:
    """What the steps of a round have reported so far. None of it is stored until the round is."""

    record: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    sites: set[str] = field(default_factory=set)


class Runner(BaseRunner):
    """Runs any job that consists of sums. It knows only the interface of `Algorithm`."""

    def __init__(self, setup: RunnerSetup, algorithm: Algorithm[Any]) -> None:
        super().__init__(setup)
        self._algorithm = algorithm
        self._state: Any = None
        self._size = self._study.manifest.weight_count  # Work on a large model takes a thread.
        self._saving: asyncio.Future[None] | None = None
        self._hashed: dict[str, tuple[Array, PublicInput]] = {}

    async def _work(self) -> str:
        history = await asyncio.to_thread(self._restore)
        self._collector = Collector(self._context, self._scheduler, history, self._log, self._run)
        self._round, self._finished = _OpenRound(), self._summary.rounds
        try:
            await self._recruit()
            self._closed_at = time.monotonic()
            while step := await off_loop(self._size, self._algorithm.next, self._state):
                await self._take(step)
                del step  # Its inputs are as large as the model.
            return self._algorithm.conclusion(self._state)
        finally:
            # An ended job's runner can wait long for the garbage collector. Its models need not.
            self._state = None
            self._hashed.clear()
            self._context.spools.close()
            await self._saved()

    def _restore(self) -> SumHistory:
        snapshot, history = self._folder.load(self._summary.rounds)
        self._state = self._algorithm.restore(self._folder.saved(self._summary, snapshot))
        return SumHistory.model_validate_json(history)

    async def _take(self, step: Step) -> None:
        """Open one step's sum, update the algorithm's state with it, and report on that."""
        try:
            aggregate = await self._collector.collect(step, await self._inputs(step))
        except TooFewSitesError as error:
            await self._saved()
            self._state, findings = self._algorithm.without(self._state, step, error)
            # A round that never began must not hold back the new state.
            await self._report(step.round if findings.ends_round else self._finished, findings)
            return
        self._noise_sharing = noise_sharing.with_aggregate(
            self._noise_sharing, aggregate, self.cohort
        )
        await self._saved()
        if not self._round.record:  # A round's line tells of its first sum.
            self._round.record = self._description(aggregate)
            self._round.sites |= set(aggregate.survivors)
        size = self._size * len(aggregate.totals)
        self._state, findings = await off_loop(
            size, self._algorithm.update, self._state, step, aggregate
        )
        del aggregate  # It is as large as the model.
        await self._report(step.round, findings)

    async def _inputs(self, step: Step) -> Sequence[PublicInput]:
        """A step's inputs with their digests. An array that was hashed before is not again."""
        names = layout.input_names(step.queries)
        for name in names:
            array = step.inputs[name]
            if name not in self._hashed or self._hashed[name][0] is not array:
                hashed = await off_loop(
                    array.nbytes // 4, PublicInput.of, name, array, step.patches
                )
                self._hashed[name] = array, hashed
        return [self._hashed[name][1] for name in names]

    def _description(self, aggregate: Aggregate) -> dict[str, Any]:
        survivors, opened = aggregate.survivors, len(aggregate.totals)
        formed = opened + len(aggregate.spoiled)
        return {
            "sites": len(survivors),
            "participants": survivors,
            "dropped": aggregate.dropped,
            "groups": (opened, formed) if self._job.aggregation.grouped or formed > 1 else None,
            "site_seconds": {site: round(aggregate.seconds[site], 3) for site in survivors},
        }

    async def _report(self, number: int, findings: Findings) -> None:
        """Log a step's findings, and store them unless they belong to a round that goes on."""
        self._round.record |= findings.record
        self._round.summary |= findings.summary
        for kind, text in findings.warnings.items():
            self._warn(kind, text)
        for note in findings.notes:
            self._log.info(note)
        for site, text in findings.alerts.items():
            self._log.warning(f"{site} {text}", site=site)
        if findings.best:
            await asyncio.to_thread(self._folder.save_best, number, findings.best)
        if number > self._finished and not findings.ends_round:
            return
        ended, self._round = self._round, _OpenRound()
        record = self._closed(number, ended) if findings.ends_round else None
        self._finished = number
        history = self._collector.history().model_dump_json()
        checkpoint = Checkpoint(self._algorithm.save(self._state), history)
        changes = {"sites": sorted({*self._summary.sites, *ended.sites}), **ended.summary}
        self._note_answers()
        store = functools.partial(self._store, number, checkpoint, record, changes)
        self._saving = asyncio.get_running_loop().run_in_executor(None, store)
        if record is None:
            await self._saved()

    def _closed(self, number: int, ended: _OpenRound) -> RoundRecord:
        now, (up, down) = time.monotonic(), self.cohort.take_traffic()
        seconds, self._closed_at = now - self._closed_at, now
        compressed = self._job.compression.active
        plain = self._study.compressor.plain_bytes * len(ended.sites) if compressed else 0
        return RoundRecord(
            **Scores.model_validate(ended.summary).model_dump(),
            **ended.record,
            round=number,
            seconds=seconds,
            bytes_up=up,
            bytes_down=down,
            ratio_up=plain / up if plain else None,
            ratio_down=plain / down if plain else None,
            epsilon=self._epsilon(),
        )

    def _store(
        self,
        number: int,
        checkpoint: Checkpoint,
        record: RoundRecord | None,
        changes: Mapping[str, object],
    ) -> None:
        """Store a round, on a thread beside the next sum. It is finished, and logged, only then."""
        earlier_best = self._summary.kept_round
        if record is None and not self._summary.ended:
            # The checkpoint takes the place of one that is in use, and may no longer hold these.
            self._commit(changes)
        self._folder.save(number, checkpoint)
        if record and self._commit({**changes, "rounds": number}, record):
            self._log.info(record.line(self._summary.rounds_planned), **record.model_dump())
        self._folder.prune(self._summary.rounds, self._summary.kept_round, earlier_best)

    async def _saved(self) -> None:
        """Wait until the last round is stored."""
        if self._saving:
            await asyncio.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()
