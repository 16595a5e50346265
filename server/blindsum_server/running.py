"""What running any job takes: waiting for its sites, and keeping its summary."""

from abc import ABC, abstractmethod
from typing import Protocol

from blindsum.errors import BlindsumError, StorageError
from blindsum.log import Log
from blindsum.summary import RoundRecord, State, Summary
from blindsum.v1.site_pb2 import STANCE_ACCEPTED, STANCE_REFUSED
from blindsum_server.checkpoint import JobFolder
from blindsum_server.registry import Registry
from blindsum_server.scheduler import Scheduler
from blindsum_server.summing import Venue


class Save(Protocol):
    def __call__(self, summary: Summary, *records: RoundRecord) -> None: ...


class Running(ABC):
    def __init__(
        self,
        venue: Venue,
        registry: Registry,
        folder: JobFolder,
        summary: Summary,
        save: Save,
        log: Log,
    ) -> None:
        self.cohort = venue.cohort
        self._venue = venue
        self._study = venue.cohort.study
        self._job = self._study.job
        self._folder = folder
        self._summary = summary  # As last saved.
        self._save = save
        self._log = log
        self._scheduler = Scheduler(self.cohort, registry, self._wait)

    async def run(self) -> None:
        """From the last saved round to the end. After a StorageError it can be called again."""
        try:
            ending: tuple[State, str] = "finished", await self._work()
        except StorageError:
            raise
        except BlindsumError as error:
            ending = "failed", str(error)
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
        self._record(state=state, detail=detail)
        summary = self._summary
        words = [f"{state} after {summary.rounds} rounds", detail, summary.privacy_text()]
        text = " | ".join(filter(None, [*words, summary.scores_text()]))
        (self._log.error if state == "failed" else self._log.info)(text, state=state)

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
            self._log.info(f"running with {', '.join(ready)}", sites=ready)

    def _epsilon(self) -> float | None:
        spent = self._summary.epsilon
        return None if spent is None else max(spent, self.cohort.epsilon)

    def _record(self, *records: RoundRecord, **changes: object) -> None:
        """Save the summary, if it has changed, with the sites' latest answers."""
        before, seats = self._summary, self.cohort.seats
        accepted = {site for site, seat in seats.items() if seat.says(STANCE_ACCEPTED)}
        # A site without the dataset is news only if the job asked for that site.
        refusals = {
            site: self.cohort.refusal(seat)
            for site, seat in sorted(seats.items())
            if seat.says(STANCE_REFUSED) or (seat.declined and self._job.sites)
        }
        earlier = {s: why for s, why in before.refusals.items() if s not in accepted}
        summary = before.model_copy(
            update={
                "accepted": sorted(accepted | set(before.accepted)),
                "refusals": earlier | refusals,
                "epsilon": self._epsilon(),
                **changes,
            }
        )
        if summary != before:
            self._save(summary, *records)
            self._summary = summary
