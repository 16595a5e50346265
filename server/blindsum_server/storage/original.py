"""Taking later revocations from the database that a backup was made of, if it can still be read."""

from typing import Any

import sqlalchemy as sa

from blindsum_common.errors import BlindsumError
from blindsum_common.storage.audit import AuditHead, AuditLog
from blindsum_common.storage.database import connect_sqlite
from blindsum_server.authority import Authority
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.membership.revocations import Revocation
from blindsum_server.storage import postgres

_SOURCE = "the original database"


def consult_original(
    registry: Registry, authority: Authority, folder: ServerFolder | None, url: str | None
) -> list[str] | None:
    """Revoke in a restored `registry` whoever the original has revoked, and return their names.

    The original is the PostgreSQL database at `url`, or else the SQLite one in `folder`. It is not
    migrated, so that an earlier release can still open it. This returns None if it cannot be read,
    or does not continue the backup's audit log.

    The original also confirms the members, unless it is waiting itself or an earlier restore may
    have taken its place. So that a later restore can tell, this one is entered in its audit log.
    """
    head = registry.audit.head()
    try:
        if url:
            engine = postgres.connect(url)
        elif folder and folder.database.is_file():
            engine = connect_sqlite(folder.database)
        else:
            return None
    except (BlindsumError, OSError):
        return None
    try:
        return _consult(registry, engine, AuditLog(engine, authority.sign), head)
    except (BlindsumError, sa.exc.SQLAlchemyError):
        return None
    finally:
        engine.dispose()


def _consult(
    registry: Registry, original: sa.Engine, log: AuditLog, head: AuditHead
) -> list[str] | None:
    members = registry.members()
    with original.begin() as db:
        if not (head.number and log.has(db, head)):
            return None
        identities = {bytes(row.identity) for row in _rows(db, "members")}
        serials = {row.serial for row in _rows(db, "credentials")}
        revocations = [Revocation(row.fingerprint, row.time) for row in _rows(db, "revocations")]
        is_waiting = bool(_rows(db, "unconfirmed_members"))
    is_replaced = any(entry["number"] > head.number for entry in log.entries(event="restore"))
    # An earlier release kept no list, but its members and certificates show the same.
    gone = [member for member in members if member.identity not in identities]
    revocations += [registry.revocations.new(member.identity) for member in gone]
    revoked = registry.revocations.merge(revocations, _SOURCE)
    registry.keep_certificates(serials)
    log.record("restore", backup_head=head.number)
    if not (is_waiting or is_replaced):
        registry.confirmation.confirm(_SOURCE)
    return revoked


def _rows(db: sa.Connection, name: str) -> list[sa.Row[Any]]:
    """Return the rows of a table, which an earlier release's database may lack."""
    if not sa.inspect(db).has_table(name):
        return []
    return list(db.execute(sa.Table(name, sa.MetaData(), autoload_with=db).select()))
