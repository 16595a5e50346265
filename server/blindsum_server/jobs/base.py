"""What running any job takes: waiting for its sites, and keeping its summary."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from blindsum_common.algorithms.base import TooFewSitesError
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.results.summary import Organisation, RoundRecord, State, Summary
from blindsum_common.runtime.log import Log
from blindsum_common.transport.network import PROTOCOL_VERSION
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, DECISION_REFUSED
from blindsum_server.aggregation.scheduler import OnDemandScheduler, Scheduler
from blindsum_server.aggregation.secagg_round import JobContext
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.checkpoint_index import CheckpointIndex
from blindsum_server.storage.job_folder import JobFolder
from blindsum_server.storage.store import JobStore

_LEAST_STALL_SECONDS, _STALL_ROUNDS = 300.0, 10


class Save(Protocol):
    """Stores a summary, with any rounds that it finishes and their index, in one transaction.

    Any thread may call it.
    """

    def __call__(
        self, summary: Summary, *records: RoundRecord, index: CheckpointIndex | None = None
    ) -> None: ...


@dataclass(frozen=True)
class RunnerSetup:
    """What the coordinator gives the runner of one job."""

    context: JobContext
    registry: Registry
    store: JobStore
    folder: JobFolder
    summary: Summary
    save: Save
    log: Log


class BaseRunner(ABC):
    """Owns a running job's summary, and ends the job as finished or failed."""

    def __init__(self, setup: RunnerSetup) -> None:
        self.cohort = setup.context.cohort
        self._context = setup.context
        self._study = self.cohort.study
        self._job = self._study.job
        self._folder = setup.folder
        self._summary = setup.summary  # As last saved.
        self._noise_sharing = setup.summary.noise_sharing  # Saved with the next change.
        self._answers: Mapping[str, object] = {}
        self._save = setup.save
        self._saving_summary = threading.Lock()
        self._log = setup.log
        given, connect = (self.cohort, setup.registry, self._wait), setup.context.connect_cohort
        self._scheduler = OnDemandScheduler(*given, connect) if connect else Scheduler(*given)
        self._last_round = time.monotonic(), 0.0  # When it was recorded, and how long it took.

    async def run(self) -> None:
        """Run from the last checkpoint to the end. After a StorageError this can be repeated."""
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
        """Do the job, and return what there is to say about how it ended."""

    async def _recruit(self) -> None:
        await self._scheduler.recruit(self._summary.accepted if self._summary.sites else [])

    def touch(self) -> None:
        """Save the summary again. Raises StorageError if the database takes no writes."""
        with self._saving_summary:
            self._save(self._summary)

    def end(self, state: State, detail: str) -> None:
        lasting = {kind: text for kind, text in self._summary.warnings.items() if kind != "stall"}
        self._record(state=state, detail=detail, warnings=lasting)
        summary = self._summary
        words = [f"{state} after {summary.rounds} rounds", detail, summary.privacy_text()]
        text = " | ".join(filter(None, [*words, summary.scores_text()]))
        (self._log.error if state == "failed" else self._log.info)(text, state=state)

    def review(self, expiring: Mapping[str, str]) -> None:
        """Warn of a stall, and of those among the `expiring` certificates that are its sites'."""
        if self._summary.ended:
            return
        then, seconds = self._last_round
        self._warn("stall", stalled(time.monotonic() - then, seconds, self.cohort.awaited()))
        ours = [expiring[site] for site in self._summary.accepted if site in expiring]
        self._warn("certificate", "; ".join(ours[:10]))

    def _warn(self, kind: str, text: str) -> None:
        """Log a warning when it starts to hold, and keep it in the summary while it does."""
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
            ready = sorted(state.site for state in self.cohort.sites.values() if state.ready)
            self._log.info(
                f"running with {', '.join(ready) if len(ready) <= 30 else f'{len(ready):,} sites'}",
                sites=ready,
            )

    def _epsilon(self) -> float | None:
        spent = self._summary.epsilon
        return None if spent is None else max(spent, self.cohort.epsilon)

    def _record(self, *records: RoundRecord, **changes: object) -> None:
        """Save the summary, if it has changed, with the sites' latest answers."""
        self._note_answers()
        self._commit(changes, *records)

    def _note_answers(self) -> None:
        """Keep the summary's fields that follow from what the sites have said, for the next save.

        This runs on the event loop, so a round that a thread stores later has the newest answers.
        """
        before, states = self._summary, self.cohort.sites
        accepted = {site for site, state in states.items() if state.says(DECISION_ACCEPTED)}
        # A site without the dataset is news only if the job asked for that site.
        refusals = {
            site: self.cohort.refusal(state)
            for site, state in sorted(states.items())
            if state.says(DECISION_REFUSED) or (state.declined and self._job.sites)
        }
        declared = {
            site: Organisation(name=shown.organisation, country=shown.country)
            for site in accepted - before.organisations.keys()
            if (session := states[site].session)
            and ((shown := session.catalogue).organisation or shown.country)
        }
        earlier = {s: why for s, why in before.refusals.items() if s not in accepted}
        self._answers = {
            "accepted": sorted(accepted | set(before.accepted)),
            "refusals": earlier | refusals,
            "organisations": before.organisations | declared,
            "noise_sharing": self._noise_sharing,
        }

    def _commit(
        self,
        changes: Mapping[str, object],
        *records: RoundRecord,
        index: CheckpointIndex | None = None,
    ) -> bool:
        """Change the summary and save it, from any thread. Nothing is added to an ended job."""
        with self._saving_summary:
            if self._summary.ended:
                return False
            changes = {"epsilon": self._epsilon(), **self._answers, **changes}
            summary = self._summary.model_copy(update=changes)
            if index or summary != self._summary:
                self._save(summary, *records, index=index)
                self._summary = summary
            if records:
                self._last_round = time.monotonic(), records[-1].seconds
        return True


def stalled(silent_seconds: float, round_seconds: float, awaited: Sequence[str]) -> str:
    """A warning if no round has finished for unusually long, and otherwise nothing."""
    limit = max(_LEAST_STALL_SECONDS, _STALL_ROUNDS * round_seconds)
    if silent_seconds < limit:
        return ""
    whom = f"; it waits for {', '.join(awaited[:10])}" if awaited else ""
    return f"stalled: no round has finished for over {limit / 60:.0f} minutes{whom}"
