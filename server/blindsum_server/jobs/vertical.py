"""A vertical job at the coordinator, which relays sealed messages and records finished rounds."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from blindsum_common.algorithms.training import monitor
from blindsum_common.errors import BlindsumError
from blindsum_common.metrics import Estimate, scores_of
from blindsum_common.results.summary import RoundRecord
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Signal
from blindsum_common.v1.vertical_pb2 import Envelope, Report
from blindsum_server.aggregation.cohort import Cohort, reason_text
from blindsum_server.aggregation.scheduler import Demand
from blindsum_server.jobs.base import BaseRunner

_MAX_FAILURES_IN_A_ROW = 4


class VerticalAttempt:
    """One attempt at the job's remaining rounds. It ends for all as soon as any party is lost."""

    def __init__(self, cohort: Cohort, parties: Sequence[str], patience: float) -> None:
        self.faulty = False  # Whether it ended by a failure, rather than by an absence.
        self._cohort = cohort
        self._number = cohort.take_number()
        self._parties = parties
        self._patience = patience
        self._reports: dict[str, Report] = {}
        self._trouble = ""
        cohort.listen(parties, self)

    async def open(self, recorded: int) -> None:
        """Gather the parties' keys, and tell them the last round that was recorded."""
        cohort = self._cohort
        self._tell_all(Instruction(send_keys=Signal()))
        await self._until(lambda: all(cohort.has_keys(it, self._number) for it in self._parties))
        roster = [cohort.keys_of(party) for party in self._parties]
        plan = Plan(number=self._number, round=recorded, roster=roster)
        self._tell_all(Instruction(plan=plan.SerializeToString()))

    async def round(self, number: int) -> dict[str, Report]:
        """Each party's report, once all have stored the round."""
        self._reports = {}
        self._tell_all(Instruction(round=number))
        await self._until(lambda: len(self._reports) == len(self._parties))
        return self._reports

    def close(self) -> None:
        self._tell_all(Instruction(abort=Signal()))
        self._cohort.listen(self._parties, None)

    def receive(self, site: str, contribution: Contribution) -> None:
        step, envelope = contribution.WhichOneof("step"), contribution.envelope
        if contribution.number != self._number or self._trouble:
            return
        if step == "envelope" and envelope.peer in self._parties:
            passed = Instruction(envelope=Envelope(peer=site, sealed=envelope.sealed))
            self._tell(envelope.peer, passed)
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
        """Wait for a condition. Only silence times out, since matching IDs can take very long."""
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
        for party in self._parties:
            self._tell(party, instruction)

    def _tell(self, party: str, instruction: Instruction) -> None:
        instruction.number = self._number
        self._cohort.instruct(party, instruction)


class VerticalRunner(BaseRunner):
    """Runs a vertical job, going back to its last recorded round whenever an attempt fails."""

    async def _work(self) -> str:
        await self._recruit()
        self._least_loss: float | None = None
        rounds, failures, self._note = self._job.training.rounds, 0, ""
        timers = self._context.phase_seconds < math.inf
        while self._summary.rounds < rounds:
            parties = await self._scheduler.choose(Demand())
            self._run(self._note)
            attempt = VerticalAttempt(
                self.cohort, parties, self._job.training.timeout if timers else math.inf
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
        estimates = {
            name: _estimate(report, name) for name in job.task.metric_names if report.metrics
        }
        scores = scores_of(estimates).model_dump()
        up, down = cohort.take_traffic()
        record = RoundRecord(
            **scores,
            round=number,
            seconds=now - self._closed_at,
            sites=len(parties),
            participants=parties,
            dropped={},
            bytes_up=up,
            bytes_down=down,
            epsilon=None,
        )
        self._closed_at = now
        self._least_loss, warnings = monitor.watch_loss(self._least_loss, estimates.get("loss"))
        self._warn("divergence", warnings.get("divergence", ""))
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
