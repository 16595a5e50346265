"""Backing a coordinator up while it runs, and restoring it to either kind of database."""

import os
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from blindsum_common.errors import InputError
from blindsum_common.results.summary import RoundRecord
from blindsum_common.storage.backup import restoring, writing_backup
from blindsum_common.storage.database import open_database, upgraded
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.confirmation import Poll
from blindsum_server.membership.registry import Registry
from blindsum_server.storage import postgres
from blindsum_server.storage.archiving import CheckpointArchiver
from blindsum_server.storage.original import consult_original
from blindsum_server.storage.store import MIGRATIONS, JobStore, open_store

_KIND = "coordinator"
_ORIGIN = "origin.txt"  # The path of the folder that was backed up.
# In this order, a revocation during the copy is never listed while its member is still there.
_MEMBERSHIP = ["unconfirmed_members", "revocations", "members", "credentials", "ledger_copies"]


@dataclass(frozen=True)
class Restored:
    """Whom the original database had revoked since the backup, and what is still waited for."""

    revoked: list[str] | None  # None if the original could not be read.
    poll: Poll | None


def back_up(folder: ServerFolder, out: Path) -> dict[str, list[str]]:
    """Write the coordinator's settings, authority, database and checkpoints to the zip file `out`.

    Returns each job's id, with what is wrong with its checkpoints.
    """
    source = open_store(folder)
    with folder.keeping_jobs(), writing_backup(out, _KIND) as (archive, scratch):
        archive.writestr(_ORIGIN, os.fsencode(folder.path))
        for path in (folder.settings_file, folder.authority_file):
            archive.write(path, path.name)
        copy = open_database(scratch / folder.database.name, MIGRATIONS)
        _copy(source, copy, _MEMBERSHIP)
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


def restore(
    backup: Path, folder: ServerFolder, database: str | None, original: ServerFolder | None = None
) -> Restored:
    """Restore a backup to SQLite, or to the empty PostgreSQL database at the URL `database`.

    Invites are cancelled, and the members stay unconfirmed unless the original database says who
    was revoked since. `original` is the folder that was backed up, if that has moved.
    """
    url = original.settings.database if original else None
    with restoring(backup, folder.path, _KIND) as unpacked:
        origin = unpacked / _ORIGIN
        if original is None:
            url = ServerFolder(unpacked).settings.database
            if origin.exists():
                original = ServerFolder(Path(os.fsdecode(origin.read_bytes())))
        origin.unlink(missing_ok=True)
        staged = ServerFolder(unpacked)
        staged.use_database(database)
        engine = open_database(staged.database, MIGRATIONS)
        registry = Registry(staged, engine)
        registry.cancel_invites()
        registry.confirmation.require()
        if database := staged.settings.database:
            source, engine = engine, upgraded(postgres.connect(database), MIGRATIONS)
            _copy(source, engine, [*_MEMBERSHIP, "jobs", "rounds", "audit"])
            source.dispose()
            staged.database.unlink()
            registry = Registry(staged, engine)
        revoked = consult_original(registry, staged.authority, original, url)
        poll = registry.confirmation.poll()
        engine.dispose()
        staged.database_made.touch(0o600)
    return Restored(revoked, poll)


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
