"""What each site last sent of its ledger, to be shown to it again."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "ledger_copies",
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("copy", sa.LargeBinary, nullable=False),
    )
