"""Driving a job's algorithm: one secure sum for each step, and a checkpoint after each sum."""

import asyncio
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from blindsum_common.algorithms.base import Algorithm, Findings, Snapshot, Step, TooFewSitesError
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
from blindsum_server.storage.checkpoint import Checkpoint, findings_of
from blindsum_server.storage.checkpoint_index import CheckpointIndex


class _OpenRound(BaseModel):
    """What the steps of a round have reported so far. None of it is shown until the round ends."""

    record: dict[str, Any] = Field(default_factory=dict)
    summary: dict[str, Any] = Field(default_factory=dict)
    sites: list[str] = Field(default_factory=list)


class Runner(BaseRunner):
    """Runs any job that consists of sums. It knows only the interface of `Algorithm`.

    A thread stores each opened total while the next sum's inputs are sent. That sum's plan waits
    for it, so a crash never loses more than one sum that sites have paid for.
    """

    def __init__(self, setup: RunnerSetup, algorithm: Algorithm[Any]) -> None:
        super().__init__(setup)
        self._algorithm = algorithm
        self._job_store = setup.store
        self._index = CheckpointIndex()  # As last saved.
        self._state: Any = None
        self._size = self._study.manifest.weight_count  # Work on a large model takes a thread.
        self._saving: asyncio.Future[None] | None = None
        self._hashed: dict[str, tuple[Array, PublicInput]] = {}

    async def _work(self) -> str:
        history = await self._restore()
        self._collector = Collector(
            self._context, self._scheduler, history, self._log, self._run, self._saved
        )
        self._saving, self._finished = None, self._summary.rounds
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

    async def _restore(self) -> SumHistory:
        """Take up the newest checkpoint that is whole, and give up the rounds of any later one."""
        _, index = self._job_store.checkpoints(self._study.id) or (None, self._index)
        self._folder.remove_unfinished()
        loaded = await asyncio.to_thread(self._folder.load, index, self._summary, mid_round=True)
        self._index, summary = index.up_to(loaded.entry), loaded.saved.summary
        if loaded.faults:
            self._job_store.rewind(summary, self._index)
            faults = ", and ".join(loaded.faults)
            self._log.warning(f"going back to round {summary.rounds}, since {faults}")
        self._summary = summary
        self._state = await off_loop(self._size, self._algorithm.restore, loaded.saved)
        self._round = _OpenRound.model_validate_json(loaded.checkpoint.open_round)
        return SumHistory.model_validate_json(loaded.checkpoint.history)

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
        if not self._round.record:  # A round's line tells of its first sum.
            self._round.record = self._description(aggregate)
            self._round.sites = aggregate.survivors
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
        """Log a step's findings, and start to store them with the algorithm's new state."""
        self._round.record |= findings.record
        self._round.summary |= findings.summary
        for kind, text in findings.warnings.items():
            self._warn(kind, text)
        for note in findings.notes:
            self._log.info(note)
        for site, text in findings.alerts.items():
            self._log.warning(f"{site} {text}", site=site)
        mid_round = number > self._finished and not findings.ends_round
        record, changes = None, {}
        if not mid_round:
            ended, self._round, self._finished = self._round, _OpenRound(), number
            record = self._closed(number, ended) if findings.ends_round else None
            sites = sorted({*self._summary.sites, *ended.sites})
            changes = {**ended.summary, "sites": sites, "rounds": number}
        checkpoint = Checkpoint(
            self._algorithm.save(self._state),
            self._collector.history().model_dump_json(),
            self._round.model_dump_json(),
            findings_of(self._summary.model_copy(update=changes)),
        )
        self._note_answers()
        store = functools.partial(
            self._store, checkpoint, findings.best, mid_round, record, changes
        )
        self._saving = asyncio.get_running_loop().run_in_executor(None, store)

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
        checkpoint: Checkpoint,
        best: Snapshot | None,
        mid_round: bool,
        record: RoundRecord | None,
        changes: Mapping[str, object],
    ) -> None:
        """Store a checkpoint, on a thread. Only then is its round finished, and logged."""
        index = self._folder.save(self._index, self._finished, checkpoint, best, mid_round)
        if self._commit(changes, *filter(None, [record]), index=index):
            self._index = index
            if record:
                self._log.info(record.line(self._summary.rounds_planned), **record.model_dump())
            self._folder.prune(index)

    async def _saved(self) -> None:
        """Wait until the last checkpoint is stored. Raises StorageError if it could not be."""
        if self._saving:
            await asyncio.shield(self._saving)
