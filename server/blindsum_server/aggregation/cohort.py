"""Where each site stands on one job, and the traffic to and from it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from blindsum_common.errors import ProtocolError
from blindsum_common.job.study import Study
from blindsum_common.membership.trust import Confirmed
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.signals import set_within
from blindsum_common.secagg.kinds import Kind
from blindsum_common.text import printable
from blindsum_common.v1 import site_pb2
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse, SiteStatus
from blindsum_common.v1.sum_pb2 import Contribution, Reason, Signal, SiteKeys
from blindsum_server.membership.sessions import Session

# A restarted site skips about a thousand sum numbers. It may not use them all up for the others.
_MAX_NUMBER_JUMP = 1 << 24
_MAX_REASON = 500

# Brings a simulated population's next cohort online, and gives its names.
ConnectCohort: TypeAlias = Callable[[Kind], Awaitable[list[str]]]


class SumListener(Protocol):
    def receive(self, site: str, contribution: Contribution) -> None: ...
    def lose(self, site: str, why: str) -> None: ...
    def awaits(self, site: str) -> bool: ...


@dataclass(eq=False)
class SiteState:
    """One site in one job."""

    site: str
    session: Session | None = None
    status: SiteStatus | None = None  # The last heard, in any session.
    fresh: bool = False  # Whether that was in this one.
    keys: tuple[int, SiteKeys] | None = None  # Unused, for the sum of that number.
    held: dict[str, bytes] = field(default_factory=dict)  # The digest of each input it has.
    strikes: int = 0  # Sums that it has spoiled or missed in a row.
    benched_until: int = 0  # The first attempt at a sum that it may join again.
    sum: SumListener | None = None  # The one that it is in now.
    units: int = 0  # Its declared size, once it has been in a sum.
    seconds: float = 0.0  # In its last sum, from the plan to the end of its upload.
    passed_over: int = 0  # Rounds in which it was asked, and not waited for.
    suspended: bool = False
    patience: float = 1.0  # Doubles whenever it is late.

    @property
    def confirmed(self) -> Confirmed:
        return self.session.confirmed if self.session else Confirmed()

    def was_late(self) -> None:
        self.patience = min(2 * self.patience, 2.0**20)

    def says(self, *decisions: "site_pb2.Decision.ValueType") -> bool:
        return self.status is not None and self.status.decision in decisions

    @property
    def declined(self) -> bool:
        return self.says(site_pb2.DECISION_REFUSED, site_pb2.DECISION_NO_DATASET)

    @property
    def ready(self) -> bool:
        return self.fresh and self.says(site_pb2.DECISION_ACCEPTED)

    def available(self, kind: Kind) -> bool:
        return self.ready and not (self.status and kind in self.status.resting)


class Cohort:
    def __init__(self, study: Study, log: Log) -> None:
        self.study = study
        self.seats: dict[str, SiteState] = {}
        self.last_number = 0
        self._used = 0  # By a site before it restarted. It must not disturb the sum in progress.
        self.epsilon = 0.0  # The largest that any site has reported.
        self.bytes_up = self.bytes_down = 0
        self._log = log
        self._changed = asyncio.Event()

    def seat(self, site: str) -> SiteState:
        return self.seats.setdefault(site, SiteState(site))

    def offer(self, session: Session) -> None:
        named = self.study.job.sites
        if named is None or session.site in named:
            seat = self.seat(session.site)
            seat.session = session
            self.post(seat, ConnectResponse(offer=self.study.package))
        self._changed.set()

    def lose(self, session: Session) -> None:
        seat = self.seats.get(session.site)
        if seat and seat.session is session:
            seat.session, seat.fresh, seat.keys = None, False, None
            seat.held.clear()
            self._absent(seat, "went offline")

    def receive(self, session: Session, frame: ConnectRequest, size: int) -> None:
        seat = self.seats.get(session.site)
        if seat is None or seat.session is not session:
            return
        self.bytes_up += size
        if frame.contribution.HasField("failure") and self.study.job.compression.active:
            seat.held.pop("model", None)  # A patch may have failed, so the next model goes whole.
        if frame.HasField("status"):
            self._take_status(seat, frame.status)
        elif frame.contribution.HasField("keys"):
            if frame.contribution.number >= self.last_number:
                seat.keys = frame.contribution.number, frame.contribution.keys
        elif seat.sum:
            seat.sum.receive(seat.site, frame.contribution)
            if frame.contribution.HasField("upload") and seat.sum.awaits(seat.site):
                return  # Nothing that anyone waits for has changed.
        self._changed.set()

    def post(self, seat: SiteState, frame: ConnectResponse) -> None:
        if seat.session:
            frame.job_id = self.study.id
            self.bytes_down += seat.session.link.post(frame)

    def dismiss(self) -> None:
        for seat in self.seats.values():
            self.post(seat, ConnectResponse(end=Signal()))

    def take_number(self) -> None:
        self.last_number = max(self.last_number, self._used) + 1

    def wake(self) -> None:
        self._changed.set()

    async def change(self, seconds: float | None) -> None:
        """Wait until something has happened, or for this long."""
        self._changed.clear()
        await set_within(self._changed, seconds)

    def refusal(self, seat: SiteState) -> str:
        if seat.status and seat.says(site_pb2.DECISION_REFUSED):
            return reason_text(seat.status.reason)
        return f'dataset: it has no dataset "{self.study.job.dataset}"'

    def _take_status(self, seat: SiteState, status: SiteStatus) -> None:
        numbers = [status.epsilon, *status.noise_multipliers.values()]
        if (
            not all(math.isfinite(number) and 0 <= number < 1e12 for number in numbers)
            or status.last_number > self.last_number + _MAX_NUMBER_JUMP
        ):
            raise ProtocolError("its standing is impossible")
        news = not seat.says(status.decision)
        if not seat.ready and status.decision == site_pb2.DECISION_ACCEPTED:
            seat.held.clear()
            self._used = max(self._used, status.last_number)
        seat.status, seat.fresh = status, True
        self.epsilon = max(self.epsilon, status.epsilon)
        if news and seat.says(site_pb2.DECISION_ACCEPTED):
            self._log.info(f"{seat.site} accepted", site=seat.site)
        elif news and seat.says(site_pb2.DECISION_REFUSED):
            self._log.warning(f"{seat.site} refused ({self.refusal(seat)})", site=seat.site)
        if not seat.ready:
            self._absent(seat, "withdrew")

    def _absent(self, seat: SiteState, why: str) -> None:
        if seat.sum:
            seat.sum.lose(seat.site, why)
        self._changed.set()


def reason_text(reason: Reason) -> str:
    return printable(f"{reason.rule[:100]}: {reason.detail[:_MAX_REASON]}")
