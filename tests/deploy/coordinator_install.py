"""Only `make test-coordinator` collects this: the install that a coordinator's image has."""

import os
import subprocess
from pathlib import Path

from support.real import RealFederation
from support.studies import table_study

BIN = Path(__file__).resolve().parents[2] / ".venv-coordinator" / "bin"
COLUMNS = 'columns.age = { min = 0, max = 120 }\ncolumns.sex = { categories = ["F", "M"] }\n'
STUDY = f"""
name = "odds"
dataset = "clinic"
[data]
where = "age > 25"
[task]
kind = "regression"
target = "outcome"
classes = ["well", "ill"]
{COLUMNS}"""


def installed(program, *words):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [BIN / program, *map(str, words)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_it_has_no_torch_and_says_so_to_a_command_that_needs_more(tmp_path):
    assert "No module named 'torch'" in installed("python", "-c", "import torch").stderr
    assert installed("pip", "check").returncode == 0
    job, sites = table_study(tmp_path)
    given = [f"--site={name}={path}" for name, path in sites.items()]
    refused = installed("blindsum", "simulate", job, *given, "--out", tmp_path / "out")
    assert (refused.returncode, "pip install ." in refused.stderr) == (2, True), refused.stderr


def test_it_runs_a_training_job_and_a_study_and_backs_them_up(tmp_path):
    job, sites = table_study(tmp_path)
    (study := tmp_path / "study.toml").write_text(STUDY)
    with RealFederation(tmp_path) as federation:
        federation.commands["coordinator"] = [str(BIN / "python"), "-I", "-m", "blindsum"]
        federation.populate(sites)
        federation.start_all(*sites)
        trained, estimated = federation.send(job), federation.send(study)
        assert len(federation.results(trained)[1]) == 4
        assert federation.until(estimated, lambda it: it.ended).state == "finished"
        federation.job("fetch", estimated, "--out", tmp_path / "odds")
        assert (tmp_path / "odds/estimates.csv").exists()
        for words in (
            ["server", "probe", federation.server],
            ["server", "invite", federation.server, "new", "--out", tmp_path / "new.invite"],
            ["server", "backup", federation.server, "--out", tmp_path / "backup.zip"],
            ["server", "restore", tmp_path / "restored", tmp_path / "backup.zip"],
            ["audit", "show", federation.server],
        ):
            done = installed("blindsum", *words)
            assert done.returncode == 0, done.stderr
    assert "Traceback" not in federation.log("coordinator")
