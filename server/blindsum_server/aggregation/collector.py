"""Getting a total: as many attempts at a sum as it takes, with other sites or a wider scale."""

import asyncio
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import BlindsumError
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import fixed_point, layout, overflow, quantization
from blindsum_common.secagg.kinds import (
    EVALUATION,
    FINAL_EVALUATION,
    KIND_NAMES,
    STATISTICS,
    TRAINING,
    Kind,
)
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.protocols.aggregator import Aggregator, SumAbortedError
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.aggregation.cohort import SiteState
from blindsum_server.aggregation.scheduler import Scheduler, groups_of
from blindsum_server.aggregation.secagg_round import STRAGGLER_FACTOR, JobContext, SecAggRound
from blindsum_server.storage.checkpoint import Progress

_FIRST_TRAINING_RANGE, _FIRST_OTHER_RANGE = 2.0**4, 2.0**24
_WIDENING = 2.0**8
_MAX_IMPLAUSIBLE = 5
_ABORTS_TO_REPORT = _MOST_MENDS = _MOST_SHORTFALLS = 3
_LONGEST_PAUSE = 10.0
# One slow member holds up every group, so its deadline stops doubling here.
_MOST_PATIENCE = 4
_FAILURES = (
    fixed_point.RangeExceededError,
    fixed_point.ImplausibleTotalError,
    overflow.WrappedError,
    SumAbortedError,
)


@dataclass(frozen=True)
class Total:
    """One opened sum."""

    plan: Plan
    integers: Array
    survivors: list[str]
    norm: float = 0.0  # Without its noise, where a narrow ring's scale follows it.

    @property
    def noise(self) -> float:
        """The standard deviation of the noise in each coordinate of the first segment."""
        return self.plan.segments[0].noise * math.sqrt(shares_added(self.plan, self.survivors))


@dataclass(frozen=True)
class Aggregate:
    """All that one step of a job opened: a total, or one for each group."""

    totals: list[Total]
    spoiled: list[list[str]]  # The groups that gave none.
    dropped: dict[str, str]  # Why, by site, in any of the attempts.
    impossible: int = 0  # How many of the spoiled groups gave a total that honest sites cannot.

    @property
    def survivors(self) -> list[str]:
        return sorted(site for total in self.totals for site in total.survivors)

    @property
    def values(self) -> Floats:
        summed: Floats = np.sum(
            [fixed_point.decode(it.integers, it.plan) for it in self.totals], axis=0
        )
        return summed

    @property
    def norm(self) -> float:
        """What a narrow ring should hold: room for most groups, which a few cannot stretch."""
        median = statistics.median(total.norm for total in self.totals)
        return median * (1.5 if len(self.totals) > 1 else 1)

    @property
    def noise(self) -> float:
        """The standard deviation of the noise in each coordinate of the first segment."""
        return math.hypot(*(total.noise for total in self.totals))


class Collector:
    """`running` is called whenever an attempt starts, with why earlier ones keep failing."""

    def __init__(
        self, context: JobContext, scheduler: Scheduler, log: Log, running: Callable[[str], None]
    ) -> None:
        self._context = context
        self._study = context.cohort.study
        self._scheduler = scheduler
        self._log = log
        self._running = running
        self._attempts = 0

    async def get(
        self, kind: Kind, round: int, inputs: Sequence[PublicInput], progress: Progress
    ) -> Aggregate:
        """Raises TooFewSitesError, or BlindsumError if no total makes sense.

        A round of training in groups is not repeated for groups that fail, even if all do.
        Statistics are, if too few open for the job's rule.
        """
        job, dropped = self._study.job, dict[str, str]()
        grouped = job.aggregation.grouped
        aborts, implausible, shortfalls, trouble = 0, 0, 0, ""
        while True:
            self._attempts += 1
            seats = await self._scheduler.choose(kind, self._attempts, progress.rounds_done)
            self._running(trouble if aborts >= _ABORTS_TO_REPORT else "")
            self._context.cohort.take_number()
            attempts = [
                SecAggRound(self._context, group, inputs) for group in groups_of(job, seats)
            ]
            draft = self._draft(kind, round, seats, progress)
            outcomes = await self._open_all(attempts, draft)
            if len(attempts) > 1 and not grouped:
                await self._mend(attempts, outcomes, inputs, draft, dropped)
            totals = [outcome for outcome in outcomes if isinstance(outcome, Total)]
            failed = [
                (a, it)
                for a, it in zip(attempts, outcomes, strict=True)
                if not isinstance(it, Total)
            ]
            for attempt in attempts:
                dropped |= attempt.dropped
            unknown = not progress.expected_norm
            widens = self._widen(kind, outcomes, progress)
            finding_scale = unknown and progress.expected_norm
            impossible = sum(isinstance(it, fixed_point.ImplausibleTotalError) for it in outcomes)
            short = (
                kind == STATISTICS and job.aggregation.withstood(len(totals), impossible) is None
            )
            if not (widens or short) and (totals or (grouped and kind == TRAINING)):
                for attempt, error in failed:
                    group, why = ", ".join(attempt.sites), _explain(attempt, error)
                    self._log.warning(f"round {round} goes without the group of {group}: {why}")
                inside = {site for total in totals for site in total.survivors}
                left_out = {site: why for site, why in dropped.items() if site not in inside}
                return Aggregate(totals, [it.sites for it, _ in failed], left_out, impossible)
            attempt, error = failed[0]
            shortfalls += bool(totals) and not widens
            if shortfalls >= _MOST_SHORTFALLS:
                raise BlindsumError(
                    f"{shortfalls} times, too few groups gave statistics for the rule: "
                    f"{_explain(attempt, error)}. Leave that site out, or use "
                    f"{job.quorum_with_spares} sites, which leaves groups to spare"
                )
            aborts += isinstance(error, SumAbortedError) and not widens
            implausible += isinstance(error, fixed_point.ImplausibleTotalError) and not widens
            implausible += isinstance(error, overflow.WrappedError)
            if implausible >= _MAX_IMPLAUSIBLE:
                raise BlindsumError(
                    f"{implausible} totals in a row were impossible, so a site is faulty"
                )
            trouble = f"repeating {KIND_NAMES[kind]} of round {round}: {_explain(attempt, error)}"
            (self._log.info if finding_scale else self._log.warning)(trouble)
            await asyncio.sleep(min(0.02 * (2 ** min(aborts, 10) - 1), _LONGEST_PAUSE))

    async def _mend(
        self,
        attempts: list[SecAggRound],
        outcomes: list[Total | BlindsumError],
        inputs: Sequence[PublicInput],
        draft: Plan,
        dropped: dict[str, str],
    ) -> None:
        """One site that leaves while shares are dealt ends its sum. The others start it again."""
        for _ in range(_MOST_MENDS):
            least = self._study.job.min_sites
            broken = [at for at, it in enumerate(attempts) if len(it.spared) >= least]
            if not broken:
                return
            self._context.cohort.take_number()
            for at in broken:
                dropped |= attempts[at].dropped
                attempts[at] = SecAggRound(self._context, attempts[at].spared, inputs)
            again = await self._open_all([attempts[at] for at in broken], draft)
            for at, outcome in zip(broken, again, strict=True):
                outcomes[at] = outcome

    async def _open_all(
        self, attempts: list[SecAggRound], draft: Plan
    ) -> list[Total | BlindsumError]:
        """Side by side. Once half are done, the rest get as long as a straggler would."""
        if len(attempts) == 1:
            return [await self._open(attempts[0], draft)]
        tasks, began = (
            [asyncio.create_task(self._open(it, draft)) for it in attempts],
            time.monotonic(),
        )
        try:
            pending = set(tasks)
            while 2 * len(pending) > len(tasks):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            grace = max(self._context.phase_seconds, STRAGGLER_FACTOR * (time.monotonic() - began))
            if pending and grace < math.inf:
                seats = self._context.cohort.seats
                waiting = (a for a, task in zip(attempts, tasks, strict=True) if task in pending)
                patience = max(seats[site].patience for it in waiting for site in it.sites)
                await asyncio.wait(pending, timeout=grace * min(patience, _MOST_PATIENCE))
                for attempt, task in zip(attempts, tasks, strict=True):
                    if not task.done():
                        attempt.give_up()
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _open(self, attempt: SecAggRound, draft: Plan) -> Total | BlindsumError:
        try:
            opened = await attempt.run(draft)
            return await off_loop(len(opened.total), self._checked, opened)
        except _FAILURES as error:
            return error.with_traceback(None)  # The frames would keep a total alive.
        finally:
            attempt.bench(self._attempts)

    def _checked(self, opened: Aggregator) -> Total:
        plan, total, survivors = opened.plan, opened.total, opened.survivors
        overflow.widen(total, plan, len(survivors))
        fixed_point.check(total, plan)
        if plan.kind == TRAINING and quantization.tracks_scale(self._study.job):
            return Total(plan, total, survivors, overflow.measure(total, plan, survivors))
        return Total(plan, total, survivors)

    def _draft(self, kind: Kind, round: int, seats: list[SiteState], progress: Progress) -> Plan:
        job, draft = self._study.job, Plan(kind=kind, round=round, clip=progress.clip)
        # Honest sites all calibrate the same noise, and one liar does not move the median.
        standings = (seat.status for seat in seats if seat.status)
        sigma = statistics.median_high(it.noise_multipliers.get(kind, 0.0) for it in standings)
        draft.noise_multiplier, draft.expected_norm = sigma, progress.expected_norm
        if (groups := job.group_count(len(seats))) > 1 and kind in (EVALUATION, FINAL_EVALUATION):
            alone = sum(not (seat.confirmed.everyone or seat.confirmed.peers) for seat in seats)
            factor = layout.noise_factor(job, len(seats) // groups, len(seats), alone)
            units, noise = sum(seat.units for seat in seats), max(sigma, 1e-9) * factor
            draft.resolution = max(layout.resolution_of(job, units, len(seats), noise), 1.0)
        draft.ranges.extend(self._ranges(draft, progress))
        return draft

    def _ranges(self, draft: Plan, progress: Progress) -> list[float]:
        if layout.is_noised(self._study.job, draft.kind):
            return []
        if draft.kind != TRAINING:
            return progress.ranges.setdefault(draft.kind, [_FIRST_OTHER_RANGE])
        parts = len(layout.parts(self._study, draft))
        return progress.ranges.setdefault(TRAINING, [_FIRST_TRAINING_RANGE] * parts)

    def _widen(self, kind: Kind, outcomes: list[Total | BlindsumError], progress: Progress) -> bool:
        """Take a wider scale, if more groups need one than bad sites could have spoiled."""
        given = self._study.job.aggregation
        liars = min(given.tolerate * given.grouped, len(outcomes) - 1)
        narrow = [it for it in outcomes if isinstance(it, fixed_point.RangeExceededError)]
        ranges = progress.ranges.get(kind, [])
        claims = Counter(index for error in narrow for index in error.segments)
        # Fewer groups' word is taken only as far as one widening of the first range.
        trusted = _WIDENING * (_FIRST_TRAINING_RANGE if kind == TRAINING else _FIRST_OTHER_RANGE)
        widened = {
            index: ranges[index] * _WIDENING if count > liars else trusted
            for index, count in claims.items()
            if count > liars or ranges[index] < trusted
        }
        for index, wider in widened.items():
            if wider > layout.MAX_RANGE:
                raise BlindsumError("training has diverged. Lower the learning rate")
            ranges[index] = wider
        wrapped = sorted(it.norm for it in outcomes if isinstance(it, overflow.WrappedError))
        if len(wrapped) > liars:
            progress.expected_norm = min(1.5 * wrapped[-liars - 1], layout.MAX_RANGE)
        return bool(widened) or len(wrapped) > liars


def _explain(attempt: SecAggRound, error: BlindsumError) -> str:
    problem = str(error)
    if isinstance(error, fixed_point.RangeExceededError):
        problem = "its values need a wider scale"
    elif isinstance(error, fixed_point.ImplausibleTotalError):
        problem = f"its total was discarded, because {error}"
    return problem + "".join(f"; {site} dropped ({why})" for site, why in attempt.dropped.items())
