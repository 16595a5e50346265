"""Confirming the members of a restored backup, some of whom may have been revoked since."""

from dataclasses import dataclass

import sqlalchemy as sa

from blindsum_common.storage.audit import AuditLog
from blindsum_common.text import listing


@dataclass(frozen=True)
class Poll:
    """The backup's sites that have presented their lists of revoked keys, and those yet to."""

    answered: list[str]
    silent: list[str]

    @property
    def has_majority(self) -> bool:
        """Whether more than half of the sites have answered."""
        return len(self.answered) > len(self.silent)

    def explain(self, folder: object = "DIR") -> str:
        """Say why no member is served, and what ends that."""
        command = f"`blindsum server members {folder} --confirm`"
        until = f"its operator checks the members, and runs {command}"
        if total := len(self.answered) + len(self.silent):
            missing = f"; not yet {listing(self.silent, 10)}" if self.silent else ""
            until = (
                "more than half of its sites have connected and shown who was revoked since "
                f"({len(self.answered)} of {total} have{missing}), or {until}"
            )
        return f"The coordinator was restored from a backup, and serves no member until {until}."


class Confirmation:
    """The stored state of a restored coordinator that serves nobody yet.

    A site that is known to be revoked counts for nothing, and nor does one that joined during the
    wait, since it cannot know of earlier revocations.
    """

    def __init__(self, engine: sa.Engine, audit: AuditLog) -> None:
        self._engine = engine
        self._audit = audit
        self._table, self._members = (
            sa.Table(name, sa.MetaData(), autoload_with=engine)
            for name in ("unconfirmed_members", "members")
        )

    def require(self) -> None:
        """Mark every member as unconfirmed. A backup that was waiting asks its sites anew."""
        with self._engine.begin() as db:
            earlier = {row.identity: row.is_asked for row in db.execute(self._table.select())}
            db.execute(self._table.delete())
            for member in db.execute(self._members.select()).all():
                is_asked = earlier.get(member.identity, member.role == "site" and not earlier)
                row = {"identity": member.identity, "is_asked": is_asked, "has_answered": False}
                db.execute(self._table.insert(), row)

    def poll(self) -> Poll | None:
        """Return how far the sites have answered, or None if the members are confirmed."""
        own, members = self._table.c, self._members.c
        query = sa.select(members.name, own.is_asked, own.has_answered).order_by(members.name)
        with self._engine.begin() as db:
            rows = db.execute(query.where(own.identity == members.identity)).all()
        if not rows:
            return None
        return Poll(
            answered=[row.name for row in rows if row.is_asked and row.has_answered],
            silent=[row.name for row in rows if row.is_asked and not row.has_answered],
        )

    def note_answer(self, site: str) -> None:
        identity = sa.select(self._members.c.identity).where(self._members.c.name == site)
        update = self._table.update().where(self._table.c.identity.in_(identity))
        with self._engine.begin() as db:
            db.execute(update.values(has_answered=True))

    def confirm(self, by: str) -> None:
        """End the wait, if there is one, and record on whose word."""
        with self._engine.begin() as db:
            if db.execute(self._table.delete()).rowcount:
                self._audit.append(db, "members confirmed", by=by)
