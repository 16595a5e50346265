"""The commands that need no federation, and what they say to bad input."""

import json
import os
import re

import pytest
from safetensors.numpy import load_file

from support.real import blindsum
from support.studies import VECTOR_TASK, table_study, vector_study


def site_options(sites):
    return [word for name, path in sites.items() for word in ("--site", f"{name}={path}")]


@pytest.mark.slow
def test_the_demo_trains_and_says_what_to_try_next(tmp_path):
    shown = blindsum("demo", cwd=tmp_path).stdout
    assert re.findall(r"\] round (\d+)/300", shown) == ["60", "120", "180", "240", "300"]
    assert len(shown.splitlines()) < 40
    assert "north accepted" in shown
    assert re.findall(r"fed(?:sgd|avg|prox)", shown) == ["fedsgd"]
    assert "epsilon 3.00 at delta 1e-05 for each record" in shown
    assert float(re.search(r"AUC ([\d.]+)", shown)[1]) > 0.9
    blindsum(*re.search(r"blindsum (predict .*)", shown)[1].split(), cwd=tmp_path)
    assert (tmp_path / "blindsum-demo/predictions.csv").exists()


@pytest.mark.slow
def test_draft_sample_and_simulate_work_together_in_any_locale(tmp_path):
    _, sites = table_study(tmp_path)
    sites["a"].write_text(sites["a"].read_text().replace("marker", "größe"), encoding="utf-8")
    ascii_only = {
        "env": os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    }
    words = ("job", "draft", sites["a"], "--target", "outcome", "--dataset", "clinic")
    job = tmp_path / "drafted.toml"
    job.write_text(blindsum(*words, "--person", "patient", **ascii_only).stdout, encoding="utf-8")
    rows = tmp_path / "rows.csv"
    rows.write_text(blindsum("job", "sample", job, "--rows", 50, **ascii_only).stdout, "utf-8")
    options = ["--out", tmp_path / "out", "--set", "training.rounds=2"]
    blindsum("simulate", job, *site_options(dict.fromkeys("abc", rows)), *options, **ascii_only)
    assert json.loads((tmp_path / "out/summary.json").read_text())["unit"] == "person"


@pytest.mark.slow
def test_both_engines_give_the_same_model(tmp_path):
    job, sites = table_study(tmp_path)
    for engine in ("inline", "processes"):
        options = ["--set", "privacy.unit=none", "--set", "training.validation=0"]
        options += ["--engine", engine, "--out", tmp_path / engine]
        done = blindsum("simulate", job, *site_options(sites), *options)
        assert "allow_no_privacy" in done.stderr
    inline, processes = (tmp_path / e / "model/model.safetensors" for e in ("inline", "processes"))
    assert inline.read_bytes() == processes.read_bytes()


@pytest.mark.slow
def test_a_task_that_hangs_or_dies_fails_at_its_site_alone(tmp_path):
    rows = {"a": [[1]], "b": [[2]], "c": [[3]], "hangs": [[-1]], "dies": [[-2]]}
    job, sites = vector_study(tmp_path, rows)
    faults = """
        print("chatter that must not reach the daemon")
        if model.weight.item() and batch[0].sum() == -1:
            __import__("time").sleep(1000)
        if model.weight.item() and batch[0].sum() == -2 and len(glob.glob("died*")) < 2:
            open(f"died{os.getpid()}", "w").close()  # Twice, since one death is retried for free.
            os._exit(3)
        return -model"""
    code = "import glob, os\n" + VECTOR_TASK.replace("\n        return -model", faults)
    (tmp_path / "task.py").write_text(code)
    settings = ["privacy.unit=none", "training.rounds=2", "training.timeout=8"]
    options = [word for setting in settings for word in ("--set", setting)]
    options += ["--engine", "processes", "--out", tmp_path / "out"]
    done = blindsum("simulate", job, *site_options(sites), *options, cwd=tmp_path)
    assert "dies dropped (crash: " in done.stderr
    assert "hangs (timeout: " in done.stderr or "hangs dropped (timeout: " in done.stderr
    assert json.loads((tmp_path / "out/summary.json").read_text())["rounds"] == 2


@pytest.mark.slow
def test_a_failed_simulation_keeps_the_earlier_model(tmp_path):
    job, sites = table_study(tmp_path)
    command = ["simulate", job, *site_options(sites), "--out", tmp_path / "out"]
    blindsum(*command)
    before = (tmp_path / "out/summary.json").read_text()
    sites["b"].write_text(sites["b"].read_text().replace("marker", "other"))
    assert "b refused (columns: the table has no 'marker')" in blindsum(*command, status=1).stderr
    assert (tmp_path / "out/summary.json").read_text() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("simulate job.toml --site a=a.csv --site b=b.csv --out o", "aggregation.min_sites=2"),
        ("simulate job.toml --site a.csv --out o", "NAME=PATH"),
        ("simulate job.toml --site a=a.csv --site a=b.csv --out o", "twice"),
        ("simulate job.toml --site a=a.csv --site b=b.csv --site c=no.csv --out o", "no.csv"),
        ("simulate job.toml --site a=a.csv --out o --set training.round=3", "Did you mean rounds?"),
        ("simulate absent.toml --site a=a.csv --out o", "absent.toml"),
        ("server run .", "server init"),
        ("server init s --host https://example.org --port 443", "without a scheme"),
        ("server init s --host localhost --port 70000", "65535"),
        ("server invite . bern --out a.csv", "not an invite"),
        ("client run .", "client join"),
        ("client join site a.csv", "not a whole invite"),
        ("client join site absent", "absent"),
        ("job list --as .", "client join"),
        ("predict . a.csv --out p.csv", "model.safetensors"),
    ],
)
def test_bad_input_names_its_remedy(tmp_path, command, remedy):
    table_study(tmp_path)
    assert remedy in blindsum(*command.split(), cwd=tmp_path, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["sharing", "homomorphic"])
def test_real_daemons_open_relayed_sums(tmp_path, protocol):
    job, sites = vector_study(tmp_path, {name: [[n, -n]] for n, name in enumerate("abc")})
    options = [f"--set=aggregation.protocol={protocol}", "--set=privacy.unit=none"]
    options += ["--engine", "processes", "--out", out := tmp_path / "out"]
    blindsum("simulate", job, *site_options(sites), *options)
    assert load_file(out / "model/model.safetensors")["weight"][0] == pytest.approx([1, -1])
