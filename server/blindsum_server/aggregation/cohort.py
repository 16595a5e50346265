"""Each site's state in one job, and the traffic to and from it."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from blindsum_common.arrays import strides
from blindsum_common.errors import ProtocolError
from blindsum_common.job.study import Study
from blindsum_common.membership.trust import Confirmed
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.signals import wait_for_event
from blindsum_common.text import printable
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.transport.public_input import Patch, PublicInput
from blindsum_common.v1 import site_pb2
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse, SiteStatus
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Reason, Signal, SiteKeys
from blindsum_server.membership.sessions import Session

# A restarted site skips about a thousand sum numbers. It may not use them all up for the others.
_MAX_NUMBER_JUMP = 1 << 24
_MAX_REASON = 500

# Brings a simulated population's next cohort online, for a model update or not, and names them.
ConnectCohort: TypeAlias = Callable[[bool], Awaitable[list[str]]]


class SumListener(Protocol):
    """Whatever a site is taking part in now. It gets that site's messages."""

    def receive(self, site: str, contribution: Contribution) -> None: ...
    def lose(self, site: str, why: str) -> None: ...
    def awaits(self, site: str) -> bool: ...


@dataclass(frozen=True)
class SiteState:
    """What is known of one site in one job. The cohort replaces it whenever that changes."""

    site: str
    session: Session | None = None
    status: SiteStatus | None = None  # The last heard, in any session.
    fresh: bool = False  # Whether that was in this one.
    units: int = 0  # Its declared size, once it has sent keys.

    @property
    def confirmed(self) -> Confirmed:
        return self.session.confirmed if self.session else Confirmed()

    def says(self, *decisions: "site_pb2.Decision.ValueType") -> bool:
        return self.status is not None and self.status.decision in decisions

    @property
    def declined(self) -> bool:
        return self.says(site_pb2.DECISION_REFUSED, site_pb2.DECISION_NO_DATASET)

    @property
    def ready(self) -> bool:
        return self.fresh and self.says(site_pb2.DECISION_ACCEPTED)

    @property
    def lacks_data(self) -> bool:
        """Whether it has paused the job until it can read its dataset."""
        rule = self.status.reason.rule if self.status else ""
        return self.fresh and self.says(site_pb2.DECISION_PENDING) and rule == "data"

    def available(self, queries: Iterable[str]) -> bool:
        """Whether it would answer these queries now, by its own hours and limits."""
        resting = self.status.resting if self.status else []
        return self.ready and not any(name in resting for name in queries)


class Cohort:
    """The sites to which one job has been offered. It alone changes what is known of them."""

    def __init__(self, study: Study, log: Log) -> None:
        self.study = study
        self.epsilon = 0.0  # The largest that any site has reported.
        self.bytes_up = 0
        self._bytes_down = 0
        self._sites: dict[str, SiteState] = {}
        self._listeners: dict[str, SumListener] = {}
        self._keys: dict[str, tuple[int, SiteKeys]] = {}  # With the sum that asked for them.
        self._held: dict[str, dict[str, bytes]] = {}  # The digest of each input that a site has.
        self._last_number = 0
        self._used = 0  # By a site before it restarted. It must not disturb the sum in progress.
        self._log = log
        self._changed = asyncio.Event()

    @property
    def sites(self) -> Mapping[str, SiteState]:
        return self._sites

    @property
    def last_number(self) -> int:
        return self._last_number

    def expect(self, sites: Iterable[str]) -> None:
        """Count on these sites, whether or not they have connected yet."""
        for site in sites:
            self._sites.setdefault(site, SiteState(site))

    def offer(self, session: Session) -> None:
        """Offer the job to a site that has connected, unless the job names other sites."""
        named = self.study.job.sites
        if named is None or session.site in named:
            self.expect([session.site])
            self._change(session.site, session=session)
            self._post(session.site, ConnectResponse(offer=self.study.package))
        self._changed.set()

    def lose(self, session: Session) -> None:
        if self._is_current(session):
            self._change(session.site, session=None, fresh=False)
            self._keys.pop(session.site, None)
            self._held.pop(session.site, None)
            self._absent(session.site, "went offline")

    def receive(self, session: Session, frame: ConnectRequest, size: int) -> None:
        if not self._is_current(session):
            return
        site, contribution = session.site, frame.contribution
        self.bytes_up += size
        if contribution.HasField("failure"):
            # A patch may have failed, so the next model goes whole.
            self._held.get(site, {}).pop("model", None)
        if frame.HasField("status"):
            self._take_status(site, frame.status)
        elif contribution.HasField("keys"):
            self._keys[site] = contribution.number, contribution.keys
        elif listener := self._listeners.get(site):
            listener.receive(site, contribution)
            if contribution.HasField("upload") and listener.awaits(site):
                return  # Nothing that anyone waits for has changed.
        self._changed.set()

    def listen(self, sites: Iterable[str], listener: SumListener | None) -> None:
        """Pass these sites' messages to a listener from now on, or to none."""
        for site in sites:
            if listener:
                self._listeners[site] = listener
            else:
                self._listeners.pop(site, None)

    def awaited(self) -> list[str]:
        """The sites for which some sum is waiting."""
        return sorted(site for site, it in self._listeners.items() if it.awaits(site))

    def has_keys(self, site: str, since: int = 0) -> bool:
        """Whether a site has sent keys in its present session, for the sum `since` or a later."""
        return site in self._keys and self._keys[site][0] >= since

    def keys_of(self, site: str) -> SiteKeys:
        """The keys that a site has sent, which have not been checked."""
        _, keys = self._keys[site]
        if keys.units != self._sites[site].units:
            self._change(site, units=keys.units)
        return keys

    def forget_keys(self, site: str) -> None:
        """Have the next sum ask for a site's keys again."""
        self._keys.pop(site, None)

    def instruct(self, site: str, instruction: Instruction) -> None:
        self._post(site, ConnectResponse(instruction=instruction))

    async def send_inputs(
        self, site: str, inputs: Sequence[PublicInput], wanted: Callable[[], bool]
    ) -> None:
        """Send what a site lacks of these inputs, as patches where it can, while it is `wanted`."""
        session, held = self._sites[site].session, self._held.setdefault(site, {})
        for item in inputs:
            digest = held.pop(item.name, None)
            if session and digest != item.digest:
                for patch in item.patches_from(digest) or [None]:
                    for piece in strides(len((patch or item).data), size=CHUNK_BYTES):
                        await session.link.room()
                        if not wanted():
                            return
                        frame = functools.partial(_input_frame, self.study.id, item, patch, piece)
                        session.link.post_later(frame, piece.stop - piece.start)
                        self._bytes_down += piece.stop - piece.start
            if session and self._is_current(session):
                held[item.name] = item.digest

    def dismiss(self) -> None:
        """Tell every site that the job is over."""
        for site in self._sites:
            self._post(site, ConnectResponse(end=Signal()))

    def skip_numbers(self, used: int) -> None:
        """Go on after the sum numbers that were used before a restart."""
        self._last_number = max(self._last_number, used)

    def take_number(self) -> int:
        """A new sum number, above all that any site may have used."""
        self._last_number = max(self._last_number, self._used) + 1
        return self._last_number

    def take_traffic(self) -> tuple[int, int]:
        """The bytes up and down since this was last called."""
        counts = self.bytes_up, self._bytes_down
        self.bytes_up = self._bytes_down = 0
        return counts

    def wake(self) -> None:
        self._changed.set()

    async def change(self, seconds: float | None) -> None:
        """Wait until something has happened, or for this long."""
        self._changed.clear()
        await wait_for_event(self._changed, seconds)

    def refusal(self, state: SiteState) -> str:
        """Why a site has declined."""
        if state.status and state.says(site_pb2.DECISION_REFUSED):
            return reason_text(state.status.reason)
        return f'dataset: it has no dataset "{self.study.job.dataset}"'

    def _is_current(self, session: Session) -> bool:
        state = self._sites.get(session.site)
        return state is not None and state.session is session

    def _change(self, site: str, **changes: Any) -> SiteState:
        self._sites[site] = replace(self._sites[site], **changes)
        return self._sites[site]

    def _post(self, site: str, frame: ConnectResponse) -> None:
        if session := self._sites[site].session:
            frame.job_id = self.study.id
            self._bytes_down += session.link.post(frame)

    def _take_status(self, site: str, status: SiteStatus) -> None:
        numbers = [status.epsilon, *status.noise_multipliers.values()]
        if not all(math.isfinite(number) and 0 <= number < 1e12 for number in numbers):
            raise ProtocolError(
                "it reported an invalid status: its epsilon or noise is out of range"
            )
        if status.last_number > self._last_number + _MAX_NUMBER_JUMP:
            raise ProtocolError(
                "it reported an invalid status: its last sum number is far too high"
            )
        before = self._sites[site]
        if not before.ready and status.decision == site_pb2.DECISION_ACCEPTED:
            self._held.pop(site, None)
            self._keys.pop(site, None)
            self._used = max(self._used, status.last_number)
        state = self._change(site, status=status, fresh=True)
        self.epsilon = max(self.epsilon, status.epsilon)
        if not before.says(status.decision):
            if state.says(site_pb2.DECISION_ACCEPTED):
                self._log.info(f"{site} accepted", site=site)
            elif state.says(site_pb2.DECISION_REFUSED):
                self._log.warning(f"{site} refused ({self.refusal(state)})", site=site)
        if state.lacks_data and not before.lacks_data:
            self._log.warning(f"{site} paused ({reason_text(status.reason)})", site=site)
        elif status.reason.rule == "worker" and status != before.status:
            self._log.warning(f"{site} is delayed ({reason_text(status.reason)})", site=site)
        if not state.ready:
            self._absent(site, "paused" if state.lacks_data else "withdrew")

    def _absent(self, site: str, why: str) -> None:
        if listener := self._listeners.get(site):
            listener.lose(site, why)
        self._changed.set()


def reason_text(reason: Reason) -> str:
    """A site's reason for refusing or failing, made safe for a log."""
    return printable(f"{reason.rule[:100]}: {reason.detail[:_MAX_REASON]}")


def _input_frame(
    job_id: str, item: PublicInput, patch: Patch | None, piece: slice
) -> ConnectResponse:
    frame, data = ConnectResponse(job_id=job_id), (patch or item).data
    chunk = frame.input
    chunk.name, chunk.size, chunk.offset = item.name, len(data), piece.start
    chunk.data = bytes(data[piece])
    if patch:
        chunk.base, chunk.digest = patch.base, patch.digest
    return frame
