"""A hash-chained audit log in a database. Each entry commits with the event that it records.

Each entry's hash covers all before it, and is signed. Without the key, no entry can be changed or
taken from the middle. With the key, doing so still contradicts any later head that was kept.
"""

import datetime
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.storage.database import AUDIT_LOCK

_TABLE = sa.Table(
    "audit",
    sa.MetaData(),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("entry", sa.Text),
    sa.Column("hash", sa.Text),
    sa.Column("signature", sa.Text),
)
_LAST = _TABLE.select().order_by(_TABLE.c.number.desc()).limit(1)
_APPEND = _TABLE.insert()


class AuditHead(BaseModel):
    """The newest entry's number, hash and signature. Kept elsewhere, it reveals a later rewrite."""

    version: Literal[1] = 1
    number: int = Field(0, ge=0)
    hash: str = Field("", pattern="^[0-9a-f]*$")
    signature: str = Field("", pattern="^([0-9a-f]{2})*$")

    @property
    def statement(self) -> bytes:
        """The bytes that `signature` signs."""
        return _statement(self.number, self.hash)


class AuditLog:
    """Appends to, reads and verifies the audit log of a site or of the coordinator."""

    def __init__(self, engine: sa.Engine, sign: Callable[[bytes], bytes]) -> None:
        self._engine = engine
        self._sign = sign

    def append(self, db: sa.Connection, event: str, **facts: object) -> AuditHead:
        """Add an entry inside the caller's transaction, and return the new head."""
        if self._engine.name == "postgresql":
            db.execute(sa.select(sa.func.pg_advisory_xact_lock(AUDIT_LOCK)))
        return self.append_after(db, self.head_in(db), event, facts)

    def append_after(
        self, db: sa.Connection, last: AuditHead, event: str, facts: Mapping[str, object]
    ) -> AuditHead:
        """Add an entry after `last`, which the same transaction found to be the head."""
        now = datetime.datetime.now(datetime.UTC)
        entry = json.dumps(
            {"time": now.isoformat(timespec="milliseconds"), "event": event, **facts}
        )
        number, link = last.number + 1, _chain_hash(last.hash, entry)
        signature = self._sign(_statement(number, link)).hex()
        db.execute(
            _APPEND, {"number": number, "entry": entry, "hash": link, "signature": signature}
        )
        return AuditHead(number=number, hash=link, signature=signature)

    def record(self, event: str, **facts: object) -> None:
        """Add an entry in a transaction of its own, for an event that changes nothing else."""
        with self._engine.begin() as db:
            self.append(db, event, **facts)

    def head(self) -> AuditHead:
        with self._engine.begin() as db:
            return self.head_in(db)

    def head_in(self, db: sa.Connection) -> AuditHead:
        last = db.execute(_LAST).first()
        return AuditHead.model_validate(last._asdict() if last else {})

    def has(self, db: sa.Connection, head: AuditHead) -> bool:
        """Whether the log contains this head: an entry with its number and its hash."""
        found = db.scalar(sa.select(_TABLE.c.hash).where(_TABLE.c.number == head.number))
        return not head.number or found == head.hash

    def entries(self, **wanted: str) -> Iterator[dict[str, Any]]:
        """Yield the entries that contain each of the `wanted` keys and values, the oldest first."""
        marks = (json.dumps({key: value})[1:-1] for key, value in wanted.items())
        for row in self._rows(*(_TABLE.c.entry.contains(it, autoescape=True) for it in marks)):
            try:
                yield {"number": row.number} | json.loads(row.entry)
            except (ValueError, TypeError):
                raise BlindsumError(f"Entry {row.number} of the audit log is damaged.") from None

    def verify(self, check: Callable[[bytes, bytes], None], kept: AuditHead | None) -> AuditHead:
        """Check every hash and signature, and that the log extends `kept`. Return its head.

        `check` takes a signature and a statement, and raises if they do not match. Raises
        BlindsumError at the first fault.
        """

        def signed(number: int, link: str, signature: str) -> bool:
            try:
                check(bytes.fromhex(signature), _statement(number, link))
            except (ProtocolError, ValueError, TypeError):
                return False
            return True

        if kept and kept.number and not signed(kept.number, kept.hash, kept.signature):
            raise BlindsumError("That head was not signed by this folder's key.")
        head = AuditHead()
        for row in self._rows():
            if row.number != (number := head.number + 1):
                raise BlindsumError(f"Entry {number} was removed: the next one is {row.number}.")
            link = _chain_hash(head.hash, row.entry)
            if row.hash != link or not signed(number, link, row.signature):
                raise BlindsumError(f"Entry {number} was edited.")
            if kept and kept.number == number and kept.hash != link:
                raise BlindsumError(f"The log was rewritten, at or before entry {number}.")
            head = AuditHead(number=number, hash=link, signature=row.signature.lower())
        if kept and head.number < kept.number:
            raise BlindsumError(
                f"The log was cut short, or restored from a backup: it ends at entry "
                f"{head.number}, and once reached {kept.number}."
            )
        return head

    def _rows(self, *conditions: sa.ColumnElement[bool]) -> Iterator[sa.Row[Any]]:
        """Yield rows a page at a time, so that a running daemon or coordinator can still write."""
        query = _TABLE.select().where(*conditions).order_by(_TABLE.c.number)
        after = -(2**63)
        while True:
            with self._engine.begin() as db:
                page = db.execute(query.where(_TABLE.c.number > after).limit(2000)).all()
            if not page:
                return
            yield from page
            after = page[-1].number


def _chain_hash(previous: str, entry: str) -> str:
    return digest("audit entry", previous, entry).hex()


def _statement(number: int, link: str) -> bytes:
    return digest("audit head", number, link)
