"""When a site will take part: its hours, and how many rounds it allows in a day."""

import datetime
import time
from collections import deque
from collections.abc import Collection

from blindsum_client.policy.rules import Policy, RefusalError
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.privacy.query import Query
from blindsum_common.storage.audit import AuditLog

_DAY = 86400


class Availability:
    """Counts rounds over all jobs, from the audit log, so that a restart does not reset that."""

    def __init__(self, audit: AuditLog) -> None:
        self._audit = audit
        self._rounds: deque[float] | None = None

    def take_round(self, policy: Policy) -> None:
        """Count a round that is about to leave. Another job may have taken the day's last."""
        if self._spent(policy):
            raise RefusalError("availability", "this site is resting")
        if self._rounds is not None:
            self._rounds.append(time.time())

    def resting(self, policy: Policy, queries: Collection[Query]) -> list[str]:
        """The names of those queries that the site will not answer just now."""
        now = f"{datetime.datetime.now():%H:%M}"
        if policy.hours and not any(_within(now, *span.split("-")) for span in policy.hours):
            return [query.name for query in queries]
        return [query.name for query in queries if query.update and self._spent(policy)]

    def _spent(self, policy: Policy) -> bool:
        return policy.max_rounds_a_day is not None and self._recent() >= policy.max_rounds_a_day

    def _recent(self) -> int:
        if self._rounds is None:
            times = (it["time"] for it in self._audit.entries(kind=TRAINING))
            self._rounds = deque(datetime.datetime.fromisoformat(it).timestamp() for it in times)
        while self._rounds and self._rounds[0] <= time.time() - _DAY:
            self._rounds.popleft()
        return len(self._rounds)


def _within(now: str, start: str, end: str) -> bool:
    return start <= now < end if start < end else not end <= now < start
