"""What running any job takes: waiting for its sites, and keeping its summary."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from blindsum_common.algorithms.training import monitor
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.results.summary import Organisation, RoundRecord, State, Summary
from blindsum_common.runtime.log import Log
from blindsum_common.transport.network import PROTOCOL_VERSION
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, DECISION_REFUSED
from blindsum_server.aggregation.scheduler import OnDemandScheduler, Scheduler, TooFewSitesError
from blindsum_server.aggregation.secagg_round import JobContext
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.checkpoint import JobFolder


class Save(Protocol):
    def __call__(self, summary: Summary, *records: RoundRecord) -> None: ...


class BaseRunner(ABC):
    def __init__(
        self,
        context: JobContext,
        registry: Registry,
        folder: JobFolder,
        summary: Summary,
        save: Save,
        log: Log,
    ) -> None:
        self.cohort = context.cohort
        self._context = context
        self._study = context.cohort.study
        self._job = self._study.job
        self._folder = folder
        self._summary = summary  # As last saved.
        self._noise_sharing = summary.noise_sharing  # Saved with the next change.
        self._save = save
        self._log = log
        given = self.cohort, registry, self._wait
        self._scheduler = (
            OnDemandScheduler(*given, context.connect_cohort)
            if context.connect_cohort
            else Scheduler(*given)
        )
        self._last_round = time.monotonic(), 0.0  # When it was recorded, and how long it took.

    async def run(self) -> None:
        """From the last saved round to the end. After a StorageError it can be called again."""
        try:
            ending: tuple[State, str] = "finished", await self._work()
        except StorageError:
            raise
        except BlindsumError as error:
            ending = "failed", str(error)
            upgraded = self._summary.site_protocol < PROTOCOL_VERSION
            if upgraded and self._summary.rounds and isinstance(error, TooFewSitesError):
                # Newer sites may refuse what older ones accepted. The model so far was paid for.
                ending = "finished", f"stopped early by an upgrade: {error}"
        self.end(*ending)

    @abstractmethod
    async def _work(self) -> str:
        """Returns what there is to say about how the job ended."""

    async def _recruit(self) -> None:
        await self._scheduler.recruit(self._summary.accepted if self._summary.sites else [])

    def touch(self) -> None:
        """Raises StorageError if the database takes no writes."""
        self._save(self._summary)

    def end(self, state: State, detail: str) -> None:
        lasting = {kind: text for kind, text in self._summary.warnings.items() if kind != "stall"}
        self._record(state=state, detail=detail, warnings=lasting)
        summary = self._summary
        words = [f"{state} after {summary.rounds} rounds", detail, summary.privacy_text()]
        text = " | ".join(filter(None, [*words, summary.scores_text()]))
        (self._log.error if state == "failed" else self._log.info)(text, state=state)

    def review(self, expiring: Mapping[str, str]) -> None:
        """Called every few seconds, with a warning for each member whose certificate ends soon."""
        if self._summary.ended:
            return
        seats, (then, seconds) = self.cohort.seats.values(), self._last_round
        awaited = sorted(seat.site for seat in seats if seat.sum and seat.sum.awaits(seat.site))
        self._warn("stall", monitor.stalled(time.monotonic() - then, seconds, awaited))
        ours = [expiring[site] for site in self._summary.accepted if site in expiring]
        self._warn("certificate", "; ".join(ours[:10]))

    def _warn(self, kind: str, text: str) -> None:
        """It is logged when it starts to hold, and stays in the summary for as long as it does."""
        held = self._summary.warnings
        if bool(text) != (kind in held):
            others = {key: held[key] for key in held.keys() - {kind}}
            self._record(warnings=others | {kind: text} if text else others)
            if text:
                self._log.warning(text, warning=kind)

    def _wait(self, detail: str) -> None:
        before = self._summary
        self._record(state="waiting", detail=detail)
        if detail != before.detail:
            self._log.info(detail)

    def _run(self, trouble: str) -> None:
        news = self._summary.state != "running"
        if news or trouble != self._summary.detail:
            self._record(state="running", detail=trouble)
        if news:
            ready = sorted(seat.site for seat in self.cohort.seats.values() if seat.ready)
            self._log.info(
                f"running with {', '.join(ready) if len(ready) <= 30 else f'{len(ready):,} sites'}",
                sites=ready,
            )

    def _epsilon(self) -> float | None:
        spent = self._summary.epsilon
        return None if spent is None else max(spent, self.cohort.epsilon)

    def _record(self, *records: RoundRecord, **changes: object) -> None:
        """Save the summary, if it has changed, with the sites' latest answers."""
        before, seats = self._summary, self.cohort.seats
        accepted = {site for site, seat in seats.items() if seat.says(DECISION_ACCEPTED)}
        # A site without the dataset is news only if the job asked for that site.
        refusals = {
            site: self.cohort.refusal(seat)
            for site, seat in sorted(seats.items())
            if seat.says(DECISION_REFUSED) or (seat.declined and self._job.sites)
        }
        declared = {
            site: Organisation(name=shown.organisation, country=shown.country)
            for site in accepted - before.organisations.keys()
            if (session := seats[site].session)
            and ((shown := session.catalogue).organisation or shown.country)
        }
        if records:
            self._last_round = time.monotonic(), records[-1].seconds
        earlier = {s: why for s, why in before.refusals.items() if s not in accepted}
        summary = before.model_copy(
            update={
                "accepted": sorted(accepted | set(before.accepted)),
                "refusals": earlier | refusals,
                "organisations": before.organisations | declared,
                "epsilon": self._epsilon(),
                "noise_sharing": self._noise_sharing,
                **changes,
            }
        )
        if summary != before:
            self._save(summary, *records)
            self._summary = summary
