"""Backing a coordinator up while it runs, and restoring it to either kind of database."""

from pathlib import Path

import sqlalchemy as sa

from blindsum_common.errors import InputError
from blindsum_common.results.summary import RoundRecord
from blindsum_common.storage.backup import restoring, writing_backup
from blindsum_common.storage.database import open_database, upgraded
from blindsum_server.folder import ServerFolder
from blindsum_server.storage import postgres
from blindsum_server.storage.archiving import CheckpointArchiver
from blindsum_server.storage.store import MIGRATIONS, JobStore, open_store

_KIND = "coordinator"


def back_up(folder: ServerFolder, out: Path) -> dict[str, list[str]]:
    """Write the coordinator's settings, authority, database and checkpoints to the zip file `out`.

    Returns each job's id, with what is wrong with its checkpoints.
    """
    source = open_store(folder)
    with writing_backup(out, _KIND) as (archive, scratch):
        for path in (folder.settings_file, folder.authority_file):
            archive.write(path, path.name)
        copy = open_database(scratch / folder.database.name, MIGRATIONS)
        _copy(source, copy, ["members", "credentials", "ledger_copies"])
        live, saved = JobStore(source), JobStore(copy)
        archiver = CheckpointArchiver(live, folder.jobs, archive, scratch, out)
        faults = {}
        for job in live.newest(None)[::-1]:
            study = live.study(job.id)
            if archived := archiver.archive(job.id, study.manifest):
                summary, index, faults[job.id] = archived
                saved.add(study, summary, index)
                lines = live.rounds(job.id, 0, summary.rounds)
                saved.save(summary, *map(RoundRecord.model_validate_json, lines))
        _copy(source, copy, ["audit"])
        copy.dispose()
        archive.write(scratch / folder.database.name, folder.database.name)
    source.dispose()
    return faults


def restore(backup: Path, folder: ServerFolder, database: str | None) -> None:
    """Restore a backup to SQLite, or to the empty PostgreSQL database at the URL `database`."""
    with restoring(backup, folder.path, _KIND) as unpacked:
        staged = ServerFolder(unpacked)
        staged.use_database(database)
        if database := staged.settings.database:
            source = open_database(staged.database, MIGRATIONS)
            target = upgraded(postgres.connect(database), MIGRATIONS)
            tables = ["members", "credentials", "ledger_copies", "jobs", "rounds", "audit"]
            _copy(source, target, tables)
            source.dispose()
            target.dispose()
            staged.database.unlink()
        staged.database_made.touch(0o600)


def _copy(source: sa.Engine, target: sa.Engine, names: list[str]) -> None:
    with source.begin() as old, target.begin() as new:
        for name in names:
            given, table = (sa.Table(name, sa.MetaData(), autoload_with=db) for db in (old, new))
            if new.execute(table.select().limit(1)).first():
                raise InputError("That database already holds a federation. Name an empty one.")
            # The new database numbers the jobs itself, in the same order.
            columns = [column for column in given.c if column.name != "position"]
            rows = old.execute(sa.select(*columns).order_by(*given.primary_key))
            for some in rows.mappings().partitions(100):
                new.execute(table.insert(), [*map(dict, some)])
