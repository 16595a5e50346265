"""Exchanging lists of revoked keys with sites, and holding calls back after a restore."""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path

from blindsum_common.errors import NotYetError, ProtocolError
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.signals import wait_for_event
from blindsum_server.membership.registry import Registry

# A running daemon dials at least every five seconds. A majority alone ends the wait only after
# each has had that chance, so that revoked sites cannot outvote the others by being quicker.
_ALL_SITES_SECONDS = 8.0
# A call waits this long before it is refused, which usually outlasts the wait.
_HOLD_SECONDS = 10.0


class RevocationExchange:
    """Merges the lists that sites present, and gives them the coordinator's as it changes."""

    def __init__(self, registry: Registry, folder: Path, log: Log) -> None:
        self._revocations = registry.revocations
        self._confirmation = registry.confirmation
        self._log = log
        self._started = time.monotonic()
        self._confirmed = asyncio.Event()
        self._changed = asyncio.Event()
        self._count, self._signed = self._revocations.count(), self._revocations.signed()
        if poll := self._confirmation.poll():
            log.warning(poll.explain(folder), warning="restored")
        else:
            self._confirmed.set()

    @property
    def is_waiting(self) -> bool:
        """Whether the members of a restored backup have yet to be confirmed."""
        return not self._confirmed.is_set()

    async def until_confirmed(self) -> None:
        """Wait briefly for the members to be confirmed, and raise NotYetError if they are not."""
        await wait_for_event(self._confirmed, _HOLD_SECONDS)
        if poll := self._confirmation.poll():
            raise NotYetError(poll.explain())

    def take(self, site: str, signed: bytes) -> None:
        """Apply a site's list, which is empty if it has none. A damaged one counts as no answer."""
        try:
            revoked = self._revocations.verified(signed) if signed else []
        except ProtocolError as error:
            self._log.warning(f"ignored the list of revoked keys from {site}: {error}", site=site)
            return
        for name in self._revocations.merge(revoked, f"site {site}"):
            self._log.warning(f"revoked {name} again, as the list from {site} says", member=name)
        if self.is_waiting:
            self._confirmation.note_answer(site)
        self._publish()

    async def lists(self) -> AsyncIterator[bytes]:
        """Yield the signed list once the members are confirmed, and again whenever it changes."""
        await self._confirmed.wait()
        while True:
            changed = self._changed
            yield self._signed
            await changed.wait()

    def review(self) -> None:
        """Notice the operator's revocations and confirmation, and end the wait when that is due."""
        self._publish()
        if not self.is_waiting:
            return
        if poll := self._confirmation.poll():
            all_had_time = time.monotonic() - self._started > _ALL_SITES_SECONDS
            if not poll.has_majority or (poll.silent and not all_had_time):
                return
        self._confirmation.confirm("the sites")
        self._confirmed.set()
        self._log.info("the members are confirmed, and are served again")

    def _publish(self) -> None:
        if (count := self._revocations.count()) != self._count:
            self._count, self._signed = count, self._revocations.signed()
            self._changed.set()
            self._changed = asyncio.Event()
