"""Getting the total of a step: as many runs of secure aggregation as it takes."""

import asyncio
import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from blindsum_common.algorithms.base import Step
from blindsum_common.errors import BlindsumError
from blindsum_common.privacy.query import Parameters, Query
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import fixed_point, layout, overflow, quantization
from blindsum_common.secagg.aggregate import Aggregate, GroupTotal
from blindsum_common.secagg.fixed_point import ImplausibleTotalError, RangeExceededError
from blindsum_common.secagg.overflow import WrappedError
from blindsum_common.secagg.protocols.aggregator import Aggregator, SumAbortedError
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.aggregation.history import SumHistory
from blindsum_server.aggregation.scheduler import Demand, Scheduler, groups_of
from blindsum_server.aggregation.secagg_round import STRAGGLER_FACTOR, JobContext, SecAggRound

_FIRST_UPDATE_RANGE, _FIRST_OTHER_RANGE = 2.0**4, 2.0**24
_WIDENING = 2.0**8
# A narrow ring's scale follows the totals up at once, but down no faster than this.
_NORM_DECAY = 0.8
_MAX_IMPLAUSIBLE = 5
_ABORTS_TO_REPORT = _MOST_RESTARTS = _MOST_SHORTFALLS = 3
_LONGEST_PAUSE = 10.0
# One slow member holds up every group, so its deadline stops doubling here.
_MOST_PATIENCE = 4

Outcome: TypeAlias = GroupTotal | BlindsumError


class Collector:
    """Opens a job's sums, and repeats them with other sites or a wider scale where it must.

    `running` is called whenever an attempt starts, with why earlier ones keep failing. No plan is
    sent until `saved` has returned, which it does once the last total is stored.
    """

    def __init__(
        self,
        context: JobContext,
        scheduler: Scheduler,
        history: SumHistory,
        log: Log,
        running: Callable[[str], None],
        saved: Callable[[], Awaitable[None]],
    ) -> None:
        self._context = context
        self._cohort = context.cohort
        self._job = context.cohort.study.job
        self._scheduler = scheduler
        self._history = history
        self._log = log
        self._running = running
        self._saved = saved
        self._cohort.skip_numbers(history.last_number)
        if history.rounds_done:  # The job was interrupted, probably in a sum.
            history.lost_runs += 1

    def history(self) -> SumHistory:
        """A copy for a checkpoint, which later sums leave as it is."""
        return self._history.model_copy(update={"last_number": self._cohort.last_number}, deep=True)

    async def collect(self, step: Step, inputs: Sequence[PublicInput]) -> Aggregate:
        """Open a step's sum. Raises TooFewSitesError, or BlindsumError if no total makes sense.

        A model update in groups is not repeated for groups that fail, even if all do. A robust
        query is, if too few open for the job's rule.
        """
        job, dropped, names = self._job, dict[str, str](), [query.name for query in step.queries]
        is_update, robust = bool(step.queries[0].update), any(it.robust for it in step.queries)
        demand = Demand(names, is_update, self._history.rounds_done, step.suspended)
        aborts, implausible, shortfalls, trouble = 0, 0, 0, ""
        while True:
            sites = await self._scheduler.choose(demand)
            self._running(trouble if aborts >= _ABORTS_TO_REPORT else "")
            draft = self._draft(step, sites)
            # Whatever ended an earlier attempt may end this one, unless it has a threshold.
            draft.all_or_nothing = not trouble and layout.suits_all_or_nothing(
                job, step.queries, self._history.lost_runs
            )
            runs, outcomes = await self._attempt(sites, inputs, draft, dropped)
            totals = [outcome for outcome in outcomes if isinstance(outcome, GroupTotal)]
            failed = [
                (run, it)
                for run, it in zip(runs, outcomes, strict=True)
                if isinstance(it, BlindsumError)
            ]
            had_scale = bool(self._history.expected_norm)
            widens = self._widen(step, outcomes)
            impossible = sum(isinstance(it, ImplausibleTotalError) for it in outcomes)
            enough = job.aggregation.withstood(len(totals), impossible) is not None
            usable = enough if robust else bool(totals) or (job.aggregation.grouped and is_update)
            if usable and not widens:
                for run, error in failed:
                    group, why = ", ".join(run.sites), _explain(run, error)
                    self._log.warning(
                        f"round {step.round} goes without the group of {group}: {why}"
                    )
                inside = {site for total in totals for site in total.survivors}
                aggregate = Aggregate(
                    totals,
                    [run.sites for run, _ in failed],
                    {site: why for site, why in dropped.items() if site not in inside},
                    impossible,
                    {
                        site: it
                        for run in runs
                        for site, it in run.seconds.items()
                        if site in inside
                    },
                )
                if is_update:
                    self._note_round(aggregate, enough)
                return aggregate

            run, error = failed[0]
            # A site that is away or slow is waited for. One that spoils its group's sum is not.
            spoilt = any(
                not isinstance(it, SumAbortedError) or each.conduct.at_fault - each.conduct.late
                for each, it in failed
            )
            shortfalls += bool(totals and spoilt and not widens)
            if shortfalls >= _MOST_SHORTFALLS:
                raise BlindsumError(
                    f"{shortfalls} times, too few groups gave statistics for the rule: "
                    f"{_explain(run, error)}. Leave that site out, or use "
                    f"{job.quorum_with_spares} sites, which leaves groups to spare"
                )
            if isinstance(error, SumAbortedError) and not widens:
                aborts += 1
            if isinstance(error, WrappedError) or (
                isinstance(error, ImplausibleTotalError) and not widens
            ):
                implausible += 1
            if implausible >= _MAX_IMPLAUSIBLE:
                raise BlindsumError(
                    f"{implausible} totals in a row were impossible, so a site is faulty"
                )
            trouble = (
                f"repeating {' and '.join(names)} of round {step.round}: {_explain(run, error)}"
            )
            found_scale = not had_scale and self._history.expected_norm
            (self._log.info if found_scale else self._log.warning)(trouble)
            await asyncio.sleep(min(0.02 * (2 ** min(aborts, 10) - 1), _LONGEST_PAUSE))

    async def _attempt(
        self, sites: list[str], inputs: Sequence[PublicInput], draft: Plan, dropped: dict[str, str]
    ) -> tuple[list[SecAggRound], list[Outcome]]:
        """Run secure aggregation in each group, and add those who drop out to `dropped`.

        One site ends its run by leaving while shares are dealt, or if the run is all or nothing.
        In a cohort that is split only for its size, the others start again at once, with a
        threshold.
        """
        runs = self._runs(groups_of(self._job, sites), inputs)
        outcomes = await self._open_all(runs, draft)
        self._history.lost_runs += any(
            run.may_be_paid and isinstance(it, BlindsumError)
            for run, it in zip(runs, outcomes, strict=True)
        )
        draft.all_or_nothing = False
        restarts = _MOST_RESTARTS if len(runs) > 1 and not self._job.aggregation.grouped else 0
        for _ in range(restarts):
            broken = [at for at, run in enumerate(runs) if len(run.spared) >= self._job.min_sites]
            if not broken:
                break
            again = self._runs([runs[at].spared for at in broken], inputs)
            for at, run, outcome in zip(
                broken, again, await self._open_all(again, draft), strict=True
            ):
                dropped |= runs[at].dropped
                runs[at], outcomes[at] = run, outcome
        for run in runs:
            dropped |= run.dropped
        return runs, outcomes

    def _runs(self, groups: list[list[str]], inputs: Sequence[PublicInput]) -> list[SecAggRound]:
        number, patience = self._cohort.take_number(), self._scheduler.patience
        return [SecAggRound(self._context, number, patience(group), inputs) for group in groups]

    async def _open_all(self, runs: list[SecAggRound], draft: Plan) -> list[Outcome]:
        """Run all side by side. Once half are done, the rest get as long as a straggler would."""
        if len(runs) == 1:
            return [await self._open(runs[0], draft)]
        began = time.monotonic()
        tasks = [asyncio.create_task(self._open(run, draft)) for run in runs]
        try:
            pending = set(tasks)
            while 2 * len(pending) > len(tasks):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            grace = max(self._context.phase_seconds, STRAGGLER_FACTOR * (time.monotonic() - began))
            if pending and grace < math.inf:
                waiting = (run for run, task in zip(runs, tasks, strict=True) if task in pending)
                patience = max(max(run.patience.values()) for run in waiting)
                await asyncio.wait(pending, timeout=grace * min(patience, _MOST_PATIENCE))
                for run, task in zip(runs, tasks, strict=True):
                    if not task.done():
                        run.give_up()
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _open(self, run: SecAggRound, draft: Plan) -> Outcome:
        try:
            opened = await run.run(draft, self._saved)
            return await off_loop(len(opened.total), self._checked, opened)
        except (RangeExceededError, ImplausibleTotalError, WrappedError, SumAbortedError) as error:
            return error.with_traceback(None)  # The frames would keep a total alive.
        finally:
            self._scheduler.back_off(run.conduct)

    def _checked(self, opened: Aggregator) -> GroupTotal:
        plan, total, survivors = opened.plan, opened.total, opened.survivors
        overflow.widen(total, plan, len(survivors))
        fixed_point.check(total, plan)
        update = self._cohort.study.queries[plan.queries[0]].update
        if update and update.compressor.packing == quantization.RING:
            return GroupTotal(plan, total, survivors, overflow.measure(total, plan, survivors))
        return GroupTotal(plan, total, survivors)

    def _draft(self, step: Step, sites: list[str]) -> Plan:
        """The coordinator's choices for a plan, which all the groups share."""
        job, states = self._job, [self._cohort.sites[site] for site in sites]
        draft = Plan(round=step.round, clip=step.clip, expected_norm=self._history.expected_norm)
        groups = job.group_count(len(sites))
        for query in step.queries:
            # Honest sites all calibrate the same noise, and one liar does not move the median.
            claims = (
                it.status.noise_multipliers.get(query.name, 0.0) for it in states if it.status
            )
            sigma = statistics.median_high(claims)
            draft.queries.append(query.name)
            draft.noise_multipliers.append(sigma)
            draft.ranges.extend(self._ranges(query, step))
            if query.binned and groups > 1:  # All groups must use the same bins.
                alone = sum(not (it.confirmed.everyone or it.confirmed.peers) for it in states)
                factor = layout.noise_factor(job, len(sites) // groups, len(sites), alone)
                units, noise = sum(it.units for it in states), max(sigma, 1e-9) * factor
                draft.resolution = max(layout.resolution_of(job, units, len(sites), noise), 1.0)
        return draft

    def _ranges(self, query: Query, step: Step) -> list[float]:
        """The history's own list of a query's ranges. A query with noise has none."""
        if query.noised_by_gate(self._job.privacy):
            return []
        first = [_first_range(query)] * len(query.segments(Parameters(step.round)))
        ranges = self._history.ranges.setdefault(query.name, first)
        for index, least in enumerate(step.least_ranges):
            ranges[index] = max(ranges[index], least)
        return ranges

    def _widen(self, step: Step, outcomes: list[Outcome]) -> bool:
        """Take a wider scale, if more groups need one than bad sites could have spoiled."""
        given = self._job.aggregation
        liars = min(given.tolerate, len(outcomes) - 1) if given.grouped else 0
        exceeded = [it for it in outcomes if isinstance(it, RangeExceededError)]
        claims = Counter(index for error in exceeded for index in error.segments)
        places, widened = itertools.count(), False
        for query in step.queries:
            # Fewer groups' word is taken only as far as one widening of the first range.
            ranges, trusted = self._ranges(query, step), _WIDENING * _first_range(query)
            for index, place in zip(range(len(ranges)), places, strict=False):
                if claims[place] > liars or (claims[place] and ranges[index] < trusted):
                    wider = ranges[index] * _WIDENING if claims[place] > liars else trusted
                    if wider > layout.MAX_RANGE:
                        raise BlindsumError("training has diverged. Lower the learning rate")
                    ranges[index], widened = wider, True
        wrapped = sorted(it.norm for it in outcomes if isinstance(it, WrappedError))
        if len(wrapped) > liars:
            self._history.expected_norm = min(1.5 * wrapped[-liars - 1], layout.MAX_RANGE)
        return widened or len(wrapped) > liars

    def _note_round(self, aggregate: Aggregate, trusted: bool) -> None:
        """Count the round for each of its sites, and let a narrow ring's scale follow its total."""
        history = self._history
        for site in itertools.chain(aggregate.survivors, *aggregate.spoiled):
            history.rounds_done[site] = history.rounds_done.get(site, 0) + 1
        if trusted:
            # There should be room for most groups, which a few cannot stretch.
            norm = statistics.median(total.norm for total in aggregate.totals)
            norm *= 1.5 if len(aggregate.totals) > 1 else 1
            norm = max(norm, _NORM_DECAY * history.expected_norm)
            history.expected_norm = min(norm, layout.MAX_RANGE)


def _first_range(query: Query) -> float:
    return _FIRST_UPDATE_RANGE if query.update else _FIRST_OTHER_RANGE


def _explain(run: SecAggRound, error: BlindsumError) -> str:
    problem = str(error)
    if isinstance(error, RangeExceededError):
        problem = "its values need a wider scale"
    elif isinstance(error, ImplausibleTotalError):
        problem = f"its total was discarded, because {error}"
    return problem + "".join(f"; {site} dropped ({why})" for site, why in run.dropped.items())
