"""No loss or rollback of a site's files gives any budget back."""

import shutil

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Dataset, OnHoldError
from blindsum_client.privacy.ledger.echo import RemoteLedgerCopy
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.errors import BlindsumError
from blindsum_common.v1.site_pb2 import LedgerCopy
from support.bookkeeping import Accepted, command, lose, new_site, opened, shown, spend, terms_of
from support.studies import read_rows, write_rows, write_table


def add(site, name, path, *options):
    words = name, path, "--epsilon", 10, "--one-row-each", *options
    return command("client", "add", site.path, *words)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    site = new_site(root)
    add(site, "clinic", write_table(root / "clinic.csv"))
    lose(site)
    return site


@pytest.fixture
def site(template, tmp_path):
    return MemberFolder(shutil.copytree(template.path, tmp_path / "a"))


@pytest.fixture
def table(template):
    return template.path.with_name("clinic.csv")


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    """The coordinator's copy, as `client reconcile` gets it. It is empty until `send`."""
    copy = LedgerCopy()
    monkeypatch.setattr(CoordinatorClient, "ledger_copy", lambda _: copy)
    return copy


def send(site, kept):
    with opened(site) as ledger:
        kept.MergeFrom(RemoteLedgerCopy(site, ledger).news())


def snapshot(site):
    lose(site)
    return MemberFolder(shutil.copytree(site.path, site.path.with_name("snapshot")))


def backed_up(site):
    command("client", "backup", site.path, "--out", backup := site.path.with_name("backup"))
    return backup


def restored(backup, *options):
    command("client", "restore", folder := backup.with_name("restored"), backup, *options)
    return MemberFolder(folder)


def require_hold(site):
    assert (shown(site)["on_hold"], shown(site)["jobs_left"]) == (True, 0)
    with pytest.raises(OnHoldError):
        spend(site, "refused")


def require_as_before(site, before):
    """Once the gap is accounted for, the same is spent, and jobs run again."""
    command("client", "reconcile", site.path, "--confirm")
    after = shown(site)
    for key in ("jobs", "divergence_spent", "divergence_left", "jobs_left", "on_hold"):
        assert after[key] == before[key], key
    spend(site, "next")
    assert shown(site)["jobs_left"] == before["jobs_left"] - 1
    assert "intact" in command("audit", "verify", site.path)


@pytest.mark.parametrize("also", [[], pytest.param(["spending.head"], marks=pytest.mark.slow)])
def test_a_deleted_database_is_rebuilt_from_the_second_record(site, also):
    spend(site, "first")
    before = shown(site)
    lose(site, "ledger.db*", *also)
    require_hold(site)
    assert "first" in command("client", "reconcile", site.path, status=1)
    require_hold(site)
    require_as_before(site, before)


@pytest.mark.parametrize("also", ["spending.json", "spending.*"])
def test_a_database_deleted_with_its_list_is_rebuilt_from_the_coordinators_copy(site, kept, also):
    spend(site, "first")
    send(site, kept)
    before = shown(site)
    lose(site, "ledger.db*", also)
    assert "first" in command("client", "reconcile", site.path, status=1)
    require_as_before(site, before)


def test_a_database_deleted_before_any_release_keeps_its_lifetime_budget(site):
    lose(site, "ledger.db*")
    assert shown(site)["epsilon"] == 10


@pytest.mark.parametrize("file", ["spending.json", "spending.head"])
def test_a_damaged_second_record_puts_the_ledger_on_hold(site, file):
    spend(site, "first")
    before = shown(site)
    (site.path / file).write_text("{")
    require_hold(site)
    require_as_before(site, before)


@pytest.mark.parametrize("also", [[], ["spending.head"]])
def test_a_running_site_notices_its_files_being_put_back_under_it(site, also):
    old = snapshot(site)
    with opened(site) as ledger:
        Accepted(ledger, "first", terms_of()).run()
        ledger.close()  # It connects again when it is next used.
        shutil.copytree(old.path, site.path, dirs_exist_ok=True)
        lose(site, *also)
        with pytest.raises(OnHoldError):
            Accepted(ledger, "second", terms_of())
    command("client", "reconcile", site.path, "--confirm")
    assert [job["id"] for job in shown(site)["jobs"]] == ["first"]


def test_a_plain_restore_releases_nothing_until_the_gap_is_accounted_for(site, kept):
    spend(site, "first")
    backup = backed_up(site)
    spend(site, "second")
    send(site, kept)
    require_hold(again := restored(backup))
    require_as_before(again, shown(site))


def test_a_restore_stays_on_hold_while_the_coordinator_cannot_be_asked(site, monkeypatch):
    def unreachable(_):
        raise BlindsumError("It is down.")

    monkeypatch.setattr(CoordinatorClient, "ledger_copy", unreachable)
    again = restored(backed_up(site))
    assert "cannot be checked" in command("client", "reconcile", again.path, status=1)
    require_hold(again)
    command("client", "reconcile", again.path, "--spent", "clinic=6,2e-5")
    assert (shown(again)["epsilon_left"], shown(again)["on_hold"]) == (4, False)


def test_a_backup_of_a_folder_that_has_lost_its_database_keeps_the_evidence(site):
    spend(site, "first")
    before = shown(site)
    lose(site, "ledger.db*")
    require_as_before(restored(backed_up(site)), before)


def test_a_job_that_was_open_in_a_backup_counts_in_full_and_cannot_go_on(site):
    with opened(site) as ledger:
        job = Accepted(ledger, "open", terms_of())
        job.release(TRAINING)
        again = restored(backed_up(site))
    command("client", "reconcile", again.path, "--confirm")
    assert shown(again)["divergence_spent"] == shown(site)["divergence_spent"]
    with opened(again) as job.gate._ledger, pytest.raises(RefusalError, match="left the job"):
        job.release(TRAINING)


@pytest.mark.parametrize(("entered", "counted"), [("6,2e-5", 0), ("3,1e-5", 1), ("0.1,1e-9", 2)])
def test_a_cost_entered_by_hand_stands_only_for_the_jobs_that_it_covers(
    site, kept, entered, counted
):
    backup = backed_up(site)
    spend(site, "first")
    spend(site, "second")
    send(site, kept)
    again = restored(
        backup, "--spent", f"clinic={entered}", "--leave", "first", "--leave", "second"
    )
    for _ in range(2):
        command("client", "reconcile", again.path, "--confirm")
        assert len(shown(again)["jobs"]) == 1 + counted


def test_the_coordinators_copy_catches_a_snapshot_and_only_once(site, kept):
    spend(site, "first")
    old = snapshot(site)
    spend(site, "second")
    send(site, kept)
    with opened(old) as ledger:
        assert RemoteLedgerCopy(old, ledger).check(kept).recovered == ["second"]
    require_hold(old)
    require_as_before(old, shown(site))
    assert "no gap" in command("client", "reconcile", old.path)


def test_an_older_copy_or_a_forged_one_changes_nothing(site, kept):
    with opened(site) as ledger:
        job = Accepted(ledger, "stopped", terms_of())
        job.release(TRAINING)
        send(site, kept)
        ledger.end("stopped")
    before = shown(site)
    assert "no gap" in command("client", "reconcile", site.path)
    kept.number += 1
    assert "no gap" in command("client", "reconcile", site.path)
    assert shown(site) == before


def test_a_head_without_its_list_still_puts_a_snapshot_on_hold(site, kept):
    old = snapshot(site)
    spend(site, "first")
    send(site, kept)
    kept.spending = kept.spending[:-1]
    command("client", "reconcile", old.path, status=1)
    require_hold(old)


def test_the_coordinators_copy_names_nothing(site, kept):
    spend(site, "first")
    send(site, kept)
    assert kept.spending
    assert not any(word in kept.SerializeToString() for word in (b"clinic", b"first"))


def test_reconcile_warns_of_a_dataset_that_came_back_without_its_file(site, kept, table):
    spend(site, "first")
    send(site, kept)
    lose(site, "ledger.db*", "spending.*")
    assert 'again as "clinic"' in command("client", "reconcile", site.path, "--confirm")
    add(site, "clinic", table)
    assert shown(site)["jobs_left"] == 8


@pytest.mark.parametrize(
    "change",
    [
        "none",
        "copied",
        pytest.param("shuffled", marks=pytest.mark.slow),
        pytest.param("half", marks=pytest.mark.slow),
        pytest.param("fewer columns", marks=pytest.mark.slow),
    ],
)
def test_the_same_rows_under_a_new_name_draw_on_the_same_budget(site, table, tmp_path, change):
    spend(site, "first")
    command("client", "remove", site.path, "clinic")
    header, *rows = read_rows(table)
    copies = {
        "copied": [header, *rows],
        "shuffled": [row[::-1] for row in [header, *rows[::-1]]],
        "half": [header, *rows[::2]],
        "fewer columns": [row[1:] for row in [header, *rows]],
    }
    path = write_rows(tmp_path / "new.csv", copies[change]) if change in copies else table
    assert "share one budget" in add(site, "fresh", path)
    assert shown(site, "fresh")["jobs_left"] == 8
    spend(site, "second", terms_of("fresh"))
    assert shown(site)["jobs_left"] == 7


def test_a_new_name_brings_no_larger_budget_but_other_rows_have_their_own(site, table, tmp_path):
    spend(site, "first")
    add(site, "larger", table, "--epsilon", 1000)
    assert shown(site, "larger")["jobs_left"] == 8
    add(site, "other", write_table(tmp_path / "other.csv", seed=1))
    assert shown(site, "other")["jobs_left"] == 9


def test_a_spent_dataset_without_a_fingerprint_is_not_forgotten_under_a_new_name(site, table):
    with opened(site) as ledger:
        ledger.add(Dataset("gone", None, None, None, 10, 1e-4))
        ledger.reconcile([("gone", (3, 1e-5))], [])
    with pytest.raises(BlindsumError, match=r'"gone" has spent.*--other-people'):
        add(site, "fresh", table)
    add(site, "gone", table)
    add(site, "fresh", table)
    assert shown(site, "fresh")["epsilon_spent"] == 3
