"""One attempt at one sum: carrying the protocol's messages, and closing its phases by timers."""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from blindsum_common.arrays import strides
from blindsum_common.errors import ProtocolError, StorageError
from blindsum_common.membership.identity import Federation
from blindsum_common.membership.trust import peer_of
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.keys import check_keys
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.secagg.protocols.aggregator import Aggregator, SumAbortedError
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.storage.files import storing
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.transport.public_input import Patch, PublicInput
from blindsum_common.v1.site_pb2 import ConnectResponse
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Signal, SiteKeys
from blindsum_server.aggregation.cohort import Cohort, ConnectCohort, SiteState, reason_text
from blindsum_server.aggregation.spools import Spools

# Once enough sites have uploaded, the others get this many times as long as those took.
STRAGGLER_FACTOR = 4
_LONGEST_BENCH = 64


@dataclass(frozen=True)
class JobContext:
    """What all of a job's sums share."""

    cohort: Cohort
    federation: Federation
    spools: Spools
    phase_seconds: float  # Infinite where sites take turns in one process.
    connect_cohort: ConnectCohort | None = None


class SecAggRound:
    def __init__(
        self, context: JobContext, seats: Sequence[SiteState], inputs: Sequence[PublicInput]
    ) -> None:
        """It takes the cohort's last number, which the groups of one sum share."""
        self.dropped: dict[str, str] = {}  # Why, by site.
        self._context = context
        self._cohort = context.cohort
        self._seats = {seat.site: seat for seat in seats}
        self._inputs = inputs
        self._aggregator: Aggregator | None = None
        self._absent: set[str] = set()
        self._failure: StorageError | SumAbortedError | None = None
        self._deferred: list[Callable[[], None]] | None = None
        self._number = self._cohort.last_number

    async def run(self, draft: Plan) -> Aggregator:
        """The aggregator, with its total open. Raises SumAbortedError."""
        for seat in self._seats.values():
            seat.sum = self
        sending: list[asyncio.Task[None]] = []
        try:
            self._aggregator = aggregator = self._begin(draft, await self._gather_keys())
            # Started first, so that a small model is ready to share the plan's message.
            sending = [asyncio.create_task(self._send_inputs(s)) for s in aggregator.present]
            self._began = time.monotonic()
            self._tell(aggregator.start())
            while aggregator.phase != "done":
                await self._close_phase(aggregator)
                self._tell(await self._advance(aggregator))
                if aggregator.phase == "opening" and "opening" in aggregator.long_phases:
                    sending += [
                        asyncio.create_task(self._relay(aggregator, s)) for s in aggregator.present
                    ]
            return aggregator
        finally:
            for seat in self._seats.values():
                seat.sum = None
            for task in sending:
                task.cancel()
            self._finish()

    @property
    def sites(self) -> list[str]:
        return list(self._seats)

    @property
    def spared(self) -> list[SiteState]:
        """If it ended before anything was uploaded: those who can try again at no cost."""
        early = self._aggregator is None or self._aggregator.phase == "shares"
        return [seat for site, seat in self._seats.items() if early and site not in self.dropped]

    def give_up(self) -> None:
        """End the sum, and blame whoever it still waits for."""
        self._failure = self._failure or SumAbortedError("it was too slow")
        waiting = self._aggregator.waiting if self._aggregator else self._lacking()
        for site in list(waiting):
            self._seats[site].was_late()
            self.dropped.setdefault(site, "too slow beside the other groups")
        self._cohort.wake()

    def bench(self, attempt: int) -> None:
        """A site that keeps spoiling sums sits out more and more of them."""
        aggregator = self._aggregator
        opened = aggregator is not None and aggregator.phase == "done"
        at_fault = set(self.dropped)
        if aggregator:
            at_fault = (at_fault - aggregator.dropped.keys()) | aggregator.at_fault
        for site, seat in self._seats.items():
            if site in at_fault - self._absent:
                seat.benched_until = attempt + min(2**seat.strikes, _LONGEST_BENCH) + (not opened)
                seat.strikes = min(seat.strikes + 1, 10)
            elif opened:
                seat.strikes = 0

    def _lacking(self) -> list[str]:
        seats = (seat for seat in self._seats.values() if seat.site not in self.dropped)
        return [seat.site for seat in seats if not seat.keys or seat.keys[0] != self._number]

    async def _gather_keys(self) -> list[SiteKeys]:
        ask = Instruction(number=self._number, send_keys=Signal())
        self._tell(dict.fromkeys(self._lacking(), ask))
        deadline = time.monotonic() + self._context.phase_seconds
        while self._lacking() and time.monotonic() < deadline:
            await self._wait(deadline)
        for site in self._lacking():
            self._drop(site, "sent no keys in time")
        roster = []
        for site, seat in self._seats.items():
            if seat.keys and site not in self.dropped:
                keys, seat.keys = seat.keys[1], None
                try:
                    if keys.site != site:
                        raise ProtocolError("sent another site's keys")
                    check_keys(
                        keys, self._context.federation, self._cohort.study.digest, self._number
                    )
                    roster.append(keys)
                    seat.units = keys.units
                except ProtocolError as error:
                    self._drop(site, str(error))
        return roster

    def _begin(self, draft: Plan, roster: list[SiteKeys]) -> Aggregator:
        study = self._cohort.study
        if not roster or len(roster) < layout.threshold(study.job, len(roster)):
            raise SumAbortedError(f"only {len(roster)} of {len(self._seats)} sites sent keys")
        choices = Plan(number=self._number, roster=roster)
        choices.MergeFrom(draft)
        peers = frozenset(map(peer_of, roster))
        for keys in roster:
            if self._seats[keys.site].confirmed.count_strangers(peer_of(keys), peers):
                choices.unconfirmed.append(keys.site)
        for item in self._inputs:
            choices.inputs.add(name=item.name, digest=item.digest)
        try:
            plan = layout.complete(study, choices)
        except ProtocolError as error:
            raise SumAbortedError(str(error)) from None
        protocol = protocol_of(study.job).aggregator
        size = fixed_point.length(plan) * fixed_point.dtype(plan).itemsize
        return protocol(plan, functools.partial(self._context.spools.take, size))

    async def _close_phase(self, aggregator: Aggregator) -> None:
        began, seconds = time.monotonic(), self._context.phase_seconds
        uploading = aggregator.phase in aggregator.long_phases
        last = began + seconds + (self._cohort.study.job.timeout if uploading else 0)
        enough_at, plan, training = math.inf, aggregator.plan, self._cohort.study.job.training
        wanted = math.inf
        if aggregator.phase == "upload" and plan.kind == TRAINING and training.over_selection:
            share = training.participation / training.selected
            wanted = max(math.ceil(len(self._seats) * share - 1e-9), plan.threshold)

        def deadline(site: str) -> float:
            grace = max(seconds, STRAGGLER_FACTOR * (enough_at - began))
            return min(last, enough_at + grace * self._seats[site].patience)

        while aggregator.waiting and not aggregator.hopeless:
            now = time.monotonic()
            if (answered := len(aggregator.present) - len(aggregator.waiting)) >= plan.threshold:
                enough_at = min(enough_at, now)
            if answered >= wanted:
                for site in list(aggregator.waiting):
                    self._seats[site].passed_over += 1
                    self.lose(site, "not waited for")
            elif late := [site for site in aggregator.waiting if deadline(site) <= now]:
                for site in late:
                    self._seats[site].was_late()
                    self._drop(site, f"too slow in the {aggregator.phase} phase")
            else:
                await self._wait(min(map(deadline, aggregator.waiting)))

    async def _advance(self, aggregator: Aggregator) -> dict[str, Instruction]:
        """Opening a long vector takes a thread, and whatever happens meanwhile waits for it."""
        size = len(aggregator.total) if aggregator.phase in ("agreement", "opening") else 0
        deferred: list[Callable[[], None]] = []
        self._deferred = deferred
        try:
            with storing(self._context.spools.folder):
                return await off_loop(size, aggregator.advance)
        finally:
            self._deferred = None
            for event in deferred:
                event()

    async def _relay(self, aggregator: Aggregator, site: str) -> None:
        seat = self._seats[site]
        try:
            for instruction in aggregator.relay(site):
                self._tell({site: instruction})
                await asyncio.sleep(0)
                if seat.session:
                    await seat.session.link.room()
        except OSError as error:
            self._failure = StorageError(
                f"Cannot read from {self._context.spools.folder}: {error}."
            )
            self._cohort.wake()

    async def _wait(self, deadline: float) -> None:
        if not self._failure:
            await self._cohort.change(deadline - time.monotonic() if deadline < math.inf else None)
        if self._failure:
            raise self._failure

    async def _send_inputs(self, site: str) -> None:
        seat = self._seats[site]
        session, job_id = seat.session, self._cohort.study.id
        for item in self._inputs:
            held = seat.held.pop(item.name, None)
            if session and held != item.digest:
                for patch in item.patches_from(held) or [None]:
                    for piece in strides(len((patch or item).data), size=CHUNK_BYTES):
                        await session.link.room()
                        if site in self.dropped:
                            return
                        frame = functools.partial(_input_frame, job_id, item, patch, piece)
                        session.link.post_later(frame, piece.stop - piece.start)
                        self._cohort.bytes_down += piece.stop - piece.start
            if seat.session is session:
                seat.held[item.name] = item.digest

    def receive(self, site: str, contribution: Contribution) -> None:
        if contribution.number < self._number or self._failure:
            return  # Late for an earlier sum, which it must never enter.
        if contribution.HasField("failure"):
            if contribution.number == self._number:
                self._drop(site, reason_text(contribution.failure))
        elif self._deferred is not None:
            self._deferred.append(functools.partial(self.receive, site, contribution))
        elif self._aggregator and contribution.number == self._number:
            try:
                with storing(self._context.spools.folder):
                    self._aggregator.receive(site, contribution)
                if contribution.HasField("upload"):
                    self._seats[site].seconds = time.monotonic() - self._began
            except StorageError as error:
                self._failure = error
        else:
            self._drop(site, "a message came out of turn")

    def awaits(self, site: str) -> bool:
        return bool(self._aggregator and site in self._aggregator.waiting and not self._failure)

    def lose(self, site: str, why: str) -> None:
        if site not in self.dropped:
            self._absent.add(site)
            self._drop(site, why)

    def _drop(self, site: str, why: str) -> None:
        if self._deferred is not None:
            self._deferred.append(functools.partial(self._drop, site, why))
            return
        self.dropped.setdefault(site, why)
        if self._aggregator and not self._failure:
            self._aggregator.drop(site, why)

    def _tell(self, instructions: Mapping[str, Instruction]) -> None:
        for site, instruction in instructions.items():
            self._cohort.post(self._seats[site], ConnectResponse(instruction=instruction))

    def _finish(self) -> None:
        if aggregator := self._aggregator:
            aggregator.close()
            blamed = dict.fromkeys(aggregator.at_fault, "its peers could not unseal its shares")
            self.dropped = blamed | aggregator.dropped | self.dropped
            done = aggregator.present if aggregator.phase == "done" else []
            abort = Instruction(number=self._number, abort=Signal())
            self._tell({k.site: abort for k in aggregator.plan.roster if k.site not in done})


def _input_frame(
    job_id: str, item: PublicInput, patch: Patch | None, piece: slice
) -> ConnectResponse:
    frame, data = ConnectResponse(job_id=job_id), (patch or item).data
    chunk = frame.input
    chunk.name, chunk.size, chunk.offset = item.name, len(data), piece.start
    chunk.data = bytes(data[piece])
    if patch:
        chunk.base, chunk.digest = patch.base, patch.digest
    return frame
