"""Opening a versioned database, whose commits survive a power cut."""

import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.engine import ExceptionContext

from blindsum_common.errors import BlindsumError, StorageError

# PostgreSQL's advisory locks share one space of keys, so all of ours are here.
_MIGRATION_LOCK, LEADER_LOCK, AUDIT_LOCK = (0x626C696E6473_00 + number for number in range(3))
# The SQL states of failures that lie in how a server was set up.
READ_ONLY, NO_RIGHT, NO_SCHEMA = "25006", "42501", "3F000"

_ALEMBIC_ENVIRONMENT = Path(__file__).with_name("alembic_environment")
# Alembic keeps the current connection in module globals, so only one thread may use it at a time.
_ALEMBIC_IN_USE = threading.Lock()


def open_database(path: Path, migrations: Path, if_damaged: str = "Restore a backup.") -> sa.Engine:
    """Open or create an SQLite database, and bring it up to date."""
    path.touch(mode=0o600)
    return upgraded(connect_sqlite(path, if_damaged), migrations)


def connect_sqlite(path: Path, if_damaged: str = "Restore a backup.") -> sa.Engine:
    """Return an engine for an SQLite database as it is."""

    def remedy(error: BaseException) -> str:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return f"The file is damaged. {if_damaged}"
        return "If its disk is full, free some space."

    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))
    sa.event.listen(engine, "connect", _configure)
    # The write lock is taken up front, so that a check and its update are one step.
    sa.event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN IMMEDIATE"))
    explain_failures(engine, str(path), remedy)
    return engine


def explain_failures(engine: sa.Engine, name: str, remedy: Callable[[BaseException], str]) -> None:
    """Make the engine raise StorageError, with a remedy, when the database itself fails."""

    def explain(context: ExceptionContext) -> None:
        kind, error = type(context.sqlalchemy_exception), context.original_exception
        failed = context.is_disconnect or kind in (sa.exc.OperationalError, sa.exc.DatabaseError)
        if failed or getattr(error, "sqlstate", None) in (READ_ONLY, NO_RIGHT, NO_SCHEMA):
            cause = str(error).partition("\n")[0]
            raise StorageError(f"Cannot use the database {name}: {cause}. {remedy(error)}")

    sa.event.listen(engine, "handle_error", explain)


def upgraded(engine: sa.Engine, migrations: Path) -> sa.Engine:
    """Bring a database up to the newest of the Alembic `migrations`, in one transaction.

    Their files are named `<revision>_<subject>.py`, and revisions sort in order. That is
    enough to tell that a database is up to date without importing Alembic, which is slow.
    """
    known = sorted(file.name.partition("_")[0] for file in migrations.glob("[0-9]*.py"))
    with engine.begin() as db:
        if engine.name == "postgresql":
            db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        found = None
        if sa.inspect(db).has_table("alembic_version"):
            found = db.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if found is not None and found not in known:
            raise BlindsumError(f"{engine.url} was written by a newer Blindsum. Upgrade this one.")
        if found != known[-1]:
            _migrate(db, migrations)
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None
    durable = "journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"
    for pragma in ("busy_timeout=30000", "foreign_keys=ON", *durable):
        connection.execute(f"PRAGMA {pragma}")


def _migrate(db: sa.Connection, migrations: Path) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("path_separator", "newline")  # A path may hold spaces and colons.
    folders = {"script_location": _ALEMBIC_ENVIRONMENT, "version_locations": migrations}
    for option, folder in folders.items():
        # Alembic's options go through configparser, which gives a meaning to a single "%".
        config.set_main_option(option, str(folder.absolute()).replace("%", "%%"))
    with _ALEMBIC_IN_USE:
        command.upgrade(config, "head")
