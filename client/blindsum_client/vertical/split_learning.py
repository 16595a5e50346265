"""Split learning at one party of a vertical job. Everything that leaves the party is sent here.

A feature party sends the label holder blinded IDs, two digests, and masked embeddings. The holder
sends back blinded IDs, the shared rows' positions, and gradients. The coordinator gets the metrics.
"""

import asyncio
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from blindsum_client.context import SiteContext
from blindsum_client.executors.interface import Request, SplitStep, WorkError
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Cost
from blindsum_client.vertical.labels import LabelStore
from blindsum_client.worker.supervisor import Supervisor
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.job.study import Study
from blindsum_common.results.summary import SCORES_FILE
from blindsum_common.runtime.log import Log
from blindsum_common.secagg.protocols.masks import Mask, apply_masks
from blindsum_common.storage.files import write_file
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.text import count_of
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.vertical_pb2 import Report
from blindsum_common.vertical import intersection, schedule
from blindsum_common.vertical.channel import PeerChannel

# Embeddings are added in fixed point modulo 2^64. Below this bound their sum cannot overflow, even
# with the most parties that a job may have.
_FIXED_POINT_STEP, _MAX_EMBEDDING = 2.0**-32, 2.0**24


@dataclass(frozen=True)
class PartyContext:
    """What one party needs to run a vertical job: its site, the job and its worker."""

    context: SiteContext
    study: Study
    task: VerticalTask
    worker: Supervisor
    rows: int  # The number of rows in this party's table.
    min_overlap: int
    log: Log


class SplitLearningParty(ABC):
    """One party's side of one attempt at a vertical job: matching IDs, then rounds of batches."""

    SENDS: str  # What the party sends in a round, as the audit log names it.

    def __init__(
        self,
        party_context: PartyContext,
        plan_hash: bytes,
        channels: Mapping[str, PeerChannel],
        masks: list[Mask],
    ) -> None:
        self._party_context = party_context
        self._job = party_context.study.job
        self._task = party_context.task
        self._plan_hash = plan_hash
        self._channels = list(channels.values())
        self._masks = masks
        self._state = party_context.context.folder.jobs / party_context.study.id / "state"
        self._labels: dict[str, Array] = {}

    async def open(self, round: int) -> None:
        """Prepare to continue after a saved round. At round 0, first match IDs with the others."""
        if round:
            self._charge("digests", round, 2)
        else:
            self._charge("blinded IDs", round, self._party_context.rows)
        # Each row has seven 8-byte values: four for its ID's digest, one for the digest of the ID's
        # spelling, one for the start of its version 1 digest, and its label.
        table = (await self._compute(SplitStep.IDS, 0, 7 * self._party_context.rows)).reshape(-1, 7)
        self._first_keys = table[:, 5].copy().view("<u8")
        ids = table[:, :4].copy().view(intersection.POINT)[:, 0]
        labels = table[:, 6].copy()
        path = self._state / "rows.safetensors"
        stamp = bytes(32)
        if trained := self._task.score:
            # Scoring is exempt from `min_overlap`, so first check that the trained model is here.
            if (self._party_context.context.folder.withdrawn / trained).exists():
                raise RefusalError("withdrawn", "this site withdrew from the job that trained")
            stamp = (await self._compute(SplitStep.RESTORE, 0, 4)).tobytes()
        if round and not path.exists():
            raise WorkError("checkpoint", f"{path} is missing. Restore it, or train again.")
        if round:
            self._shared: Indices = safetensors.numpy.load_file(path)["rows"]
            stamp = (await self._compute(SplitStep.RESTORE, round, 4)).tobytes()
        else:
            self._shared = await self._align(ids, labels)
            write_file(path, safetensors.numpy.save({"rows": self._shared}, {"format": "1"}))
        self._training, self._validation = schedule.split(self._job, self._shared)
        if not trained:
            await self._take_labels(ids, labels)
            if not round:
                await self._compute(SplitStep.BEGIN, 0, 0, rows=self._training, **self._labels)
        spelling = digest("spelling", self._plan_hash, table[self._shared, 4].tobytes())
        await self._compare_digests(stamp, spelling)

    async def run(self, round: int) -> Report:
        """Run one round: train for an epoch, validate and save, or in a scoring job predict."""
        self._charge(self.SENDS, round, len(self._shared) * self._task.width)
        if self._task.score:
            for rows in schedule.batches(self._job, self._shared):
                await self._predict(round, rows)
            return await self._report(round)
        for rows in schedule.shuffled_batches(self._job, self._training, round):
            await self._learn(round, rows)
        for rows in schedule.batches(self._job, self._validation):
            await self._predict(round, rows)
        stamp = np.frombuffer(digest("round", self._plan_hash, round), np.uint8)
        await self._compute(SplitStep.SAVE, round, stamp=stamp)
        return await self._report(round)

    @abstractmethod
    async def _take_labels(self, ids: Array, true: Floats) -> None: ...
    @abstractmethod
    async def _align(self, ids: Array, true: Floats) -> Indices: ...
    @abstractmethod
    async def _compare_digests(self, stamp: bytes, spelling: bytes) -> None: ...
    @abstractmethod
    async def _learn(self, round: int, rows: Indices) -> None: ...
    @abstractmethod
    async def _predict(self, round: int, rows: Indices) -> None: ...
    @abstractmethod
    async def _report(self, round: int) -> Report: ...

    def _charge(self, kind: str, round: int, values: int) -> None:
        """Record a release without DP in the ledger, which ends the dataset's guarantee.

        Raises RefusalError if the site has withdrawn from the job.
        """
        peers = [channel.peer for channel in self._channels]
        facts = {
            "kind": kind,
            "round": round,
            "values": values,
            "protocol": "sealed",
            "peers": peers,
            "cost": None,
        }
        self._party_context.context.ledger.charge(
            self._party_context.study.id, "training", Cost(), **facts
        )
        self._party_context.context.post_ledger()

    def _require_overlap(self, count: int, how: str = "are shared") -> None:
        """Raise RefusalError if a training job shares fewer IDs than the site's minimum.

        The refusal omits the count, from which a job could learn whether one ID is here.
        """
        least = self._party_context.min_overlap
        self._party_context.log.info(
            f"{count:,} of {count_of(self._party_context.rows, 'ID')} {how}"
        )
        if count < least and not self._task.score:
            raise RefusalError(
                "min_overlap",
                f"the parties share no IDs, or fewer than this site's minimum of {least}. Check "
                f"that {self._task.id!r} means the same at all, and that the classes are right",
            )

    async def _compute(
        self, step: SplitStep, round: int, length: int = 0, /, **inputs: Array
    ) -> Floats:
        """Have the worker run one step on `inputs`, and return the `length` values it gives."""
        given = [PublicInput.of(name, np.ravel(array)) for name, array in inputs.items()]
        call = self._party_context.worker.compute(
            given, Request(query=step.name, round=round), length
        )
        return (await asyncio.shield(call)).copy()


class FeatureParty(SplitLearningParty):
    """A party without labels. It sends masked embeddings, and learns from their gradients."""

    SENDS = "embeddings"

    async def _take_labels(self, ids: Array, true: Floats) -> None:
        """Do nothing, since a feature party has no labels."""

    async def _align(self, ids: Array, true: Floats) -> Indices:
        require = functools.partial(self._require_overlap, how="are at the label holder too")
        shared = await intersection.answer(ids, self._channels[0], self._plan_hash, require)
        self._require_overlap(len(shared))
        return shared

    async def _compare_digests(self, stamp: bytes, spelling: bytes) -> None:
        self._channels[0].send(np.frombuffer(stamp + spelling, np.uint8))

    async def _learn(self, round: int, rows: Indices) -> None:
        await self._embed(SplitStep.EMBED, round, rows)
        gradient = await self._channels[0].receive("<f4", len(rows) * self._task.width)
        await self._compute(SplitStep.UPDATE, round, gradient=gradient)

    async def _predict(self, round: int, rows: Indices) -> None:
        await self._embed(SplitStep.EMBED_FIXED, round, rows)
        await self._channels[0].receive("u1", 0)

    async def _report(self, round: int) -> Report:
        return Report(round=round)

    async def _embed(self, step: SplitStep, round: int, rows: Indices) -> None:
        embedding = await self._compute(step, round, len(rows) * self._task.width, rows=rows)
        if not np.abs(embedding).max() < _MAX_EMBEDDING:
            raise WorkError("not finite", "Training has diverged. Lower the learning rate.")
        integers = np.rint(embedding / _FIXED_POINT_STEP).astype("<i8").view("<u8")
        apply_masks(self._masks, integers)
        self._channels[0].send(integers)


class LabelHolder(SplitLearningParty):
    """The party with the labels. It sums the embeddings, and sends back their gradients."""

    SENDS = "gradients and metrics"

    async def _take_labels(self, ids: Array, true: Floats) -> None:
        context = self._party_context.context
        if (budget := context.ledger.budget(self._job.dataset)) is None:
            raise RefusalError("ledger", "this site no longer has the dataset")
        store = LabelStore(context.folder.labels, budget)
        labels = await asyncio.to_thread(
            store.labels_for, self._job, self._task, ids, self._first_keys, true
        )
        self._labels = {"labels": labels}

    async def _align(self, ids: Array, true: Floats) -> Indices:
        everyone = bool(self._task.score or self._job.privacy.label_epsilon)
        usable = np.flatnonzero(~np.isnan(true) | everyone)

        def require(size: int) -> None:
            self._require_overlap(
                min(size, len(usable)), "at most can be shared, by the tables' sizes"
            )

        places = await intersection.match(ids[usable], self._channels, self._plan_hash, require)
        self._lacking = places < 0
        self._require_overlap(int(np.sum(~self._lacking.any(axis=0))))
        return usable[intersection.announce(ids[usable], places, self._channels)]

    async def _compare_digests(self, stamp: bytes, spelling: bytes) -> None:
        self._respelling = []
        for channel in self._channels:
            theirs = (await channel.receive("u1", 64)).tobytes()
            if theirs[:32] != stamp:
                raise RefusalError("checkpoint", f"{channel.peer}'s part is of another model")
            if theirs[32:] != spelling:
                self._respelling.append(channel.peer)

    async def _learn(self, round: int, rows: Indices) -> None:
        others = await self._sum_embeddings(rows)
        gradient = await self._compute(
            SplitStep.LEARN, round, len(others), rows=rows, others=others, **self._labels
        )
        for channel in self._channels:
            channel.send(gradient.astype("<f4"))

    async def _predict(self, round: int, rows: Indices) -> None:
        others = await self._sum_embeddings(rows)
        for channel in self._channels:
            channel.send(np.empty(0))  # This tells the party to send its next batch.
        await self._compute(SplitStep.PREDICT, round, rows=rows, others=others)

    async def _report(self, round: int) -> Report:
        report = Report(round=round, shared_ids=len(self._shared), respelling=self._respelling)
        if self._task.score:
            await self._compute(SplitStep.WRITE_SCORES, round, lacking=self._lacking)
            self._party_context.log.info(f"wrote {self._state / SCORES_FILE}")
            for channel, lacks in zip(self._channels, self._lacking.sum(axis=1), strict=True):
                if lacks:
                    self._party_context.log.warning(f"{channel.peer} lacks {count_of(lacks, 'ID')}")
        elif len(rows := self._validation) >= self._party_context.min_overlap // 2:
            names = self._job.task.metric_names
            values = await self._compute(
                SplitStep.MEASURE, round, 3 * len(names), rows=rows, **self._labels
            )
            for name, (value, low, high) in zip(names, values.reshape(-1, 3).tolist(), strict=True):
                if math.isfinite(value):
                    report.metrics[name], report.lows[name], report.highs[name] = value, low, high
        return report

    async def _sum_embeddings(self, rows: Indices) -> Array:
        """Receive and add the feature parties' embeddings, whose masks cancel only in the sum."""
        total = np.zeros(len(rows) * self._task.width, "<u8")
        for channel in self._channels:
            total += await channel.receive("<u8", len(total))
        if not np.abs(summed := total.view("<i8") * _FIXED_POINT_STEP).max() < _MAX_EMBEDDING * len(
            self._channels
        ):
            raise ProtocolError("the sum of the feature parties' embeddings is out of range")
        return np.asarray(summed, "<f4")
