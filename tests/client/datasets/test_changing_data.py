"""A job finishes on the version of the data that it accepted, and pauses while that is nowhere."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
import zipfile

import pytest

from blindsum_client.admin.backup import back_up
from blindsum_client.admin.withdrawal import withdraw
from blindsum_client.daemon import site_job
from blindsum_client.datasets.registration import CHOSEN, Registration
from blindsum_client.executors.interface import WorkError
from blindsum_client.executors.tabular import executor
from blindsum_client.privacy.ledger import Ledger
from support.in_process import Federation
from support.studies import table_study, write_table

pytestmark = pytest.mark.slow

PLAIN = {"privacy.unit": "none", "training.rounds": 6}
WAITING = "waiting for c (its dataset is missing or has changed; its log has more)"


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(site_job, "POLL_SECONDS", 0.02)


def run(federation, scenario):
    async def whole():
        async with federation.running():
            return await scenario(await federation.submit())

    return asyncio.run(whole())


async def stop_in_round_two(federation, job_id):
    """Stop c's daemon in mid-job, and return the folder of its snapshot."""
    reached = asyncio.Event()

    def hold(site, frame):
        if site == "c" and "round 1 | sent training" in federation.log("c"):
            reached.set()
            return asyncio.Event().wait()
        return None

    federation.downward = hold
    await reached.wait()
    await federation.stop_site("c")
    federation.downward = lambda site, frame: None
    return federation.folders["c"].snapshot(job_id)


def register(federation, **changes):
    with contextlib.closing(Ledger(federation.folders["c"].ledger)) as ledger:
        ledger.add(dataclasses.replace(ledger.budgets()[0].dataset, **changes))


def undisturbed(job, sites):
    federation = Federation(job, sites, PLAIN)
    federation.run()
    return {name: it.tolist() for name, it in federation.model.items()}


@pytest.mark.parametrize("change", ["rewritten", "registered anew"])
def test_a_restart_on_other_data_gives_the_same_model(tmp_path, change):
    job, sites = table_study(tmp_path)
    expected, federation = undisturbed(job, sites), Federation(job, sites, PLAIN)

    async def scenario(job_id):
        await stop_in_round_two(federation, job_id)
        back_up(federation.folders["c"], tmp_path / "backup.zip")
        write_table(sites["c"], rows=300, seed=9)
        if change == "registered anew":
            register(federation, path=str(tmp_path / "gone"), registration=Registration())
        federation.start_site("c")
        return await federation.until_ended(job_id)

    assert run(federation, scenario).state == "finished"
    assert {name: it.tolist() for name, it in federation.model.items()} == expected
    assert not [*federation.folders["c"].jobs.rglob("snapshot")]
    with zipfile.ZipFile(tmp_path / "backup.zip") as backup:
        assert not [name for name in backup.namelist() if "snapshot" in name]


@pytest.mark.parametrize("loss", ["damaged", "never made"])
def test_without_a_snapshot_the_job_pauses_until_its_data_are_back(tmp_path, loss):
    job, sites = table_study(tmp_path)
    federation, accepted = Federation(job, sites, PLAIN), sites["c"].read_bytes()

    async def scenario(job_id):
        snapshot = await stop_in_round_two(federation, job_id)
        if loss == "damaged":
            data = bytearray((snapshot / "arrays").read_bytes())
            data[500] ^= 1
            (snapshot / "arrays").write_bytes(data)
        else:
            shutil.rmtree(snapshot)
        write_table(sites["c"], seed=9)
        federation.start_site("c")
        await federation.until(job_id, lambda summary: WAITING in summary.detail)
        sites["c"].write_bytes(accepted)
        return await federation.until_ended(job_id)

    assert run(federation, scenario).state == "finished"
    assert f"paused: {sites['c']} no longer gives" in federation.log("c")
    assert str(sites["c"]) not in federation.log("coordinator")


def test_a_worker_that_is_replaced_in_a_round_can_pause_the_job(tmp_path, monkeypatch):
    job, sites = table_study(tmp_path)
    federation, compute = Federation(job, sites), executor.TabularExecutor.compute
    moved, crashes = tmp_path / "moved", ["once"]

    def crashing(self, request, out):
        if self._setup.site == "c" and request.round == 2 and crashes and crashes.pop():
            shutil.rmtree(self._setup.snapshot)
            sites["c"].rename(moved)
            raise WorkError("crash", "It ended.")
        compute(self, request, out)

    monkeypatch.setattr(executor.TabularExecutor, "compute", crashing)

    async def scenario(job_id):
        await federation.until(job_id, lambda summary: WAITING in summary.detail)
        moved.rename(sites["c"])
        return await federation.until_ended(job_id)

    summary = run(federation, scenario)
    assert (summary.state, summary.refusals) == ("finished", {})
    assert summary.rounds > 2


def test_a_missing_file_is_waited_for_and_half_an_export_is_not_accepted(tmp_path, monkeypatch):
    job, sites = table_study(tmp_path)
    expected, federation = undisturbed(job, sites), Federation(job, sites, PLAIN)
    whole, read = sites["c"].read_bytes(), executor.read_registered
    sites["c"].unlink()

    def read_while_written(path, *given, **more):
        rows = read(path, *given, **more)
        if path == sites["c"] and path.read_bytes() != whole:
            path.write_bytes(whole)
        return rows

    monkeypatch.setattr(executor, "read_registered", read_while_written)

    async def scenario(job_id):
        await federation.until(job_id, lambda summary: summary.detail == WAITING)
        sites["c"].write_bytes(whole[: len(whole) // 2])
        return await federation.until_ended(job_id)

    assert run(federation, scenario).state == "finished"
    assert {name: it.tolist() for name, it in federation.model.items()} == expected
    assert f"{sites['c']} is missing" in federation.log("c")
    assert f"{sites['c']} is being written" in federation.log("c")


def test_a_job_goes_on_if_the_other_sites_suffice(tmp_path):
    job, sites = table_study(tmp_path, "abcd")
    federation = Federation(job, sites, PLAIN | {"wait": 0})
    unnamed = json.loads(federation.simulated.submission.package.job) | {"sites": None}
    federation.simulated.submission.package.job = json.dumps(unnamed | {"all_sites": False})
    sites["c"].unlink()
    summary = federation.run()
    assert (summary.state, summary.sites) == ("finished", ["a", "b", "d"])
    assert "c paused (data: " in federation.log("coordinator")


def test_withdrawing_deletes_the_snapshot_with_no_daemon_running(tmp_path):
    federation = Federation(*table_study(tmp_path), PLAIN)

    async def scenario(job_id):
        snapshot = await stop_in_round_two(federation, job_id)
        assert snapshot.exists()
        with contextlib.closing(Ledger(federation.folders["c"].ledger)) as ledger:
            withdraw(federation.folders["c"], ledger, job_id)
        assert not snapshot.exists()

    run(federation, scenario)


def test_a_column_that_is_kept_back_later_is_not_read_from_the_snapshot(tmp_path):
    federation = Federation(*table_study(tmp_path), PLAIN)

    async def scenario(job_id):
        snapshot = await stop_in_round_two(federation, job_id)
        register(federation, registration=Registration(kept_back={"marker": CHOSEN}))
        federation.start_site("c")
        summary = await federation.until_ended(job_id)
        assert "keeps back 'marker'" in summary.refusals["c"]
        assert not snapshot.exists()

    run(federation, scenario)
