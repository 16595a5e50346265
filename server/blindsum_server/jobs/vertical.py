"""A vertical job at the coordinator, which relays sealed messages and records finished rounds."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from blindsum_common.algorithms.training import monitor
from blindsum_common.errors import BlindsumError
from blindsum_common.metrics import Estimate, scores_of
from blindsum_common.results.summary import RoundRecord
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.v1.site_pb2 import ConnectResponse
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Signal
from blindsum_common.v1.vertical_pb2 import Envelope, Report
from blindsum_server.aggregation.cohort import Cohort, SiteState, reason_text
from blindsum_server.jobs.base import BaseRunner
from blindsum_server.storage.checkpoint import Progress

_MAX_FAILURES_IN_A_ROW = 4


class VerticalAttempt:
    """One attempt. It ends for all as soon as any party is lost."""

    def __init__(self, cohort: Cohort, seats: Sequence[SiteState], patience: float) -> None:
        cohort.take_number()
        self.faulty = False  # Whether it ended by a failure, rather than by an absence.
        self._cohort, self._number, self._patience = cohort, cohort.last_number, patience
        self._seats = {seat.site: seat for seat in seats}
        self._reports: dict[str, Report] = {}
        self._trouble = ""
        for seat in seats:
            seat.sum, seat.keys = self, None

    async def open(self, recorded: int) -> None:
        seats = self._seats.values()
        self._tell_all(Instruction(send_keys=Signal()))
        await self._until(lambda: all(s.keys and s.keys[0] == self._number for s in seats))
        roster = [seat.keys[1] for seat in seats if seat.keys]
        plan = Plan(number=self._number, round=recorded, roster=roster)
        self._tell_all(Instruction(plan=plan.SerializeToString()))

    async def round(self, number: int) -> dict[str, Report]:
        """Each party's report, once all have stored the round."""
        self._reports = {}
        self._tell_all(Instruction(round=number))
        await self._until(lambda: len(self._reports) == len(self._seats))
        return self._reports

    def close(self) -> None:
        self._tell_all(Instruction(abort=Signal()))
        for seat in self._seats.values():
            seat.sum = None

    def receive(self, site: str, contribution: Contribution) -> None:
        step, envelope = contribution.WhichOneof("step"), contribution.envelope
        if contribution.number != self._number or self._trouble:
            return
        if step == "envelope" and envelope.peer in self._seats:
            passed = Instruction(envelope=Envelope(peer=site, sealed=envelope.sealed))
            self._tell(self._seats[envelope.peer], passed)
        elif step == "report":
            self._reports[site] = contribution.report
        else:
            why = reason_text(contribution.failure) if step == "failure" else "out of turn"
            self.faulty, self._trouble = True, f"{site} failed ({why})"

    def lose(self, site: str, why: str) -> None:
        self._trouble = self._trouble or f"{site} {why}"

    def awaits(self, site: str) -> bool:
        return site not in self._reports

    async def _until(self, done: Callable[[], bool]) -> None:
        """The patience is for silence, since matching millions of IDs can take longer."""
        heard, heard_at = self._cohort.bytes_up, time.monotonic()
        while not done():
            if self._cohort.bytes_up != heard:
                heard, heard_at = self._cohort.bytes_up, time.monotonic()
            elif time.monotonic() - heard_at >= self._patience:
                self.faulty, self._trouble = True, "no party spoke within training.timeout"
            if self._trouble:
                raise SumAbortedError(self._trouble)
            await self._cohort.change(1.0)

    def _tell_all(self, instruction: Instruction) -> None:
        for seat in self._seats.values():
            self._tell(seat, instruction)

    def _tell(self, seat: SiteState, instruction: Instruction) -> None:
        instruction.number = self._number
        self._cohort.post(seat, ConnectResponse(instruction=instruction))


class VerticalRunner(BaseRunner):
    async def _work(self) -> str:
        await self._recruit()
        self._progress = Progress()
        rounds, failures, self._note = self._job.training.rounds, 0, ""
        timers = self._context.phase_seconds < math.inf
        while self._summary.rounds < rounds:
            seats = await self._scheduler.choose(TRAINING, 0, {})
            self._run(self._note)
            attempt = VerticalAttempt(
                self.cohort, seats, self._job.training.timeout if timers else math.inf
            )
            try:
                self._closed_at = time.monotonic()
                await attempt.open(self._summary.rounds)
                for number in range(self._summary.rounds + 1, rounds + 1):
                    self._store(number, await attempt.round(number))
                    failures = 0
            except SumAbortedError as error:
                if (failures := failures + attempt.faulty) >= _MAX_FAILURES_IN_A_ROW:
                    raise BlindsumError(f"{failures} attempts in a row failed: {error}") from None
                self._log.warning(f"going back to round {self._summary.rounds}: {error}")
            finally:
                attempt.close()
            await asyncio.sleep(0.1 * failures)
        return self._note

    def _store(self, number: int, reports: dict[str, Report]) -> None:
        job, cohort, now, parties = self._job, self.cohort, time.monotonic(), sorted(reports)
        report = reports[job.vertical.label_holder if job.vertical else ""]
        estimates = {name: _estimate(report, name) for name in job.metric_names if report.metrics}
        scores = scores_of(estimates).model_dump()
        record = RoundRecord(
            **scores,
            round=number,
            seconds=now - self._closed_at,
            sites=len(parties),
            participants=parties,
            dropped={},
            bytes_up=cohort.bytes_up,
            bytes_down=cohort.bytes_down,
            epsilon=None,
        )
        self._closed_at, cohort.bytes_up, cohort.bytes_down = now, 0, 0
        self._warn("divergence", monitor.note_loss(self._progress, estimates.get("loss")) or "")
        if respelling := ", ".join(party for party in parties if party in report.respelling):
            self._note = (
                f"some IDs at {respelling} differ from the label holder's in case, spaces or "
                "leading zeros, and were matched all the same"
            )
        self._record(
            record,
            rounds=number,
            sites=parties,
            detail=self._note,
            shared_ids=report.shared_ids,
            metrics_round=number if estimates else None,
            **scores,
        )
        self._log.info(record.line(job.training.rounds), **record.model_dump())


def _estimate(report: Report, name: str) -> Estimate:
    value, low, high = (
        it.get(name, math.nan) for it in (report.metrics, report.lows, report.highs)
    )
    if not math.isfinite(value + low + high):
        return Estimate.without_value("the label holder has too few validation rows for it")
    return Estimate(value, low, high)
