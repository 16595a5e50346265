"""Datasets with their lifetime budgets, and an account for each accepted job."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "datasets",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("path", sa.Text),
        sa.Column("person", sa.Text),
        sa.Column("header", sa.JSON),
        sa.Column("epsilon", sa.Double, nullable=False),
        sa.Column("delta", sa.Double, nullable=False),
    )
    op.create_table(
        "accounts",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("job_name", sa.Text, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("dataset", sa.Text, sa.ForeignKey("datasets.name"), nullable=False),
        sa.Column("opened", sa.Text, nullable=False),
        sa.Column("protects", sa.Boolean, nullable=False),
        sa.Column("epsilon", sa.Double, nullable=False),
        sa.Column("delta", sa.Double, nullable=False),
        sa.Column("renyi_order", sa.Double, nullable=False),
        sa.Column("cap", sa.Double, nullable=False),
        sa.Column("training", sa.Double, nullable=False),
        sa.Column("validation", sa.Double, nullable=False),
        sa.Column("released", sa.Boolean, nullable=False),
        sa.Column("closed", sa.Boolean, nullable=False),
        sa.Column("split_key", sa.LargeBinary, nullable=False),
        sa.Column("fingerprint", sa.Text),
        sa.Column("declared", sa.BigInteger),
        sa.Column("last_number", sa.BigInteger, nullable=False),
    )
