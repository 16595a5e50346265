"""Waiting for a job's sites, and choosing those of each sum."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from blindsum_common.algorithms.base import BudgetSpentError, TooFewSitesError
from blindsum_common.job.spec import Job
from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.text import count_of
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, DECISION_PENDING, DECISION_PREPARING
from blindsum_server.aggregation.cohort import Cohort, ConnectCohort, SiteState
from blindsum_server.aggregation.secagg_round import Conduct
from blindsum_server.membership.registry import Registry

_RECHECK_SECONDS = 1.0
# Looking at every site for every answer would cost the square of their number.
_SECONDS_A_SITE = 2e-4
_MOST_NAMED = 20
_MOST_COHORTS_TRIED = 10
_SPENT = "too few sites have any of the job's budget left"
# Statistics and scores gain little from more sites than this, unless training has more.
_MOST_TO_MEASURE = 1000
_LONGEST_BACK_OFF = 64  # In attempts at a sum.


@dataclass(frozen=True)
class Demand:
    """What the sites of the next sum are needed for."""

    queries: Sequence[str] = ()
    is_update: bool = False
    rounds_done: Mapping[str, int] = field(default_factory=dict)  # By site.
    suspended: Collection[str] = ()


@dataclass
class _Reliability:
    """How one site has behaved in the job's sums so far."""

    strikes: int = 0  # Sums that it has spoiled or missed in a row.
    back_at: int = 0  # The first attempt at a sum that it may join again.
    passed_over: int = 0  # Rounds in which it was asked, and not waited for.
    patience: float = 1.0  # Doubles whenever it is late.


class Scheduler:
    """Chooses each sum's sites. While it waits, it tells `say` for whom."""

    def __init__(self, cohort: Cohort, registry: Registry, say: Callable[[str], None]) -> None:
        self._cohort = cohort
        self._job = cohort.study.job
        self._registry = registry
        self._say = say
        self._reliability: defaultdict[str, _Reliability] = defaultdict(_Reliability)
        self._attempt = 0

    async def recruit(self, earlier: Collection[str]) -> None:
        """Wait until enough sites have accepted the job, or for those that did so `earlier`."""
        job, states, deadline = self._job, self._cohort.sites, time.monotonic() + self._job.wait
        self._cohort.expect(earlier)
        while True:
            enrolled = [member.name for member in self._registry.sites()]
            expected = earlier or job.sites or enrolled
            silent = [s for s in expected if s not in states or not _answered(states[s])]
            ready = sum(state.ready for state in states.values())
            loading = any(
                state.fresh and state.says(DECISION_PREPARING) for state in states.values()
            )
            late = time.monotonic() >= deadline
            if earlier and (late or not silent):
                return
            declined = [states[s] for s in job.sites or [] if s in states and states[s].declined]
            if declined and job.all_sites and not earlier:
                if late or not any(_about_to_answer(states.get(site)) for site in silent):
                    raise TooFewSitesError(self._named_refusal(declined))
            elif ready >= job.quorum and (not silent or (late and not loading and not job.sites)):
                return
            if not earlier:
                invited = [] if job.sites else self._registry.invited_sites()
                refused = any(state.declined for state in states.values())
                if ready + len(silent + invited) < job.quorum and (refused or late):
                    # The others' answers belong in the explanation, if they are on their way.
                    if late or not any(_about_to_answer(states.get(site)) for site in silent):
                        raise TooFewSitesError(self._shortage(ready + len(silent + invited)))
                elif ready + len(silent) < job.quorum:
                    silent += invited
            more = job.quorum - ready - len(silent)
            self._say(self._waiting_for(silent, enrolled, more))
            await self._cohort.change(_RECHECK_SECONDS)
            await asyncio.sleep(_SECONDS_A_SITE * len(enrolled))

    async def choose(self, demand: Demand) -> list[str]:
        """The sites of the next sum. This waits while too few are online."""
        job = self._job
        self._attempt += 1
        while True:
            willing = [state for state in self._cohort.sites.values() if not state.declined]
            able = [state for state in willing if self._has_budget(state, demand)]
            ready = [state.site for state in able if state.available(demand.queries)]
            if len(ready) >= job.quorum:
                break
            if len(able) < job.quorum:
                if len(able) < len(willing):
                    raise BudgetSpentError(_SPENT)
                raise TooFewSitesError(self._shortage(len(able)))
            absent = [state.site for state in able if state.site not in ready]
            enrolled = {member.name for member in self._registry.sites()}
            self._say(f"paused, {self._waiting_for(absent, enrolled, 0)}")
            await self._cohort.change(_RECHECK_SECONDS)  # No event tells of a revocation.
            await asyncio.sleep(_SECONDS_A_SITE * len(enrolled))

        # A suspended site is probably a bad one, so a round without it needs one spare group less.
        trusted = [site for site in ready if site not in demand.suspended]
        enough = max(
            job.quorum_with_spares - (len(ready) - len(trusted)) * job.group_size, job.quorum
        )
        ready = trusted if len(trusted) >= enough else ready
        accepted = sum(state.says(DECISION_ACCEPTED) for state in willing)
        size = max(enough, sum_size(job, demand.is_update, accepted))

        def turn(site: str) -> tuple[int, int]:
            """Sampling in turns keeps each site within its public limit of rounds."""
            record = self._reliability[site]
            asked = demand.rounds_done.get(site, 0) + record.passed_over
            return max(record.back_at, self._attempt), asked

        random.SystemRandom().shuffle(ready)
        ready.sort(key=turn)
        rested = sum(self._reliability[site].back_at <= self._attempt for site in ready)
        return sorted(ready[: min(size, max(rested, enough))])

    def patience(self, sites: Iterable[str]) -> dict[str, float]:
        """The factor by which each of these sites' deadlines are stretched."""
        return {site: self._reliability[site].patience for site in sites}

    def back_off(self, conduct: Conduct) -> None:
        """Leave a site that keeps spoiling sums out of more and more of them."""
        for site in conduct.sites:
            record = self._reliability[site]
            if site in conduct.at_fault:
                pause = min(2**record.strikes, _LONGEST_BACK_OFF)
                # The repeat of a sum that failed does not count towards the pause.
                record.back_at = self._attempt + pause + (0 if conduct.opened else 1)
                record.strikes = min(record.strikes + 1, 10)
            elif conduct.opened:
                record.strikes = 0
            if site in conduct.late:
                record.patience = min(2 * record.patience, 2.0**20)
            if site in conduct.passed_over:
                record.passed_over += 1

    def _has_budget(self, state: SiteState, demand: Demand) -> bool:
        """Whether a site can pay for the sum. One that has not answered yet is taken to."""
        limited = demand.is_update and self._job.privacy.enabled
        if limited and demand.rounds_done.get(state.site, 0) >= self._job.rounds_per_site:
            return False
        if not (state.status and state.says(DECISION_ACCEPTED)):
            return True
        return all(name in state.status.noise_multipliers for name in demand.queries)

    def _waiting_for(self, sites: list[str], enrolled: Collection[str], more: int) -> str:
        def why(site: str) -> str:
            state = self._cohort.sites.get(site)
            if site not in enrolled:
                return "revoked, until it has a new invite" if state else "not enrolled"
            if state is None or state.session is None:
                return "offline"
            if state.fresh and state.status and state.status.reason.rule == "storage":
                return "cannot write to its disk, which may be full"
            if state.lacks_data:
                return "its dataset is missing or has changed; its log has more"
            if state.fresh and state.status and state.says(DECISION_PENDING):
                if state.status.reason.rule == "trust":
                    return "must confirm its partners, with `blindsum client trust`"
                return "needs its administrator's approval"
            return "resting" if state.ready else "preparing"

        named = [f"{site} ({why(site)})" for site in sorted(sites)[:_MOST_NAMED]]
        if len(sites) > _MOST_NAMED:
            named.append(f"{len(sites) - _MOST_NAMED} others")
        if more > 0:
            advice = self._job.advice_for(self._job.quorum - more)
            named.append(f"{count_of(more, 'more site')} to enrol{advice}")
        return f"waiting for {', '.join(named)}"

    def _named_refusal(self, states: list[SiteState]) -> str:
        if len(self._job.sites or []) - len(states) < self._job.quorum:
            return self._shortage(len(self._job.sites or []) - len(states))
        refusals = [f"{state.site} refused ({self._cohort.refusal(state)})" for state in states]
        return (
            f"the job names sites that will not take part: {'; '.join(refusals[:_MOST_NAMED])}. "
            "Nothing was spent. Set aggregation.min_sites to say that fewer will do"
        )

    def _shortage(self, most: int) -> str:
        states = sorted(self._cohort.sites.values(), key=lambda state: state.site)
        refusals = [f"{s.site} refused ({self._cohort.refusal(s)})" for s in states if s.declined]
        what = "a round of its groups" if self._job.aggregation.grouped else "a sum"
        what = "a vertical job" if self._job.vertical else what
        head = f"{what} needs {self._job.quorum} sites, and only {most} can take part"
        why = "; ".join(refusals[:_MOST_NAMED]) or "enrol more"
        return f"{head}: {why}{self._job.advice_for(most)}"


class OnDemandScheduler(Scheduler):
    """Chooses from a simulated population, whose sites exist only once they are connected."""

    def __init__(
        self, cohort: Cohort, registry: Registry, say: Callable[[str], None], connect: ConnectCohort
    ) -> None:
        super().__init__(cohort, registry, say)
        self._connect = connect

    async def recruit(self, earlier: Collection[str]) -> None:
        """Return at once, since sites are connected only for the sum that they are chosen for."""

    async def choose(self, demand: Demand) -> list[str]:
        states = self._cohort.sites
        for _ in range(_MOST_COHORTS_TRIED):
            sites = await self._connect(demand.is_update)
            self._cohort.expect(sites)
            while not all(_answered(states[site]) or states[site].lacks_data for site in sites):
                await self._cohort.change(None)
            willing = [it for it in sites if states[it].ready and it not in demand.suspended]
            able = [site for site in willing if self._has_budget(states[site], demand)]
            if len(able) >= self._job.quorum:
                return able
        if len(able) < len(willing):
            raise BudgetSpentError(_SPENT)
        raise TooFewSitesError(self._shortage(len(able)))


def _answered(state: SiteState) -> bool:
    return state.ready or state.declined


def _about_to_answer(state: SiteState | None) -> bool:
    return bool(state and state.session and not state.says(DECISION_PENDING))


def sum_size(job: Job, is_update: bool, sites: int) -> int:
    """How many sites are asked for a sum, out of `sites`."""
    size = job.cohort_size(sites)
    return min(size if is_update else max(size, _MOST_TO_MEASURE), sites)


def groups_of(job: Job, sites: list[str]) -> list[list[str]]:
    """Split sites into groups.

    For a robust rule that is done afresh and in secret, so that no site can count on its company.
    Otherwise the same sites make the same groups, in which they already know each other's keys.
    """
    count, order = job.group_count(len(sites)), sorted(sites)
    if job.aggregation.grouped:
        random.SystemRandom().shuffle(order)
    return [sorted(order[at::count][:MAX_SITES]) for at in range(count)]
