"""Folders, backups and results that release 53b5b1b wrote, in today's code.

`make_fixtures.py` made the archive. Its certificates have all expired, so nothing here dials.
"""

import asyncio
import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.models.fitted import load_model
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.pins import load_pins
from blindsum_client.policy.trust import Trust
from blindsum_common.membership.identity import fingerprint
from blindsum_common.results.summary import MODEL_FILE
from blindsum_common.storage.audit import AuditLog
from blindsum_common.storage.database import connect_sqlite
from blindsum_common.v1.site_pb2 import LedgerCopy
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store
from support.bookkeeping import command, lose, opened, shown
from support.in_process import Federation
from support.serving import serve
from support.studies import write_table

ARCHIVE = Path(__file__).absolute().with_name("53b5b1b.tar.xz")


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    """What the release itself said of its folders, which are in the working directory."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CoordinatorClient, "ledger_copy", lambda _: LedgerCopy())
    return json.loads(Path("facts.json").read_text())


def folder(name):
    return MemberFolder(Path(name))


def upgraded(server="coordinator"):
    tables = {name: Path(f"{name}.csv").absolute() for name in "abc"}
    federation = Federation(Path("job.toml").absolute(), tables)
    federation.simulated.server = ServerFolder(Path(server))
    federation.folders = {name: folder(name) for name in "abc"}
    return federation


def until_ended(federation, job_id):
    async def whole():
        async with federation.running():
            return await federation.until_ended(job_id)

    return asyncio.run(whole())


def require_log(name, head):
    Path("head.json").write_text(json.dumps(head))
    said = command("audit", "verify", name, "--head", "head.json")
    assert f"agree with the head kept at {head['number']}" in said


def require_budgets(name, before):
    after = json.loads(command("client", "budget", name, "--json"))
    for then, today in zip(before, after, strict=True):
        for key in then.keys() - {"jobs", "epsilon_left"}:
            assert today[key] == then[key], key
        assert today["epsilon_left"] == (0 if today["on_hold"] else then["epsilon_left"])
        costs = [
            [(it["id"], it["epsilon"], it["delta"]) for it in b["jobs"]] for b in (then, today)
        ]
        assert costs[0] == costs[1]


def predictions(path):
    with path.open(newline="") as file:
        return [*csv.DictReader(file)]


def test_a_sites_ledger_and_audit_log_open_with_nothing_lost(old):
    require_budgets("a", old["a"]["budgets"])
    require_log("a", old["a"]["head"])
    assert not shown(folder("a"))["on_hold"]
    with opened(folder("a")) as ledger:
        for then in old["a"]["accounts"]:
            today = vars(ledger.account(then["job_id"]))
            then["rdp_budget"] = then.pop("cap")
            assert json.loads(json.dumps(today, default=bytes.hex)).items() >= then.items()


def test_old_spending_outlives_the_database_once_the_site_has_been_upgraded(old):
    shown(folder("a"))
    lose(folder("a"), "ledger.db*")
    command("client", "reconcile", "a", "--confirm")
    require_budgets("a", old["a"]["budgets"])


def test_old_pins_still_admit_only_the_peers_that_they_name():
    assert json.loads(folder("a").pins.read_text())["version"] == 1
    pins = load_pins(folder("a").pins)
    assert pins.exclusive
    assert pins.peers == {name: fingerprint(folder(name).identity().public) for name in "bc"}
    assert Trust(folder("a"), lambda _: None).unconfirmed([*"abcd"]) == ["d"]
    assert Trust(folder("b"), lambda _: None).unconfirmed([*"abc"]) == ["a", "c"]


def test_a_sites_backup_restores_with_nothing_lost_and_on_hold(old):
    assert old["interrupted"]["id"] in command("client", "restore", "again", "a.backup")
    assert shown(folder("again"))["on_hold"]
    command("client", "reconcile", "again", "--confirm")
    require_budgets("again", old["a"]["budgets"])
    require_log("again", old["a"]["head"])
    for name in ("identity.key", "member.json", "policy.toml", "trusted.json"):
        assert Path("again", name).read_bytes() == Path("a", name).read_bytes()


def test_registered_datasets_get_their_form_on_the_first_start(old):
    until_ended(federation := upgraded(), old["finished"])
    with opened(folder("a")) as ledger:
        budgets = {budget.dataset.name: budget for budget in ledger.budgets()}
    clinic, visits, bare = (budgets[it].dataset.registration for it in ("clinic", "visits", "bare"))
    assert clinic.offered == ["age", "marker", "sex", "outcome"]
    assert "It keeps back 'patient'" in federation.log("a")
    assert (visits.form.separator, visits.form.decimal) == (";", ",")
    assert [*visits.form.columns] == ["dossier", "âge", "dose", "unité"]
    assert ([*bare.form.columns], bare.form.header_lines) == (["age", "outcome"], 0)
    assert budgets["retired"].dataset.registration is None
    # The release gave a second name for one file a budget of its own.
    assert budgets["copy"].epsilon_spent == budgets["clinic"].epsilon_spent == 6


def test_a_dataset_whose_file_is_away_gets_its_form_when_that_is_back(old):
    Path("bare.csv").rename("away")
    until_ended(federation := upgraded(), old["finished"])
    assert 'Dataset "bare"' in federation.log("a")
    Path("away").rename("bare.csv")
    until_ended(federation, old["finished"])
    with opened(folder("a")) as ledger:
        assert ledger.budget("bare").dataset.registration.offered == ["age", "outcome"]


@pytest.mark.parametrize("source", ["folder", "backup"])
def test_a_finished_job_is_fetched_as_it_was(old, source):
    server = "coordinator" if source == "folder" else "again"
    if source == "backup":
        command("server", "restore", server, "coordinator.backup")
    require_log(server, old["coordinator"]["head"])
    until_ended(federation := upgraded(server), old["finished"])
    assert [site.name for site in federation.coordinator.registry.sites()] == [*"abc"]
    write_results(Path("fetched"), federation.files.items())
    for name in (MODEL_FILE, "model/best.safetensors", "rounds.jsonl"):
        assert Path("fetched", name).read_bytes() == Path("results", name).read_bytes(), name
    for name in ("summary.json", "model/preprocessing.json"):
        then, today = (json.loads(Path(it, name).read_text()) for it in ("results", "fetched"))
        assert today.items() >= then.items(), name


def test_revocations_by_the_release_hold_after_its_backup_is_restored():
    # What the release's `server revoke` did, without migrating its database.
    server = ServerFolder(Path("coordinator"))
    engine = connect_sqlite(server.database)
    with engine.begin() as db:
        for table in ("members", "credentials"):
            db.exec_driver_sql(f"DELETE FROM {table} WHERE name = 'c'")
        AuditLog(engine, server.authority.sign).append(db, "revocation", member="c")
    engine.dispose()

    said = command("server", "restore", "told", "coordinator.backup", "--original", "coordinator")
    assert "by the original database: c." in said
    assert "serves no member" not in said

    assert "0 of 3 have" in command("server", "restore", "untold", "coordinator.backup")
    untold = ServerFolder(Path("untold"))
    signed = Registry(server, open_store(server)).revocations.signed()
    revocations = Registry(untold, open_store(untold)).revocations
    assert revocations.merge(revocations.verified(signed), "site a") == ["c"]


def test_old_results_give_the_same_predictions():
    command("predict", "results", "new.csv", "--out", "today.csv")
    then, today = predictions(Path("predictions.csv")), predictions(Path("today.csv"))
    assert len(then) == 20
    for before, after in zip(then, today, strict=True):
        for key, cell in before.items():
            assert after[key] == cell or float(after[key]) == pytest.approx(float(cell), abs=1e-5)


def test_old_results_are_loaded_and_exported():
    then, model = predictions(Path("predictions.csv")), load_model("results")
    expected = np.array([[row[f"p_{it}"] for it in model.classes_] for row in then], float)
    assert model.predict_proba("new.csv") == pytest.approx(expected, abs=1e-5)
    command("export", "results", "--onnx", "model.onnx")
    served = serve("model.onnx", predictions(Path("new.csv")))
    in_job_order = np.array([[*row.values()][-2:] for row in then], float)
    assert served["probabilities"] == pytest.approx(in_job_order, abs=1e-5)


def test_an_interrupted_job_resumes_and_a_new_one_runs_on_what_is_left(old):
    federation = upgraded()
    summary = until_ended(federation, old["interrupted"]["id"])
    assert summary.state == "finished", summary
    assert summary.rounds > old["interrupted"]["rounds"], (summary, federation.log("a"))
    assert old["interrupted"]["epsilon"] < summary.epsilon <= 3
    assert [line["round"] for line in federation.rounds] == [*range(1, summary.rounds + 1)]
    require_budgets("b", old["b"]["budgets"])

    assert federation.run().state == "finished"
    assert 8 < shown(folder("b"))["epsilon_spent"] <= 9
    for name in ("coordinator", *"abc"):
        require_log(name, old[name]["head"])


def test_an_interrupted_job_goes_on_from_the_checkpoint_before_a_truncated_one(old):
    job = old["interrupted"]
    last = Path("coordinator/jobs", job["id"], f"round-{job['rounds']}.safetensors")
    # The archive was made from a backup, which lacks the earlier one that a live folder has.
    with safetensors.safe_open(last, "numpy") as file:
        progress = json.loads(file.metadata()["progress"]) | {"round": job["rounds"] - 1}
    earlier = last.with_stem(f"round-{job['rounds'] - 1}")
    arrays = safetensors.numpy.load_file(last)
    safetensors.numpy.save_file(arrays, earlier, {"progress": json.dumps(progress)})
    last.write_bytes(last.read_bytes()[:-1])
    summary = until_ended(federation := upgraded(), job["id"])
    assert summary.state == "finished"
    assert f"going back to round {job['rounds'] - 1}" in federation.log("coordinator")
    assert [line["round"] for line in federation.rounds] == [*range(1, summary.rounds + 1)]


def test_an_interrupted_job_has_no_snapshot_and_waits_for_its_data(old):
    job, federation, accepted = old["interrupted"], upgraded(), Path("b.csv").read_bytes()
    write_table(Path("b.csv"), seed=7)

    async def whole():
        async with federation.running():
            await federation.until(job["id"], lambda summary: "b (its dataset" in summary.detail)
            Path("b.csv").write_bytes(accepted)
            return await federation.until(job["id"], lambda it: it.rounds > job["rounds"])

    assert not asyncio.run(whole()).refusals


def test_an_interrupted_job_that_cannot_go_on_ends_with_its_last_model_and_its_cost(old):
    job = old["interrupted"]
    saved = Path("coordinator/jobs", job["id"], f"round-{job['rounds']}.safetensors")
    last = safetensors.numpy.load_file(saved)["model"].view(np.float32)
    folder("b").policy.write_text("min_sites = 4")
    summary = until_ended(federation := upgraded(), job["id"])
    assert (summary.state, summary.rounds) == ("finished", job["rounds"]), summary
    assert "upgrade" in summary.detail
    assert job["epsilon"] <= summary.epsilon <= 3
    weights = np.concatenate([tensor.ravel() for tensor in federation.model.values()])
    assert sorted(weights) == sorted(last)
    require_budgets("b", old["b"]["budgets"])
    assert federation.budget("b").open_jobs == []
