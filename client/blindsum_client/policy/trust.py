"""A running site's view of whom it has confirmed, and its checks of a roster against that."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from blindsum_client.folder import MemberFolder
from blindsum_client.policy.pins import load_pins
from blindsum_client.policy.rules import RefusalError, load_policy
from blindsum_common.errors import InputError
from blindsum_common.membership.trust import Confirmed, peer_of
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys


class Trust:
    """It follows the pins and the policy as they are edited, and calls `announce` on a change."""

    def __init__(self, folder: MemberFolder, announce: Callable[[Confirmed], None]) -> None:
        self._folder = folder
        self._own = folder.membership.name
        self._announce = announce
        self._read_at: object = None
        self._confirmed = Confirmed()
        self._exclusive = False

    def current(self) -> Confirmed:
        """Raises InputError if the pins are damaged."""
        stamps = _stamp(self._folder.pins), _stamp(self._folder.policy)
        if stamps != self._read_at:
            pins, everyone = load_pins(self._folder.pins), False
            with contextlib.suppress(InputError, OSError):  # Reported when a job is refused for it.
                everyone = load_policy(self._folder.policy).trust_coordinator
            self._exclusive = pins is not None and pins.exclusive
            peers = frozenset(pins.peers.items() if pins else ())
            before, self._confirmed = (
                self._confirmed,
                Confirmed(peers, everyone and not self._exclusive),
            )
            self._read_at = stamps
            if self._confirmed != before:
                self._announce(self._confirmed)
        return self._confirmed

    def check_plan(self, plan: Plan) -> None:
        """Raise RefusalError if the plan has this site count on the noise of a stranger."""
        strangers = self._strangers(plan.roster)
        if strangers and self._exclusive:
            raise RefusalError("trust", f"this site pins its peers, and {strangers[0]}")
        if strangers and plan.noise_shares > 1 and self._own not in plan.unconfirmed:
            raise RefusalError("trust", f"this site must add the whole noise, as {strangers[0]}")

    def require_confirmed(self, roster: Sequence[SiteKeys]) -> None:
        """Raise RefusalError unless every other site of the roster is confirmed."""
        if strangers := self._strangers(roster):
            raise RefusalError("trust", f"this site needs confirmed partners, and {strangers[0]}")

    def unconfirmed(self, names: Sequence[str]) -> list[str]:
        """Those of these sites for which this one has confirmed no key."""
        confirmed = self.current()
        known = {self._own, *(name for name, _ in confirmed.peers)}
        return [] if confirmed.everyone else [name for name in names if name not in known]

    def _strangers(self, roster: Sequence[SiteKeys]) -> list[str]:
        """What is wrong with each peer that is not confirmed."""
        confirmed = self.current()
        if confirmed.everyone:
            return []
        names = [keys.site for keys in roster if peer_of(keys) not in confirmed.peers]
        unknown = set(self.unconfirmed(names)) if names else set()
        return [
            f"{name} is not pinned" if name in unknown else f"{name} has another key than it pinned"
            for name in names
            if name != self._own
        ]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
