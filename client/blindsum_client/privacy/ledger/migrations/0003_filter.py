"""Datasets' registrations and fingerprints, accounts in a Renyi filter, and gaps.

Existing accounts get no `ledger_order`, so each keeps its whole epsilon and delta, and
each goes on holding out the units that it did. Existing
datasets get no registration, so their files are examined when the site next starts.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("datasets", sa.Column("registration", sa.JSON))
    for name in ("linked", "apart"):
        op.add_column("datasets", sa.Column(name, sa.JSON, nullable=False, server_default="[]"))
    op.add_column("accounts", sa.Column("ledger_order", sa.Double))
    by_place = sa.Column("split_by_place", sa.Boolean, nullable=False, server_default=sa.true())
    op.add_column("accounts", by_place)
    for name in ("reserved", "ledger_training", "ledger_validation"):
        op.add_column("accounts", sa.Column(name, sa.Double, nullable=False, server_default="0"))
    op.create_table(
        "fingerprints",
        sa.Column("dataset", sa.Text, sa.ForeignKey("datasets.name"), primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
    )
    op.create_table(
        "gaps",
        sa.Column("number", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("found", "cause", "head")),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("recovered", "covered")),
        sa.Column("closed", sa.Boolean, nullable=False),
    )
