"""PostgreSQL with a standby, backups, migrations, and disks that fill."""

import contextlib
import re
import shutil
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from blindsum.jobs.remote import CoordinatorClient
from blindsum.simulation.federation import free_port
from blindsum_client.privacy.ledger.budget import job_epsilon
from blindsum_common.errors import BlindsumError
from blindsum_common.storage.database import open_database
from blindsum_server.storage.store import MIGRATIONS
from support.real import LONG, NO_PRIVACY, RealFederation, blindsum, eventually
from support.relay import Relay
from support.studies import table_study, vector_study

pytestmark = pytest.mark.xdist_group("stores")


def goes_on(federation, job_id):
    def rounds():
        with contextlib.suppress(BlindsumError):
            return CoordinatorClient(federation.lead).status(job_id).rounds + 1

    done = eventually(rounds)
    eventually(lambda: (rounds() or 0) > done + 2)


@pytest.mark.slow
def test_a_standby_takes_over_and_two_never_run_one_job(tmp_path, new_database):
    job, sites = table_study(tmp_path)
    options, spare = ["--database", new_database()], free_port()
    with (
        RealFederation(tmp_path, "phase_seconds = 8\n", options) as federation,
        Relay(federation.port) as front,
    ):
        # A second machine: its own port, and the first one's authority and jobs.
        standby = shutil.copytree(federation.server, tmp_path / "standby")
        (federation.server / "jobs").mkdir()
        (standby / "jobs").symlink_to(federation.server / "jobs")
        settings = (standby / "server.toml").read_text()
        (standby / "server.toml").write_text(settings.replace(f":{federation.port}", f":{spare}"))
        federation.populate(sites)
        for name in ("lead", *sites):
            federation.redirect(name, f"127.0.0.1:{front.port}")
        federation.start_all(*sites)
        leads = federation.start("standby", wait=False)
        eventually(lambda: "standing by" in federation.log("standby"))
        job_id = federation.send(job, LONG)
        goes_on(federation, job_id)
        blindsum("server", "probe", standby, status=1)

        # A coordinator that only freezes is the hard case: it wakes, and believes that it leads.
        federation.processes["coordinator"].send_signal(signal.SIGSTOP)
        try:
            eventually(leads)
            front.target = spare
            front.cut()
            goes_on(federation, job_id)
        finally:
            federation.processes["coordinator"].send_signal(signal.SIGCONT)
        eventually(lambda: "Another coordinator holds" in federation.log("coordinator"))
        blindsum("server", "probe", federation.server, status=1)
        goes_on(federation, job_id)

        federation.stop("standby", kill=True)
        front.target = federation.port
        goes_on(federation, job_id)
        new_database.restart()
        eventually(lambda: federation.log("coordinator").count("listening on") == 3)
        goes_on(federation, job_id)
        CoordinatorClient(federation.lead).cancel(job_id)
    logs = federation.log("coordinator") + federation.log("standby")
    rounds = re.findall(r"\] round (\d+)/", logs)
    assert len(rounds) == len(set(rounds)) > 10
    assert "Traceback" not in logs


@pytest.mark.slow
def test_members_come_and_go_beside_a_coordinator_on_postgresql(tmp_path, new_database):
    with RealFederation(tmp_path, options=["--database", new_database()]) as federation:
        federation.start("coordinator")
        invite = tmp_path / "bern.invite"
        blindsum("server", "invite", federation.server, "bern", "--out", invite, timeout=40)
        blindsum("client", "join", tmp_path / "bern", invite)
        blindsum("server", "revoke", federation.server, "bern", timeout=40)
        assert "All 3 entries" in blindsum("audit", "verify", federation.server).stdout


@pytest.mark.slow
def test_a_running_federation_is_backed_up_and_restored(tmp_path, new_database):
    job, sites = table_study(tmp_path, "abcd")
    with RealFederation(tmp_path) as federation:
        federation.populate(sites)
        federation.start_all(*sites)
        finished, running = federation.send(job), federation.send(job, LONG)
        model, rounds = federation.results(finished)
        goes_on(federation, running)

        for database in (["--database", new_database()], []):
            blindsum("server", "backup", federation.server, "--out", tmp_path / "server.zip")
            federation.stop("coordinator", kill=True)
            refused = blindsum(
                "server", "restore", federation.server, tmp_path / "server.zip", status=2
            )
            assert "replaces nothing" in refused.stderr
            shutil.rmtree(federation.server)
            blindsum("server", "restore", federation.server, tmp_path / "server.zip", *database)
            assert (federation.server / "coordinator.db").exists() == (not database)
            federation.start("coordinator")
            goes_on(federation, running)
            restored, same_rounds = federation.results(finished)
            assert same_rounds == rounds
            assert all(np.array_equal(model[name], restored[name]) for name in model)

        site, saved = tmp_path / "a", tmp_path / "a.zip"
        blindsum("client", "backup", site, "--out", saved)
        federation.stop("a", kill=True)
        shutil.rmtree(site)
        assert (
            "not a member's"
            in blindsum("client", "restore", site, tmp_path / "server.zip", status=2).stderr
        )
        since = "--spent", "clinic=4,1e-5", "--spent", "clinic=none", "--leave", "later-job"
        assert running in blindsum("client", "restore", site, saved, *since).stdout
        assert not federation.budget("a").guaranteed
        assert (site / "withdrawn" / "later-job").exists()
        accounts = federation.budget("a").accounts
        assert [job_epsilon(it) for it in accounts] == pytest.approx([3, 3, 4, 0], abs=0.01)
        federation.start("a")
        assert "closed" in federation.until(running, lambda it: "a" in it.refusals).refusals["a"]
        goes_on(federation, running)


def test_a_migration_keeps_rows_and_an_older_release_keeps_out(tmp_path):
    path, later = tmp_path / "store.db", shutil.copytree(MIGRATIONS, tmp_path / "migrations")
    open_database(path, MIGRATIONS).dispose()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("INSERT INTO members VALUES ('bern', 'site', x'01')")
        (head,) = db.execute("SELECT * FROM alembic_version").fetchone()
        script = (
            f"from alembic import op\nrevision, down_revision = '9999', '{head}'\ndef upgrade():\n"
        )
        script += "    op.execute('ALTER TABLE members ADD note TEXT')\n"
        (later / "9999_test.py").write_text(script + "    raise KeyboardInterrupt\n")
        with pytest.raises(KeyboardInterrupt):
            open_database(path, later)
        assert db.execute("SELECT * FROM members").fetchall() == [("bern", "site", b"\x01")]
        (later / "9999_test.py").write_text(script)
        open_database(path, later).dispose()
        assert db.execute("SELECT name, note FROM members").fetchall() == [("bern", None)]
    with pytest.raises(BlindsumError, match="newer Blindsum"):
        open_database(path, MIGRATIONS)


def test_threads_migrate_their_own_databases_from_a_folder_with_any_name(tmp_path):
    migrations = shutil.copytree(MIGRATIONS, tmp_path / "100% odd: a, b" / "migrations")
    paths = [tmp_path / f"{number}.db" for number in range(8)]
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(lambda path: open_database(path, migrations).dispose(), paths))
    for path in paths:
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("SELECT * FROM ledger_copies").fetchall() == []


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(folder):
    with (folder / "filler").open("wb", buffering=0) as file:

        def top_up():
            # SQLite reuses its log's blocks, and could otherwise go on for a long time.
            for ledger in folder.glob("ledger.db"):
                db = sqlite3.connect(ledger)
                with contextlib.closing(db), contextlib.suppress(sqlite3.OperationalError):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # It fails once there is no room.
            with contextlib.suppress(OSError):
                while file.write(bytes(4096)):
                    pass
            return True

        yield top_up
    (folder / "filler").unlink()


@pytest.mark.slow
def test_full_disks_pause_a_job_and_corrupt_nothing(tmp_path):
    width = 300_000  # Uploads this large are spooled to disk.
    job, sites = vector_study(tmp_path, {name: np.ones((1, width)) for name in "abc"})
    with (
        small_disk(tmp_path / "coordinator"),
        small_disk(tmp_path / "a"),
        RealFederation(tmp_path) as federation,
    ):
        federation.populate(sites, NO_PRIVACY)
        federation.start_all(*sites)

        def outlasts_a_full_disk(job_id, name, words):
            goes_on(federation, job_id)
            with filled(tmp_path / name) as top_up:
                eventually(
                    lambda: (
                        top_up()
                        and words in CoordinatorClient(federation.lead).status(job_id).detail
                    )
                )
            assert "free some space" in federation.log(name).lower()
            goes_on(federation, job_id)
            return CoordinatorClient(federation.lead).cancel(job_id).rounds

        # Only a private job writes to a site's ledger in each round.
        outlasts_a_full_disk(federation.send(job, LONG), "a", "a (cannot write to its disk")
        job_id = federation.send(job, LONG | {"privacy.unit": "none"})
        rounds = outlasts_a_full_disk(job_id, "coordinator", "cannot store")
        federation.job("fetch", job_id, "--out", tmp_path / "out")
        assert len(list((federation.server / "jobs" / job_id).iterdir())) <= 2
    model = safetensors.numpy.load_file(tmp_path / "out" / "model" / "model.safetensors")
    np.testing.assert_allclose(model["weight"], rounds, rtol=1e-6)
    assert "Traceback" not in federation.log("coordinator") + federation.log("a")
