"""Checking the sites in a secure aggregation against the peers that this site has confirmed."""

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
    """A running site's confirmed peers, read again whenever its pins or its policy are edited.

    `announce` is called each time that they change.
    """

    def __init__(self, folder: MemberFolder, announce: Callable[[Confirmed], None]) -> None:
        self._folder = folder
        self._own = folder.membership.name
        self._announce = announce
        self._read_versions: object = None
        self._confirmed = Confirmed()
        self._exclusive = False

    def current(self) -> Confirmed:
        """Return the peers that are confirmed now. Raises InputError if the pins are damaged."""
        versions = _file_version(self._folder.pins), _file_version(self._folder.policy)
        if versions != self._read_versions:
            pins = load_pins(self._folder.pins)
            everyone = False
            # A broken policy is reported when a job is refused for it.
            with contextlib.suppress(InputError, OSError):
                everyone = load_policy(self._folder.policy).trust_coordinator
            self._exclusive = pins is not None and pins.exclusive
            peers = frozenset(pins.peers.items() if pins else ())
            before = self._confirmed
            self._confirmed = Confirmed(peers, everyone and not self._exclusive)
            self._read_versions = versions
            if self._confirmed != before:
                self._announce(self._confirmed)
        return self._confirmed

    def check_plan(self, plan: Plan) -> None:
        """Raise RefusalError if the plan has this site rely on an unconfirmed peer's noise.

        With exclusive pins, any unconfirmed peer in the plan is refused.
        """
        problems = self._peer_problems(plan.roster)
        if problems and self._exclusive:
            raise RefusalError("trust", f"this site pins its peers, and {problems[0]}")
        if problems and plan.noise_shares > 1 and self._own not in plan.unconfirmed:
            raise RefusalError("trust", f"this site must add the whole noise, as {problems[0]}")

    def require_confirmed(self, roster: Sequence[SiteKeys]) -> None:
        """Raise RefusalError unless every other site of the roster is confirmed."""
        if problems := self._peer_problems(roster):
            raise RefusalError("trust", f"this site needs confirmed partners, and {problems[0]}")

    def unconfirmed(self, names: Sequence[str]) -> list[str]:
        """Return those of the named sites for which this site has confirmed no key."""
        confirmed = self.current()
        known = {self._own, *(name for name, _ in confirmed.peers)}
        return [] if confirmed.everyone else [name for name in names if name not in known]

    def _peer_problems(self, roster: Sequence[SiteKeys]) -> list[str]:
        """Return, for each peer of the roster that is not confirmed, a phrase that says why."""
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


def _file_version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
