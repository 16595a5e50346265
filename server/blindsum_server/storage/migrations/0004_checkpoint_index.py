"""Each job's index of checkpoints. Before it, their names followed from the job's summary."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("checkpoints", sa.Text, nullable=False, server_default="{}"))
    jobs = sa.table("jobs", sa.column("id"), sa.column("summary"), sa.column("checkpoints"))
    db = op.get_bind()
    for job_id, text in db.execute(sa.select(jobs.c.id, jobs.c.summary)).all():
        summary = json.loads(text)
        if summary["algorithm"] == "split":  # Its model is at its parties.
            continue
        last, best = summary["rounds"], summary.get("peak_round") or summary.get("best_round")
        entries = [
            {
                "rounds": rounds,
                "file": {"name": f"round-{rounds}.safetensors"},
                "best": {"name": f"best-{best}.safetensors"} if best and best <= rounds else None,
            }
            for rounds in range(max(last - 1, 0), last + 1)
        ]
        index = json.dumps({"entries": entries})
        db.execute(jobs.update().where(jobs.c.id == job_id).values(checkpoints=index))
