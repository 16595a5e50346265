"""The three users' commands, against real processes and real TLS."""

import csv
import json
import os
import pty
import stat
import subprocess

import psutil
import pytest

from support.real import COMMAND, RealFederation, blindsum, eventually
from support.studies import VECTOR_TASK, python_job, table_study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("commands")]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with RealFederation(tmp_path_factory.mktemp("federation")) as federation:
        federation.job_file, federation.tables = table_study(federation.root, rows=1000)
        federation.open()
        for name, table in federation.tables.items():
            federation.add_site(name, table, epsilon=100 if name != "a" else 8)
        yield federation


@pytest.fixture(scope="module")
def finished(federation):
    done = federation.job("submit", federation.job_file, "--wait", "--set", "training.rounds=40")
    assert "epsilon 3.00 at delta 1e-05 for each record" in done.stderr
    (job_id,) = done.stdout.splitlines()
    return job_id


def test_a_job_runs_and_its_model_predicts(federation, finished, tmp_path):
    federation.job("fetch", finished, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary == federation.status(finished)
    expected = {"state": "finished", "rounds": 40, "sites": ["a", "b", "c"], "unit": "record"}
    assert summary.items() >= (expected | {"protocol": "masking", "delta": 1e-5}).items()
    rounds = [json.loads(line) for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert [record["round"] for record in rounds] == list(range(1, 41))
    spent = [record["epsilon"] for record in rounds]
    assert spent == sorted(spent)
    assert 2.99 < spent[-1] == summary["epsilon"] <= 3
    assert all(r["bytes_up"] > 0 and r["bytes_down"] > 0 and r["seconds"] > 0 for r in rounds)
    assert f"[{finished}] round 40/40 | 3 sites" in federation.log("coordinator")
    assert finished in federation.job("list").stdout

    blindsum("predict", tmp_path, federation.tables["a"], "--out", tmp_path / "p.csv")
    predicted = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert (len(predicted), list(predicted[0])) == (1000, ["prediction", "p_well", "p_ill"])
    scores = json.loads(blindsum("evaluate", tmp_path, federation.tables["a"], "--json").stdout)
    assert scores["metrics"]["auc"] > 0.9


def test_only_participants_and_analysts_fetch_a_model(federation, finished, tmp_path):
    blindsum("job", "fetch", finished, "--as", federation.root / "a", "--out", tmp_path / "site")
    assert (tmp_path / "site/model/model.safetensors").exists()
    viewer = federation.join("officer", "viewer")
    assert "finished" in blindsum("job", "status", finished, "--as", viewer).stdout
    blindsum("job", "fetch", finished, "--as", viewer, "--out", tmp_path / "viewer", status=1)
    assert not (tmp_path / "viewer/model").exists()
    denied = blindsum("job", "submit", federation.job_file, "--as", federation.root / "a", status=1)
    assert "needs analyst" in denied.stderr


def test_a_budget_survives_a_killed_daemon(federation, finished):
    def budget():
        return json.loads(blindsum("client", "budget", federation.root / "a", "--json").stdout)[0]

    before = budget()
    assert before["epsilon_spent"] > 2.99
    federation.stop("a", kill=True)
    federation.start("a")
    assert budget()["epsilon_left"] == before["epsilon_left"]
    assert f"epsilon {before['epsilon_left']:.4g} left" in federation_sites(federation)

    federation.job("submit", federation.job_file, "--wait", "--set", "privacy.epsilon=5")
    refused = federation.job(
        "submit", federation.job_file, "--wait", "--set", "privacy.epsilon=9.5", status=1
    )
    assert "a refused (budget: the job needs epsilon 9.5" in refused.stderr


def federation_sites(federation):
    return blindsum("sites", "--as", federation.lead).stdout


def test_check_shows_the_fit_for_free(federation, tmp_path):
    folder = federation.root / "b"
    before = blindsum("client", "budget", folder).stdout
    shown = blindsum("client", "check", folder, "--job", federation.job_file).stdout
    assert all(word in shown for word in ("connection", "marker", "outcome (target)", "1,000"))
    (tmp_path / "job.toml").write_text(federation.job_file.read_text().replace("marker", "crp"))
    assert (
        "crp"
        in blindsum("client", "check", folder, "--job", tmp_path / "job.toml", status=1).stdout
    )
    assert blindsum("client", "budget", folder).stdout.count("\n") == before.count("\n")


def test_a_job_waits_for_approval_and_can_be_cancelled(federation, tmp_path):
    job = python_job(tmp_path, VECTOR_TASK, "options = { width = 2 }\n[privacy]\nepsilon = 0.5")
    job_id = federation.submit(job)
    eventually(lambda: federation.status(job_id)["detail"].count("approval") == 3)
    site = federation.root / "b"
    wanted = blindsum("client", "approve", site).stdout.splitlines()[1].split()[0]
    shown = blindsum("client", "approve", site, wanted, "--show").stdout
    assert "class Mine" in shown
    assert '"width": 2' in shown
    assert "waiting" in blindsum("client", "approve", site).stdout
    blindsum("client", "approve", site, wanted[:8], status=2)
    assert "cancelled by lead" in federation.job("cancel", job_id).stdout
    federation.job("watch", job_id, status=1)


def test_a_terminal_gets_a_progress_bar(federation, finished):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "job", "watch", finished, "--as", str(federation.lead)]
    subprocess.run(command, stdout=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert "━" in shown.read(4096).decode(errors="ignore")


def test_an_invite_serves_once_and_keys_are_private(federation, tmp_path):
    invite = federation.invite("reader", "viewer")
    blindsum("client", "join", tmp_path / "one", invite)
    assert "has been used" in blindsum("client", "join", tmp_path / "two", invite, status=1).stderr
    secrets = [invite, federation.server / "authority.pem", *(tmp_path / "one").glob("*.key")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in secrets] == [0o600] * 4


def test_init_never_replaces_an_authority_and_a_folder_has_one_process(federation):
    before = (federation.server / "authority.pem").read_bytes()
    blindsum("server", "init", federation.server, "--host", "localhost", "--port", 1, status=2)
    assert (federation.server / "authority.pem").read_bytes() == before
    assert "Another coordinator" in blindsum("server", "run", federation.server, status=1).stderr
    assert "Another daemon" in blindsum("client", "run", federation.root / "b", status=1).stderr


def test_neither_coordinator_nor_daemon_loads_torch_and_only_one_listens(federation, finished):
    for name in ("coordinator", "b"):
        process = psutil.Process(federation.processes[name].pid)
        assert not [part.path for part in process.memory_maps() if "torch" in part.path]
        sockets = process.net_connections()
        assert sum(s.status == psutil.CONN_LISTEN for s in sockets) == (name == "coordinator")
        assert all(federation.port in (s.laddr.port, s.raddr and s.raddr.port) for s in sockets)
