"""The coordinator's database, and its record of jobs and rounds."""

from pathlib import Path

import sqlalchemy as sa

from blindsum_common.errors import InputError
from blindsum_common.job.study import Study
from blindsum_common.results.summary import RoundRecord, Summary
from blindsum_common.storage.audit import AuditLog
from blindsum_common.storage.database import open_database, upgraded
from blindsum_common.storage.files import write_file
from blindsum_common.v1.site_pb2 import JobPackage
from blindsum_server.folder import ServerFolder
from blindsum_server.storage import postgres
from blindsum_server.storage.checkpoint_index import CheckpointIndex

MIGRATIONS = Path(__file__).with_name("migrations")
_RESTORE = "Put it back, or run `blindsum server restore` with a backup and a new folder."


def open_store(folder: ServerFolder, *, lead: bool = False) -> sa.Engine:
    """Open the coordinator's database, SQLite or PostgreSQL, and upgrade its schema.

    With `lead`, also take the lock that lets only one coordinator run jobs from PostgreSQL. A
    database that has been lost is never replaced by an empty one, which would know no member.
    """
    settings, path = folder.settings, folder.database
    is_marked = folder.database_made.exists()
    was_made = is_marked or any(folder.jobs.glob("*/*.safetensors"))
    if (url := settings.database) is None:
        if was_made and not (path.exists() and path.stat().st_size):
            raise _lost(f"{path} is missing or empty")
        engine = open_database(path, MIGRATIONS, _RESTORE)
    else:
        seconds = settings.phase_seconds
        engine = postgres.connect_as_leader(url, seconds) if lead else postgres.connect(url)
        if was_made and not sa.inspect(engine).has_table("members"):
            engine.dispose()
            raise _lost(f"The database that {folder.settings_file} names is empty")
        upgraded(engine, MIGRATIONS)
    if not is_marked:
        write_file(folder.database_made, b"")
    return engine


def _lost(finding: str) -> InputError:
    return InputError(f"{finding}, so the federation's members and jobs are lost. {_RESTORE}")


def unknown_job(job_id: str) -> InputError:
    return InputError(f"There is no job {job_id[:80]!r}. `blindsum job list` shows the ids.")


class JobStore:
    """The coordinator's stored jobs, with their summaries and the records of their rounds.

    Submissions, rounds, endings and deletions are also entered in `audit`. A backup leaves that
    out, since it copies the audit log as it is.
    """

    def __init__(self, engine: sa.Engine, audit: AuditLog | None = None) -> None:
        self._engine = engine
        self._audit = audit
        self._jobs, self._rounds = (
            sa.Table(name, sa.MetaData(), autoload_with=engine) for name in ("jobs", "rounds")
        )
        # Built once, since every round runs both.
        self._update = self._jobs.update().where(self._jobs.c.id == sa.bindparam("job"))
        self._append = self._rounds.insert()

    def add(self, study: Study, summary: Summary, index: CheckpointIndex | None = None) -> None:
        row = {"id": study.id, "package": study.package.SerializeToString(), **_row(summary, index)}
        with self._engine.begin() as db:
            db.execute(self._jobs.insert(), row)
            terms = summary.model_dump(include={"name", "submitter", "protocol", "unit"})
            terms |= summary.model_dump(include={"delta", "label_epsilon"}, exclude_none=True)
            terms |= study.job.model_dump(include={"dataset", "purpose"})
            self._log(db, "job", summary, digest=study.digest.hex(), code=study.code_hash, **terms)

    def save(
        self, summary: Summary, *records: RoundRecord, index: CheckpointIndex | None = None
    ) -> None:
        """Save a job's summary and new rounds. A round counts as finished once this returns."""
        with self._engine.begin() as db:
            if not db.execute(self._update, {"job": summary.id, **_row(summary, index)}).rowcount:
                return  # The job has been deleted.
            for record in records:
                row = {"job_id": summary.id, "round": record.round}
                db.execute(self._append, row | {"record": record.model_dump_json()})
                facts = {"round", "participants", "dropped", "epsilon", "bytes_up", "bytes_down"}
                self._log(db, "round", summary, **record.model_dump(include=facts))
            if summary.ended:
                facts = {"state", "detail", "rounds", "epsilon"}
                self._log(db, "end", summary, **summary.model_dump(include=facts))

    def rewind(self, summary: Summary, index: CheckpointIndex) -> None:
        """Take a job back to an earlier checkpoint. Only the audit log keeps the later rounds."""
        later = self._rounds.c.job_id == summary.id, self._rounds.c.round > summary.rounds
        with self._engine.begin() as db:
            db.execute(self._update, {"job": summary.id, **_row(summary, index)})
            db.execute(self._rounds.delete().where(*later))
            self._log(db, "rewind", summary, rounds=summary.rounds)

    def checkpoints(self, job_id: str) -> tuple[Summary, CheckpointIndex] | None:
        """Return a job's summary and its index of checkpoints, as of one moment."""
        columns = self._jobs.c
        query = sa.select(columns.summary, columns.checkpoints).where(columns.id == job_id)
        with self._engine.begin() as db:
            row = db.execute(query).first()
        if row is None:
            return None
        return Summary.model_validate_json(row[0]), CheckpointIndex.model_validate_json(row[1])

    def delete(self, summary: Summary, by: str | None) -> None:
        """Delete a job and its rounds, for the member `by` or else for the operator."""
        with self._engine.begin() as db:
            db.execute(self._rounds.delete().where(self._rounds.c.job_id == summary.id))
            db.execute(self._jobs.delete().where(self._jobs.c.id == summary.id))
            self._log(db, "deletion", summary, **({"member": by} if by else {"by": "the operator"}))

    def was_deleted(self, job_id: str) -> bool:
        return bool(self._audit and any(self._audit.entries(event="deletion", job=job_id)))

    def ids(self) -> set[str]:
        with self._engine.begin() as db:
            return set(db.scalars(sa.select(self._jobs.c.id)))

    def _log(self, db: sa.Connection, event: str, summary: Summary, /, **facts: object) -> None:
        if self._audit:
            self._audit.append(db, event, job=summary.id, **facts)

    def summary(self, job_id: str) -> Summary | None:
        found = self._summaries(sa.select(self._jobs.c.summary).where(self._jobs.c.id == job_id))
        return found[0] if found else None

    def newest(self, limit: int | None) -> list[Summary]:
        query = sa.select(self._jobs.c.summary).order_by(self._jobs.c.position.desc())
        return self._summaries(query.limit(limit))

    def unfinished(self) -> list[Summary]:
        """Return the summaries of the jobs that have not ended, in the order of submission."""
        query = sa.select(self._jobs.c.summary).where(~self._jobs.c.ended)
        return self._summaries(query.order_by(self._jobs.c.position))

    def study(self, job_id: str) -> Study:
        with self._engine.begin() as db:
            query = sa.select(self._jobs.c.package).where(self._jobs.c.id == job_id)
            package = db.scalar(query)
        if package is None:
            raise unknown_job(job_id)
        return Study.parse(job_id, JobPackage.FromString(package))

    def rounds(self, job_id: str, after: int = 0, limit: int | None = None) -> list[str]:
        """Return the records of a job's rounds after round `after`, as lines of rounds.jsonl."""
        columns = self._rounds.c
        query = sa.select(columns.record).where(columns.job_id == job_id, columns.round > after)
        with self._engine.begin() as db:
            return list(db.scalars(query.order_by(columns.round).limit(limit)))

    def _summaries(self, query: sa.Select[str]) -> list[Summary]:
        with self._engine.begin() as db:
            return [Summary.model_validate_json(text) for text in db.scalars(query)]


def _row(summary: Summary, index: CheckpointIndex | None) -> dict[str, object]:
    row = {"ended": summary.ended, "summary": summary.model_dump_json()}
    return row | {"checkpoints": index.model_dump_json()} if index else row
