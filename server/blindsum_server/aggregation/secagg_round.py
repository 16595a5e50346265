"""One run of secure aggregation for one group of sites: its messages, and its phases' timers."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from blindsum_common.errors import ProtocolError, StorageError
from blindsum_common.membership.trust import peer_of
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.keys import KeyChecker
from blindsum_common.secagg.protocols.aggregator import Aggregator, SumAbortedError
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.storage.files import storing
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Signal, SiteKeys
from blindsum_server.aggregation.cohort import Cohort, ConnectCohort, reason_text
from blindsum_server.aggregation.spools import Spools

# Once enough sites have uploaded, the others get this many times as long as those took.
STRAGGLER_FACTOR = 4


@dataclass(frozen=True)
class JobContext:
    """What all of a job's sums share."""

    cohort: Cohort
    key_checker: KeyChecker
    spools: Spools
    phase_seconds: float  # Infinite where sites take turns in one process.
    connect_cohort: ConnectCohort | None = None


@dataclass(frozen=True)
class Conduct:
    """How the sites of one run behaved, which decides who is chosen for later ones."""

    sites: Sequence[str]
    opened: bool
    at_fault: set[str]  # They spoiled or missed it, though they were online.
    late: set[str]
    passed_over: set[str]  # They were asked on top of those needed, and not waited for.


class SecAggRound:
    """One run of secure aggregation for one group of sites.

    `patience` has each of those sites, with the factor by which its deadlines are stretched. The
    groups of one sum share its `number`.
    """

    def __init__(
        self,
        context: JobContext,
        number: int,
        patience: Mapping[str, float],
        inputs: Sequence[PublicInput],
    ) -> None:
        self.sites = list(patience)
        self.patience = patience
        self.dropped: dict[str, str] = {}  # Why, by site.
        self.seconds: dict[str, float] = {}  # From the plan to the end of each site's upload.
        self._context = context
        self._cohort = context.cohort
        self._number = number
        self._inputs = inputs
        self._began: float | None = None  # When the plan was sent.
        self._aggregator: Aggregator | None = None
        self._absent: set[str] = set()
        self._late: set[str] = set()
        self._passed_over: set[str] = set()
        self._failure: StorageError | SumAbortedError | None = None
        self._deferred: list[Callable[[], None]] | None = None

    async def run(self, draft: Plan, cleared: Callable[[], Awaitable[None]]) -> Aggregator:
        """Return the aggregator, with its total open. Raises SumAbortedError.

        Sites get the inputs at once, and the plan, which they pay for, after `cleared` returns.
        """
        self._cohort.listen(self.sites, self)
        sending: list[asyncio.Task[None]] = []
        try:
            self._aggregator = aggregator = self._begin(draft, await self._gather_keys())
            sending = [asyncio.create_task(self._send_inputs(s)) for s in aggregator.present]
            await cleared()
            if aggregator.hopeless:
                raise SumAbortedError("too few sites were left to be sent the plan")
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
            self._cohort.listen(self.sites, None)
            for task in sending:
                task.cancel()
            self._finish()

    @property
    def spared(self) -> list[str]:
        """The sites that could try again at once, since one dropout ended the run for them all."""
        aggregator = self._aggregator
        if aggregator is None or aggregator.phase == "shares":
            ended_by_one = True
        else:
            ended_by_one = aggregator.plan.all_or_nothing and aggregator.phase == "upload"
        return [site for site in self.sites if ended_by_one and site not in self.dropped]

    @property
    def may_be_paid(self) -> bool:
        """Whether it got as far as the upload, for which sites charge their ledgers."""
        phase = self._aggregator.phase if self._aggregator else None
        return self._began is not None and phase != "shares"

    @property
    def conduct(self) -> Conduct:
        aggregator, at_fault = self._aggregator, set(self.dropped)
        if aggregator:
            at_fault = (at_fault - aggregator.dropped.keys()) | aggregator.at_fault
        opened = aggregator is not None and aggregator.phase == "done"
        return Conduct(self.sites, opened, at_fault - self._absent, self._late, self._passed_over)

    def give_up(self) -> None:
        """End the sum, and blame whoever it still waits for."""
        self._failure = self._failure or SumAbortedError("it was too slow")
        for site in list(self._aggregator.waiting if self._aggregator else self._lacking()):
            self._late.add(site)
            self.dropped.setdefault(site, "too slow beside the other groups")
        self._cohort.wake()

    def _lacking(self) -> list[str]:
        """The sites whose keys have not come yet."""
        present = (site for site in self.sites if site not in self.dropped)
        return [site for site in present if not self._cohort.has_keys(site)]

    async def _gather_keys(self) -> list[SiteKeys]:
        ask = Instruction(number=self._number, send_keys=Signal())
        self._tell(dict.fromkeys(self._lacking(), ask))
        deadline = time.monotonic() + self._context.phase_seconds
        while self._lacking() and time.monotonic() < deadline:
            await self._wait(deadline)
        for site in self._lacking():
            self._drop(site, "sent no keys in time")
        roster = []
        for site in [site for site in self.sites if site not in self.dropped]:
            keys = self._cohort.keys_of(site)
            try:
                if keys.site != site:
                    raise ProtocolError("sent another site's keys")
                self._context.key_checker.check(keys)
                roster.append(keys)
            except ProtocolError as error:
                self._cohort.forget_keys(site)
                self._drop(site, str(error))
        return roster

    def _begin(self, draft: Plan, roster: list[SiteKeys]) -> Aggregator:
        study = self._cohort.study
        if not roster or len(roster) < layout.threshold(study.job, len(roster)):
            raise SumAbortedError(f"only {len(roster)} of {len(self.sites)} sites sent keys")
        choices = Plan(number=self._number, roster=roster)
        choices.MergeFrom(draft)
        peers = frozenset(map(peer_of, roster))
        for keys in roster:
            if self._cohort.sites[keys.site].confirmed.count_strangers(peer_of(keys), peers):
                choices.unconfirmed.append(keys.site)
        for item in self._inputs:
            choices.inputs.add(name=item.name, digest=item.digest)
        try:
            plan = layout.complete(study, choices)
        except ProtocolError as error:
            raise SumAbortedError(str(error)) from None
        protocol = protocol_of(study.job, all_or_nothing=plan.all_or_nothing).aggregator
        size = fixed_point.length(plan) * fixed_point.dtype(plan).itemsize
        return protocol(plan, functools.partial(self._context.spools.take, size))

    async def _close_phase(self, aggregator: Aggregator) -> None:
        """Wait until every site has answered or been dropped for missing its deadline."""
        began, seconds = time.monotonic(), self._context.phase_seconds
        uploading = aggregator.phase in aggregator.long_phases
        last = began + seconds + (self._cohort.study.job.timeout if uploading else 0)
        enough_at, plan, training = math.inf, aggregator.plan, self._cohort.study.job.training
        wanted = math.inf
        is_update = self._cohort.study.queries[plan.queries[0]].update is not None
        if aggregator.phase == "upload" and is_update and training.over_selection:
            share = training.participation / training.selected
            wanted = max(math.ceil(len(self.sites) * share - 1e-9), plan.threshold)

        # A sum that needs every site finds its stragglers as one with a threshold would.
        enough = layout.threshold(self._cohort.study.job, len(plan.roster))

        def deadline(site: str) -> float:
            grace = max(seconds, STRAGGLER_FACTOR * (enough_at - began))
            return min(last, enough_at + grace * self.patience[site])

        while aggregator.waiting and not aggregator.hopeless:
            now = time.monotonic()
            if (answered := len(aggregator.present) - len(aggregator.waiting)) >= enough:
                enough_at = min(enough_at, now)
            if answered >= wanted:
                for site in list(aggregator.waiting):
                    self._passed_over.add(site)
                    self.lose(site, "not waited for")
            elif late := [site for site in aggregator.waiting if deadline(site) <= now]:
                for site in late:
                    self._late.add(site)
                    self._drop(site, f"too slow in the {aggregator.phase} phase")
            else:
                await self._wait(min(map(deadline, aggregator.waiting)))

    async def _advance(self, aggregator: Aggregator) -> dict[str, Instruction]:
        """Close a phase. Unmasking a long vector takes a thread, and other events wait for it."""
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
        try:
            for instruction in aggregator.relay(site):
                self._tell({site: instruction})
                await asyncio.sleep(0)
                if session := self._cohort.sites[site].session:
                    await session.link.room()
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
        await self._cohort.send_inputs(site, self._inputs, lambda: site not in self.dropped)

    def receive(self, site: str, contribution: Contribution) -> None:
        if contribution.number < self._number or self._failure:
            return  # Late for an earlier sum, which it must never enter.
        if contribution.HasField("failure"):
            if contribution.number == self._number:
                self._drop(site, reason_text(contribution.failure))
        elif self._deferred is not None:
            self._deferred.append(functools.partial(self.receive, site, contribution))
        elif self._aggregator and self._began is not None and contribution.number == self._number:
            try:
                with storing(self._context.spools.folder):
                    self._aggregator.receive(site, contribution)
                if contribution.HasField("upload"):
                    self.seconds[site] = time.monotonic() - self._began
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
            self._cohort.instruct(site, instruction)

    def _finish(self) -> None:
        if aggregator := self._aggregator:
            aggregator.close()
            blamed = dict.fromkeys(aggregator.at_fault, "its peers could not unseal its shares")
            self.dropped = blamed | aggregator.dropped | self.dropped
            done = aggregator.present if aggregator.phase == "done" else []
            abort = Instruction(number=self._number, abort=Signal())
            self._tell({k.site: abort for k in aggregator.plan.roster if k.site not in done})
