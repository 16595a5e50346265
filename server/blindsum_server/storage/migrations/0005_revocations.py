"""Revoked identity keys, and the members of a restored backup that are not yet confirmed."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    revocations = op.create_table(
        "revocations",
        sa.Column("fingerprint", sa.Text, primary_key=True),
        sa.Column("time", sa.Text, primary_key=True),
    )
    op.create_table(
        "unconfirmed_members",
        sa.Column("identity", sa.LargeBinary, primary_key=True),
        sa.Column("is_asked", sa.Boolean, nullable=False),
        sa.Column("has_answered", sa.Boolean, nullable=False),
    )
    op.bulk_insert(revocations, [{"fingerprint": key, "time": time} for key, time in _logged()])


def _logged() -> set[tuple[str, str]]:
    """Return the key and time of each earlier revocation, which only the audit log has."""
    audit = sa.table("audit", sa.column("number"), sa.column("entry", sa.Text))
    events = (audit.c.entry.contains(f'"event": "{it}"') for it in ("enrolment", "revocation"))
    query = sa.select(audit.c.entry).where(sa.or_(*events)).order_by(audit.c.number)
    keys, revoked = {}, set()
    for text in op.get_bind().scalars(query):
        try:
            entry = json.loads(text)
            if entry["event"] == "enrolment":
                keys[entry["member"]] = entry["fingerprint"]
            elif entry["member"] in keys:
                revoked.add((keys.pop(entry["member"]), entry["time"]))
        except (ValueError, KeyError):
            continue  # `audit verify` reports a damaged entry.
    return revoked
