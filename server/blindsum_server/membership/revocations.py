"""The list of revoked identity keys, by which a restored coordinator learns what it has forgotten.

The authority signs the list, and each site keeps a copy and presents it on connecting. Lists are
merged, so their order never matters. An entry ends the enrolments of one key up to its time, and
so leaves alone both a new key under the same name and a member that was invited again.
"""

import datetime
from collections.abc import Iterable
from typing import Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.membership.identity import Federation, fingerprint
from blindsum_common.storage.audit import AuditLog
from blindsum_server.authority import Authority, pem


class Revocation(NamedTuple):
    """A revoked key, and the time of that in the audit log's format, which sorts as text."""

    fingerprint: str
    time: str


class _SignedList(BaseModel):
    version: Literal[1] = 1
    revoked: list[Revocation]
    signature: str


class Revocations:
    """The coordinator's table of revoked keys."""

    def __init__(self, engine: sa.Engine, authority: Authority, audit: AuditLog) -> None:
        self._engine = engine
        self._authority = authority
        self._audit = audit
        self._table, self._members, self._credentials = (
            sa.Table(name, sa.MetaData(), autoload_with=engine)
            for name in ("revocations", "members", "credentials")
        )

    def new(self, identity: bytes) -> Revocation:
        """Return an entry that ends this key's enrolment, even if the clock has been set back."""
        key = fingerprint(identity)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        return Revocation(key, max(now, self._enrolled(key)))

    def add(self, db: sa.Connection, revocation: Revocation) -> None:
        """Store an entry inside the caller's transaction, unless it is there."""
        if not db.execute(self._table.select().filter_by(**revocation._asdict())).first():
            db.execute(self._table.insert(), revocation._asdict())

    def count(self) -> int:
        with self._engine.begin() as db:
            return db.execute(sa.select(sa.func.count()).select_from(self._table)).scalar_one()

    def signed(self) -> bytes:
        """Return the whole list with the authority's signature, as sites store it."""
        revoked = sorted(self._all())
        signature = self._authority.sign(_statement(revoked)).hex()
        return _SignedList(revoked=revoked, signature=signature).model_dump_json().encode()

    def verified(self, signed: bytes) -> list[Revocation]:
        """Return the entries of a list. Raises ProtocolError unless this authority signed it."""
        try:
            parsed = _SignedList.model_validate_json(signed)
            signature = bytes.fromhex(parsed.signature)
        except ValueError:
            raise ProtocolError("it is damaged") from None
        federation = Federation(pem(self._authority.certificate))
        federation.check_signature(signature, _statement(parsed.revoked))
        return parsed.revoked

    def merge(self, revocations: Iterable[Revocation], source: str) -> list[str]:
        """Store the entries that are new, and revoke the members that they end. Return those."""
        if not (news := set(revocations) - self._all()):
            return []
        latest = dict(sorted(news))
        with self._engine.begin() as db:
            members = db.execute(self._members.select().order_by(self._members.c.name)).all()
        ended = [
            member
            for member in members
            if (key := fingerprint(member.identity)) in latest
            and self._enrolled(key) <= latest[key]
        ]
        columns = self._credentials.c
        with self._engine.begin() as db:
            for revocation in news:
                self.add(db, revocation)
            for member in ended:
                # An unused invite under this name was made after the restore, and stays.
                own = columns.name == member.name, ~columns.is_invite | columns.used_by.is_not(None)
                db.execute(self._credentials.delete().where(*own))
                db.execute(self._members.delete().where(self._members.c.name == member.name))
                self._audit.append(db, "revocation", member=member.name, learnt_from=source)
        return [member.name for member in ended]

    def _all(self) -> set[Revocation]:
        with self._engine.begin() as db:
            return {Revocation(*row) for row in db.execute(self._table.select())}

    def _enrolled(self, key: str) -> str:
        """Return the time at which the key with this fingerprint last enrolled."""
        entries = self._audit.entries(event="enrolment", fingerprint=key)
        return max((str(entry["time"]) for entry in entries), default="")


def _statement(revoked: Iterable[Revocation]) -> bytes:
    return digest("revocations", *(part for revocation in revoked for part in revocation))
