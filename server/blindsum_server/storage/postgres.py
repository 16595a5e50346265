"""PostgreSQL, where a lock decides which of several coordinators runs."""

import math
from typing import Any

import sqlalchemy as sa

from blindsum_common.errors import InputError, StorageError, missing_extra
from blindsum_common.storage.database import (
    LEADER_LOCK,
    NO_RIGHT,
    NO_SCHEMA,
    READ_ONLY,
    explain_failures,
)

_LEAST_TIMEOUT_SECONDS = 2
_USE_THE_PRIMARY = "Point `database` in server.toml at the primary server, which takes writes."
_OWN_IT = "Make this user its owner: ALTER DATABASE name OWNER TO user."
_REMEDIES = {READ_ONLY: _USE_THE_PRIMARY, NO_RIGHT: _OWN_IT, NO_SCHEMA: _OWN_IT}


class LockHeldError(StorageError):
    """Another coordinator runs on this database."""


def connect(url: str, **options: Any) -> sa.Engine:
    """Return an engine for a PostgreSQL URL, whose failures become errors with a remedy."""
    try:
        parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
        timeouts = {"connect_timeout": 10, "tcp_user_timeout": 10_000, "keepalives_idle": 5}
        engine = sa.create_engine(parsed, connect_args=timeouts, client_encoding="utf8", **options)
    except (ValueError, sa.exc.ArgumentError):
        raise InputError("The database's URL is not like postgresql://user@host/name.") from None
    except ImportError:
        raise missing_extra("PostgreSQL needs an extra", "postgres") from None
    name = parsed.set(drivername="postgresql", query={}).render_as_string()
    explain_failures(engine, name, _remedy)
    return engine


def _remedy(error: BaseException) -> str:
    usual = "Check that its server runs, has space, and admits this user."
    return _REMEDIES.get(getattr(error, "sqlstate", ""), usual)


def connect_as_leader(url: str, silent_seconds: float) -> sa.Engine:
    """Take the leader's lock, or raise LockHeldError, and return an engine that holds it.

    The engine has one connection, which is never replaced, so a coordinator that has lost the lock
    can write nothing more. Threads take turns with it. The server ends the connection, and frees
    the lock, if it is silent for `silent_seconds`.
    """
    engine = connect(url, pool_size=1, max_overflow=0, pool_timeout=None)
    milliseconds = str(math.ceil(1000 * max(silent_seconds, _LEAST_TIMEOUT_SECONDS)))
    try:
        with engine.begin() as db:
            # A replica grants the lock too, and knows nothing of who holds it at the primary.
            if db.scalar(sa.select(sa.func.current_setting("transaction_read_only"))) == "on":
                raise StorageError(
                    f"The database is read-only, as a replica is. {_USE_THE_PRIMARY}"
                )
            if not db.scalar(sa.select(sa.func.pg_try_advisory_lock(LEADER_LOCK))):
                raise LockHeldError("Another coordinator holds the database's lock.")
            for limit in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
                db.execute(sa.select(sa.func.set_config(limit, milliseconds, False)))
    except StorageError:
        engine.dispose()
        raise
    sa.event.listen(engine, "do_connect", _refuse)
    return engine


def _refuse(*_: object) -> None:
    raise StorageError("The connection that held the database's lock is gone.")
