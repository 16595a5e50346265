"""Getting a total: as many attempts at a sum as it takes, with other sites or a wider scale."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from blindsum.arrays import Array, Floats
from blindsum.errors import BlindsumError
from blindsum.log import Log
from blindsum.public_input import PublicInput
from blindsum.sums import layout, ring
from blindsum.sums.aggregator import SumAbortedError
from blindsum.sums.kinds import KIND_NAMES, TRAINING, Kind
from blindsum.threads import off_loop
from blindsum.v1.sum_pb2 import Plan
from blindsum_server.checkpoint import Progress
from blindsum_server.scheduler import Scheduler
from blindsum_server.summing import Attempt, Venue

_FIRST_TRAINING_RANGE, _FIRST_OTHER_RANGE = 2.0**4, 2.0**24
_WIDENING = 2.0**8
_MAX_IMPLAUSIBLE = 5
_ABORTS_TO_REPORT = 3
_LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class Total:
    plan: Plan
    integers: Array
    survivors: list[str]
    dropped: dict[str, str]  # Why, by site, in any of the attempts.

    @property
    def values(self) -> Floats:
        return ring.decode(self.integers, self.plan)

    @property
    def noise(self) -> float:
        """The standard deviation of the noise in each coordinate of the first segment."""
        return self.plan.segments[0].noise * math.sqrt(len(self.survivors))


class Totals:
    """`running` is called whenever an attempt starts, with why earlier ones keep failing."""

    def __init__(
        self, venue: Venue, scheduler: Scheduler, log: Log, running: Callable[[str], None]
    ) -> None:
        self._venue = venue
        self._study = venue.cohort.study
        self._scheduler = scheduler
        self._log = log
        self._running = running
        self._attempts = 0

    async def get(
        self, kind: Kind, round: int, inputs: Sequence[PublicInput], progress: Progress
    ) -> Total:
        """Raises TooFewSitesError, or BlindsumError if no total makes sense."""
        dropped: dict[str, str] = {}
        aborts, implausible, trouble = 0, 0, ""
        while True:
            self._attempts += 1
            seats = await self._scheduler.choose(kind, self._attempts, progress.rounds_done)
            self._running(trouble if aborts >= _ABORTS_TO_REPORT else "")
            attempt = Attempt(self._venue, seats, inputs)
            draft = Plan(kind=kind, round=round, clip=progress.clip)
            draft.ranges.extend(self._ranges(draft, progress))
            try:
                opened = await attempt.run(draft)
                await off_loop(len(opened.total), ring.check, opened.total, opened.plan)
                dropped |= attempt.dropped
                left_out = {s: why for s, why in dropped.items() if s not in opened.survivors}
                return Total(opened.plan, opened.total, opened.survivors, left_out)
            except ring.RangeExceededError as error:
                problem = "its values need a wider scale"
                self._widen(progress.ranges[kind], error.segments)
            except ring.ImplausibleTotalError as error:
                problem = f"its total was discarded, because {error}"
                if (implausible := implausible + 1) >= _MAX_IMPLAUSIBLE:
                    raise BlindsumError(
                        f"{implausible} totals in a row were impossible, so a site is faulty"
                    ) from None
            except SumAbortedError as error:
                problem = str(error)
                aborts += 1
            finally:
                attempt.bench(self._attempts)
            dropped |= attempt.dropped
            causes = "".join(f"; {site} dropped ({why})" for site, why in attempt.dropped.items())
            trouble = f"repeating {KIND_NAMES[kind]} of round {round}: {problem}{causes}"
            self._log.warning(trouble)
            await asyncio.sleep(min(0.02 * (2 ** min(aborts, 10) - 1), _LONGEST_PAUSE))

    def _ranges(self, draft: Plan, progress: Progress) -> list[float]:
        if layout.is_noised(self._study.job, draft.kind):
            return []
        if draft.kind != TRAINING:
            return progress.ranges.setdefault(draft.kind, [_FIRST_OTHER_RANGE])
        parts = len(layout.parts(self._study, draft))
        return progress.ranges.setdefault(TRAINING, [_FIRST_TRAINING_RANGE] * parts)

    @staticmethod
    def _widen(ranges: list[float], segments: list[int]) -> None:
        for index in segments:
            if ranges[index] * _WIDENING > layout.MAX_RANGE:
                raise BlindsumError("training has diverged. Lower the learning rate")
            ranges[index] *= _WIDENING
