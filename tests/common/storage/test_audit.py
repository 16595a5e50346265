import contextlib
import json
import shutil
import sqlite3

import pytest
from typer.testing import CliRunner

from blindsum.cli.main import app
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.errors import BlindsumError, InputError
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage import backup
from blindsum_server.storage.store import open_store
from support.in_process import Federation
from support.studies import table_study


def audit(*words):
    return CliRunner().invoke(app, ["audit", *map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    made = Federation(*table_study(tmp_path_factory.mktemp("audited")))
    made.run()
    return made


@pytest.fixture(params=["coordinator", "site"])
def folder(request, federation, tmp_path):
    """A copy, with its head kept beside it."""
    source = federation.folders["a"] if request.param == "site" else federation.simulated.server
    copy = shutil.copytree(source.path, tmp_path / "copy")
    (tmp_path / "head").write_text(audit("head", copy))
    return copy


def run_sql(folder, script):
    with contextlib.closing(sqlite3.connect(next(folder.glob("*.db")))) as database:
        database.executescript(script)


def values_in_each_sum(federation):
    """By a site's log. Statistics and histograms share the first sum."""
    with contextlib.closing(Ledger(federation.folders["a"].ledger)) as ledger:
        releases = ledger.audit.entries(event="release")
        _, statistics, histograms, *others = (it["values"] for it in releases)
    return [statistics + histograms, *others]


def test_without_noise_a_site_logs_each_querys_overflow_counter_too(tmp_path):
    federation = Federation(*table_study(tmp_path), {"privacy.unit": "none"})
    federation.run()
    assert 8 * values_in_each_sum(federation)[0] == len(federation.uploads("a")[1])


@pytest.mark.slow
def test_a_site_logs_every_release_with_the_cost_that_its_ledger_holds(federation):
    entries = [*Ledger(federation.folders["a"].ledger).audit.entries(event="release")]
    uploads, (account,) = federation.uploads("a").values(), federation.budget("a").accounts
    assert [it["kind"] for it in entries[:4]] == ["size", "statistics", "histograms", "distances"]
    assert [4 * count for count in values_in_each_sum(federation)] == [*map(len, uploads)]
    assert all(it["peers"] == ["b", "c"] and it["job"] == account.job_id for it in entries[1:])
    for part in "training", "validation":
        costs = (it["cost"]["divergence"] for it in entries if it["cost"]["part"] == part)
        assert sum(costs) == pytest.approx(getattr(account, part))


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("UPDATE audit SET entry = replace(entry, '20', '19') WHERE number = 3", "3 was edited"),
        ("UPDATE audit SET signature = 'x' WHERE number = 2", "2 was edited"),
        ("DELETE FROM audit WHERE number = 1", "1 was removed"),
        ("DELETE FROM audit WHERE number = 4", "4 was removed"),
        (
            "DELETE FROM audit WHERE number = 4;"
            "UPDATE audit SET number = -number WHERE number > 4;"
            "UPDATE audit SET number = -number - 1 WHERE number < 0",
            "4 was edited",
        ),
    ],
)
def test_an_edited_or_removed_entry_is_found(folder, script, finding):
    assert "intact" in audit("verify", folder)
    run_sql(folder, script)
    with pytest.raises(BlindsumError, match=finding):
        audit("verify", folder)


@pytest.mark.parametrize("kept", [0, 5])
def test_truncation_is_found_against_a_kept_head_alone(folder, kept):
    run_sql(folder, f"DELETE FROM audit WHERE number > {kept}")
    assert "Only --head" in audit("verify", folder)
    with pytest.raises(BlindsumError, match="cut short"):
        audit("verify", folder, "--head", folder.parent / "head")


def test_the_keys_own_holder_cannot_rewrite_what_a_head_covers(folder):
    run_sql(folder, "DELETE FROM audit WHERE number > 5")
    server = ServerFolder(folder)
    serves = server.authority_file.exists()
    log = (Registry(server, open_store(server)) if serves else Ledger(folder / "ledger.db")).audit
    for _ in range(30):
        log.record("nothing")
    with pytest.raises(BlindsumError, match="rewritten"):
        audit("verify", folder, "--head", folder.parent / "head")


def test_a_head_must_be_one_and_be_this_folders(federation, folder):
    with pytest.raises(BlindsumError, match="not signed by this folder"):
        audit("verify", federation.folders["b"].path, "--head", folder.parent / "head")
    for text in "{}", "[1]", "nonsense":
        (folder.parent / "head").write_text(text)
        with pytest.raises(InputError, match="not a head"):
            audit("verify", folder, "--head", folder.parent / "head")


def test_a_restored_coordinator_goes_on_from_the_same_log(federation, tmp_path):
    backup.back_up(server := federation.simulated.server, tmp_path / "backup")
    before = audit("show", server.path, "--json")
    backup.restore(tmp_path / "backup", ServerFolder(tmp_path / "new"), None)
    for path, event in {tmp_path / "new": "members confirmed", server.path: "restore"}.items():
        assert json.loads(audit("show", path, "--json").removeprefix(before))["event"] == event
        audit("verify", path)
    assert audit("show", server.path, "--json").count('"enrolment"') == 4
