"""Where the simulation takes over the clock, secret randomness and writes, and watches the sums.

The product has no hook for any of this. In particular, nothing in it can seed its secrets.
"""

import contextlib
import errno
import functools
import os
import random
import secrets
import sqlite3
import stat
import time
from pathlib import Path

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from sqlalchemy.engine.default import DefaultDialect

from blindsum_client.policy import rules
from blindsum_client.privacy.ledger import store
from blindsum_common.secagg.protocols.aggregator import Aggregator
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_server.aggregation.collector import Collector
from deterministic.loop import CURRENT

EPOCH = 1.7e9  # The wall clock's time at the start of every run.
_read_once = functools.cache(rules.read_toml)
_SCHEMA, _COMPILED = sa.MetaData(), {}


def seed_secrets(patch, seed):
    patch.setattr(random, "_urandom", random.Random(f"secrets {seed}").randbytes)
    for kind in (X25519PrivateKey, Ed25519PrivateKey):
        patch.setattr(
            kind, "generate", lambda it=kind: it.from_private_bytes(secrets.token_bytes(32))
        )


def install(patch, world):
    """Replace the seams for one run. `patch` is a `pytest.MonkeyPatch`."""
    seed_secrets(patch, world.seed)
    patch.setattr(time, "monotonic", world.loop.time)
    patch.setattr(time, "time", lambda: EPOCH + world.loop.now)
    _take_over_writes(patch, world)
    _watch_sums(patch, world.checker)
    # These only cost time here, where no policy changes and no two processes run at once.
    patch.setattr(rules, "read_toml", _read_once)
    patch.setattr(store, "FileLock", lambda *_, **__: contextlib.nullcontext())


def _take_over_writes(patch, world):
    faults, create_engine = world.faults, sa.create_engine
    commit, execute = DefaultDialect.do_commit, DefaultDialect.do_execute

    def fsync(descriptor):
        """Stand in for the flush of a new file before its renaming, or of its folder after it."""
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            faults.after_write()
        elif faults.before_write(functools.partial(_tear, descriptor)):
            raise OSError(
                code := (errno.ENOSPC, errno.EIO, errno.EROFS)[world.seed % 3], os.strerror(code)
            )

    def do_commit(dialect, connection):
        changes, process = connection.total_changes, CURRENT.get()
        wrote = changes != connection.info.get("changes", 0)
        connection.info["changes"] = changes
        if process and wrote and faults.before_write():
            connection.rollback()
            raise sqlite3.OperationalError("database or disk is full")
        commit(dialect, connection)
        if process and wrote:
            world.checker.committed(process.name)
            faults.after_write()

    def do_execute(dialect, cursor, *statement):
        if (process := CURRENT.get()) and process.deposed:
            raise sqlite3.OperationalError("the connection that held the lock is gone")
        execute(dialect, cursor, *statement)

    def recorded_engine(*given, **options):
        world.engines.append(engine := create_engine(*given, **options))
        engine._compiled_cache = _COMPILED
        return engine

    patch.setattr(os, "fsync", fsync)
    patch.setattr(DefaultDialect, "do_commit", do_commit)
    patch.setattr(DefaultDialect, "do_execute", do_execute)
    patch.setattr(sa, "create_engine", recorded_engine)
    # A new process reads the schema and compiles its SQL, which would be a third of a run's time.
    patch.setattr(sa, "MetaData", lambda: _SCHEMA)
    patch.setattr(DefaultDialect, "__hash__", lambda _: 0, raising=False)
    patch.setattr(DefaultDialect, "__eq__", lambda *_: True, raising=False)


def _tear(descriptor):
    """Leave half of a file that was being written, which the dying process then cannot remove."""
    path = Path(f"/proc/self/fd/{descriptor}").readlink()
    data = path.read_bytes()
    path.with_name(f"{path.name}x").write_bytes(data[: len(data) // 2])


def _watch_sums(patch, checker):
    upload, start, checked = SecAggClient.upload, Aggregator.start, Collector._checked

    def watched_upload(client, integers):
        checker.masked(CURRENT.get().name, client.plan, integers.copy())
        return upload(client, integers)

    def watched_start(aggregator):
        if not CURRENT.get().deposed:  # No site hears from that one.
            checker.planned(aggregator.plan)
        return start(aggregator)

    def watched_total(collector, opened):
        if not CURRENT.get().deposed:
            checker.opened(opened.plan, opened.survivors, opened.total)
        return checked(collector, opened)

    patch.setattr(SecAggClient, "upload", watched_upload)
    patch.setattr(Aggregator, "start", watched_start)
    patch.setattr(Collector, "_checked", watched_total)
