"""The ledger of a running site, and the copy that a running coordinator keeps of it."""

import asyncio
import json
import shutil

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Dataset
from blindsum_common.errors import ProtocolError
from blindsum_common.transport.network import MAX_LEDGER_COPY_BYTES
from blindsum_common.v1.site_pb2 import LedgerCopy
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.ledger_copies import LedgerCopies
from blindsum_server.storage.store import open_store
from support.bookkeeping import command, lose, new_site, opened, shown
from support.in_process import Federation
from support.real import RealFederation, eventually
from support.studies import table_study

ALONE = {
    "sites": ["a"],
    "aggregation.min_sites": 1,
    "privacy.colluders": 0,
    "privacy.sample_rate": 1,
}


@pytest.mark.slow
def test_a_killed_daemon_that_loses_its_write_ahead_log_gets_nothing_back(tmp_path):
    job, tables = table_study(tmp_path, "a")
    with RealFederation(tmp_path) as federation:
        federation.enrol("lead", "analyst")
        policy = "min_sites = 1\nmin_colluders = 0\nshow_budgets = true\n"
        site = federation.enrol("a", policy=policy)
        command(
            "client", "add", site.path, "clinic", tables["a"], "--epsilon", 10, "--one-row-each"
        )
        command("client", "backup", site.path, "--out", tmp_path / "backup")
        lose(site)

        def listed(*options):
            datasets = json.loads(command("sites", "--as", federation.lead, "--json", *options))
            return [dataset["jobs_left"] for dataset in datasets[0]["datasets"]]

        federation.start_all("a")
        eventually(lambda: listed() == [9])
        assert listed("--epsilon", 1) == [69]
        federation.results(first := federation.send(job, ALONE))
        eventually(lambda: federation.budget("a").open_jobs == [] and listed() == [8])
        assert "8 more jobs of epsilon 3" in command("sites", "--as", federation.lead)
        spent = federation.budget("a").committed

        federation.stop("a", kill=True)
        assert site.ledger.with_name("ledger.db-wal").stat().st_size
        lose(site, "ledger.db-wal")
        federation.start("a")
        assert "client reconcile" in federation.log("a")
        assert federation.budget("a").committed == spent
        refused = federation.until(federation.send(job, ALONE))
        assert (refused.state, refused.rounds) == ("failed", 0)
        assert "forgotten a release" in refused.refusals["a"]

        command("client", "restore", tmp_path / "restored", tmp_path / "backup")
        assert first in command("client", "reconcile", tmp_path / "restored", status=1)
        assert shown(MemberFolder(tmp_path / "restored"))["divergence_spent"] == spent

        command("client", "reconcile", site.path, "--confirm")
        federation.results(federation.send(job, ALONE))
        eventually(lambda: listed() == [7])


@pytest.mark.slow
def test_a_folder_put_back_from_a_snapshot_is_caught_on_connecting(tmp_path, monkeypatch):
    job, tables = table_study(tmp_path)
    federation = Federation(job, tables)
    for folder in federation.folders.values():  # A simulation's own budget holds only one job.
        with opened(folder) as ledger:
            dataset = ledger.budgets()[0].dataset
        lose(folder, "ledger.db*", "spending.*")
        with opened(folder) as ledger:
            ledger.add(Dataset(**vars(dataset) | {"epsilon": 10, "delta": 1e-4}))
    site = federation.folders["a"]
    shutil.copytree(site.path, tmp_path / "snapshot")
    assert federation.run().state == "finished"
    spent = federation.budget("a").committed

    shutil.rmtree(site.path)
    shutil.copytree(tmp_path / "snapshot", site.path)
    assert federation.budget("a").committed == 0
    refused = federation.run()  # The coordinator too has restarted, so its copy is from disk.
    assert (refused.state, refused.rounds) == ("failed", 0)
    assert "forgotten a release" in refused.refusals["a"]
    assert federation.budget("a").committed == spent > 0

    monkeypatch.setattr(
        CoordinatorClient, "ledger_copy", lambda _: federation.coordinator.ledger_copies.get("a")
    )
    command("client", "reconcile", site.path, "--confirm")
    assert federation.run().state == "finished"
    assert federation.budget("a").committed == pytest.approx(2 * spent)


def test_the_coordinator_hears_of_each_charge_before_what_was_charged(tmp_path):
    federation = Federation(*table_study(tmp_path))
    federation.run()
    with opened(federation.folders["a"]) as ledger:
        charges = [(it["number"], it["kind"]) for it in ledger.audit.entries(event="release")]
    # The statistics travel in one sum with the histograms, which are charged after them.
    assert [kind for _, kind in charges[:3]] == ["size", "statistics", "histograms"]
    size, _, *sums = [number for number, _ in charges]
    head, heads = 0, {}
    for frame in federation.received["a"]:
        head = max(head, frame.ledger.number)
        if frame.contribution.HasField("keys"):
            assert head >= size
        if frame.contribution.HasField("upload"):
            heads.setdefault(frame.contribution.number, head)
    assert [*heads.values()] == sums


def test_a_cancelled_job_keeps_only_the_rounds_that_it_ran(tmp_path):
    federation = Federation(*table_study(tmp_path), {"training.rounds": 1000})

    async def cancelled():
        async with federation.running():
            job_id = await federation.submit()
            await federation.until(job_id, lambda summary: summary.rounds)
            await federation.coordinator.cancel(job_id, "lead")

    asyncio.run(cancelled())
    (account,) = federation.budget("a").accounts
    assert account.closed
    # The site's size and the table's statistics take an eighth, before the first round.
    assert 0.1 < account.committed / account.reserved < 0.2


def test_the_coordinator_keeps_a_list_until_the_next_and_bounds_what_it_keeps(tmp_path):
    new_site(tmp_path)
    copies = LedgerCopies(engine := open_store(ServerFolder(tmp_path / "coordinator")))
    copies.take("a", LedgerCopy(number=1, spending=b"list"))
    copies.flush()
    unknown_field = b"\xfa\x01\x03abc"
    copies.take(
        "a", LedgerCopy.FromString(LedgerCopy(number=2).SerializeToString() + unknown_field)
    )
    with pytest.raises(ProtocolError, match="too large"):
        copies.take("a", LedgerCopy(number=3, spending=bytes(MAX_LEDGER_COPY_BYTES)))
    copies.flush()
    kept = LedgerCopies(engine).get("a").SerializeToString()
    assert kept == LedgerCopy(number=2, spending=b"list").SerializeToString()
    assert copies.get("b") == LedgerCopy()
    engine.dispose()
