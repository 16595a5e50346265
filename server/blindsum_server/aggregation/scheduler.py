"""Waiting for a job's sites, and choosing those of each sum."""

import asyncio
import random
import time
from collections.abc import Callable, Collection, Mapping

from blindsum_common.errors import BlindsumError
from blindsum_common.job.spec import Job
from blindsum_common.secagg.kinds import TRAINING, Kind
from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.text import count_of
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, DECISION_PENDING, DECISION_PREPARING
from blindsum_server.aggregation.cohort import Cohort, ConnectCohort, SiteState
from blindsum_server.membership.registry import Registry

_RECHECK_SECONDS = 1.0
# Looking at every site for every answer would cost the square of their number.
_SECONDS_A_SITE = 2e-4
_MOST_NAMED = 20
_MOST_SUMMONS = 10
_SPENT = "too few sites have any of the job's budget left"
# Statistics and scores gain little from more sites than this, unless training has more.
_MOST_TO_MEASURE = 1000


class TooFewSitesError(BlindsumError):
    """No more sums can be opened, however long the job waits."""


class RetiredError(TooFewSitesError):
    """That is because sites have spent the job's epsilon, which is a good end."""


class Scheduler:
    """`say` is told for whom the job waits."""

    def __init__(self, cohort: Cohort, registry: Registry, say: Callable[[str], None]) -> None:
        self._cohort = cohort
        self._job = cohort.study.job
        self._registry = registry
        self._say = say

    async def recruit(self, earlier: Collection[str]) -> None:
        """Return when the job can start, or go on with the sites that accepted it `earlier`."""
        job, seats, deadline = self._job, self._cohort.seats, time.monotonic() + self._job.wait
        for site in earlier:
            self._cohort.seat(site)
        while True:
            enrolled = [member.name for member in self._registry.sites()]
            expected = earlier or job.sites or enrolled
            silent = [s for s in expected if s not in seats or not _answered(seats[s])]
            ready = sum(seat.ready for seat in seats.values())
            loading = any(seat.fresh and seat.says(DECISION_PREPARING) for seat in seats.values())
            late = time.monotonic() >= deadline
            if earlier and (late or not silent):
                return
            declined = [seats[s] for s in job.sites or [] if s in seats and seats[s].declined]
            if declined and job.all_sites and not earlier:
                if late or not any(_about_to_answer(seats.get(site)) for site in silent):
                    raise TooFewSitesError(self._named_refusal(declined))
            elif ready >= job.quorum and (not silent or (late and not loading and not job.sites)):
                return
            if not earlier:
                invited = [] if job.sites else self._registry.invited_sites()
                refused = any(seat.declined for seat in seats.values())
                if ready + len(silent + invited) < job.quorum and (refused or late):
                    # The others' answers belong in the explanation, if they are on their way.
                    if late or not any(_about_to_answer(seats.get(site)) for site in silent):
                        raise TooFewSitesError(self._shortage(ready + len(silent + invited)))
                elif ready + len(silent) < job.quorum:
                    silent += invited
            more = job.quorum - ready - len(silent)
            self._say(self._waiting_for(silent, enrolled, more))
            await self._cohort.change(_RECHECK_SECONDS)
            await asyncio.sleep(_SECONDS_A_SITE * len(enrolled))

    async def choose(
        self, kind: Kind, attempt: int, rounds_done: Mapping[str, int]
    ) -> list[SiteState]:
        """The sites of the next sum. Pauses while too few are online."""
        job = self._job
        while True:
            willing = [seat for seat in self._cohort.seats.values() if not seat.declined]
            able = [seat for seat in willing if self._has_budget(seat, kind, rounds_done)]
            ready = [seat for seat in able if seat.available(kind)]
            if len(ready) >= job.quorum:
                break
            if len(able) < job.quorum:
                if len(able) < len(willing):
                    raise RetiredError(_SPENT)
                raise TooFewSitesError(self._shortage(len(able)))
            absent = [seat.site for seat in able if not seat.available(kind)]
            self._say(f"paused, {self._waiting_for(absent, absent, 0)}")
            await self._cohort.change(None)

        # A suspended site is probably a bad one, so a round without it needs one spare group less.
        trusted = [seat for seat in ready if not seat.suspended]
        enough = max(
            job.quorum_with_spares - (len(ready) - len(trusted)) * job.group_size, job.quorum
        )
        ready = trusted if len(trusted) >= enough else ready
        accepted = sum(seat.says(DECISION_ACCEPTED) for seat in willing)
        size = max(enough, sum_size(job, kind, accepted))
        # Sampling in turns keeps each site within its public limit of rounds.
        random.SystemRandom().shuffle(ready)
        ready.sort(
            key=lambda s: (
                max(s.benched_until, attempt),
                rounds_done.get(s.site, 0) + s.passed_over,
            )
        )
        rested = sum(seat.benched_until <= attempt for seat in ready)
        return sorted(ready[: min(size, max(rested, enough))], key=lambda seat: seat.site)

    def _has_budget(self, seat: SiteState, kind: Kind, rounds_done: Mapping[str, int]) -> bool:
        """As far as is known: a site that has not answered yet may have."""
        limited = kind == TRAINING and self._job.privacy.enabled
        if limited and rounds_done.get(seat.site, 0) >= self._job.rounds_per_site:
            return False
        return not (seat.status and seat.says(DECISION_ACCEPTED)) or (
            kind in seat.status.noise_multipliers
        )

    def _waiting_for(self, sites: list[str], enrolled: Collection[str], more: int) -> str:
        def why(site: str) -> str:
            seat = self._cohort.seats.get(site)
            if seat is None or seat.session is None:
                return "offline" if site in enrolled else "not enrolled"
            if seat.fresh and seat.status and seat.says(DECISION_PENDING):
                if seat.status.reason.rule == "trust":
                    return "must confirm its partners, with `blindsum client trust`"
                return "needs its administrator's approval"
            return "resting" if seat.ready else "preparing"

        named = [f"{site} ({why(site)})" for site in sorted(sites)[:_MOST_NAMED]]
        named += [f"{len(sites) - _MOST_NAMED} others"] * (len(sites) > _MOST_NAMED)
        named += [f"{count_of(more, 'more site')} to enrol"] * (more > 0)
        return f"waiting for {', '.join(named)}"

    def _named_refusal(self, seats: list[SiteState]) -> str:
        if len(self._job.sites or []) - len(seats) < self._job.quorum:
            return self._shortage(len(self._job.sites or []) - len(seats))
        refusals = [f"{seat.site} refused ({self._cohort.refusal(seat)})" for seat in seats]
        return (
            f"the job names sites that will not take part: {'; '.join(refusals[:_MOST_NAMED])}. "
            "Nothing was spent. Set aggregation.min_sites to say that fewer will do"
        )

    def _shortage(self, most: int) -> str:
        seats = sorted(self._cohort.seats.values(), key=lambda seat: seat.site)
        refusals = [f"{s.site} refused ({self._cohort.refusal(s)})" for s in seats if s.declined]
        what = "a round of its groups" if self._job.aggregation.grouped else "a sum"
        what = "a vertical job" if self._job.vertical else what
        head = f"{what} needs {self._job.quorum} sites, and only {most} can take part"
        return f"{head}: {'; '.join(refusals[:_MOST_NAMED]) or 'enrol more'}"


class OnDemandScheduler(Scheduler):
    """Chooses from a simulated population, whose sites exist only once they are connected."""

    def __init__(
        self,
        cohort: Cohort,
        registry: Registry,
        say: Callable[[str], None],
        connect_cohort: ConnectCohort,
    ) -> None:
        super().__init__(cohort, registry, say)
        self._connect_cohort = connect_cohort

    async def recruit(self, earlier: Collection[str]) -> None:
        """Nobody is there yet."""

    async def choose(
        self, kind: Kind, attempt: int, rounds_done: Mapping[str, int]
    ) -> list[SiteState]:
        for _ in range(_MOST_SUMMONS):
            seats = [self._cohort.seat(site) for site in await self._connect_cohort(kind)]
            while not all(map(_answered, seats)):
                await self._cohort.change(None)
            willing = [seat for seat in seats if seat.ready and not seat.suspended]
            able = [seat for seat in willing if self._has_budget(seat, kind, rounds_done)]
            if len(able) >= self._job.quorum:
                return able
        if len(able) < len(willing):
            raise RetiredError(_SPENT)
        raise TooFewSitesError(self._shortage(len(able)))


def _answered(seat: SiteState) -> bool:
    return seat.ready or seat.declined


def _about_to_answer(seat: SiteState | None) -> bool:
    return bool(seat and seat.session and not seat.says(DECISION_PENDING))


def sum_size(job: Job, kind: Kind, sites: int) -> int:
    """How many of so many sites are asked."""
    return min(max(job.cohort_size(sites), _MOST_TO_MEASURE * (kind != TRAINING)), sites)


def groups_of(job: Job, seats: list[SiteState]) -> list[list[SiteState]]:
    """Drawn afresh and in secret, so that no site can count on its company."""
    count, shuffled = job.group_count(len(seats)), random.SystemRandom().sample(seats, len(seats))
    return [
        sorted(shuffled[at::count][:MAX_SITES], key=lambda seat: seat.site) for at in range(count)
    ]
