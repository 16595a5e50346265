"""Vertical jobs by the command line, with real daemons."""

import json
import runpy
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

from support.real import RealFederation, blindsum, eventually
from support.studies import read_rows, vertical_study

EXAMPLE = Path(__file__).parents[3] / "examples" / "split-learning"
CONSENT = "allow_vertical = true\n"


def draft(sites, *more, status=0):
    parties = (f"--party={name}={path}" for name, path in sites.items())
    return blindsum("job", "draft", *parties, "--dataset=clinic", *more, status=status)


@pytest.mark.slow
def test_from_a_draft_through_a_kill_to_scores_that_only_the_label_holder_gets(tmp_path):
    job, sites = vertical_study(tmp_path)
    job.write_text(draft(sites, "--id=ID", "--target=default").stdout)
    assert "label_epsilon = 3" in job.read_text()
    settings = {"training.batch_size": 8, "training.rounds": 8, "privacy.label_epsilon": 5}
    with RealFederation(tmp_path / "federation") as federation:
        federation.populate(sites, CONSENT)
        federation.start_all(*sites)
        assert (
            "ok      data"
            in blindsum("client", "check", federation.root / "insurer", "--job", job).stdout
        )
        trained = federation.submit(job, *(f"{key}={value}" for key, value in settings.items()))
        for name in sites:
            eventually(lambda name=name: "waits for approval" in federation.log(name))
            shown = blindsum("client", "approve", federation.root / name, trained, "--show")
            assert "retailer" in shown.stdout
            blindsum("client", "approve", federation.root / name, trained)
        federation.until(trained, lambda summary: summary.rounds >= 1)
        federation.stop("insurer", kill=True)
        federation.start("insurer")
        summary = federation.until(trained)
        assert (summary.state, summary.rounds) == ("finished", 8)
        assert summary.metrics["auc"] > 0.9
        assert (
            "Each party keeps" in federation.job("fetch", trained, "--out", tmp_path / "o").stderr
        )
        blindsum("server", "backup", federation.root / "coordinator", "--out", tmp_path / "backup")

        (tmp_path / "new").mkdir()
        _, new = vertical_study(tmp_path / "new", 100, first=1000)
        for name in ("coordinator", *sites):
            federation.stop(name)
        for name, path in new.items():
            blindsum("client", "update", federation.root / name, "clinic", path)
        federation.start_all(*sites)
        other = ["--set", f"task.score={trained}", "--set", "task.hidden=[3]"]
        assert "did not train" in federation.job("submit", job, *other, status=2).stderr
        scoring = federation.send(job, {"task.score": trained})
        assert federation.until(scoring).state == "finished"

    (path,) = federation.root.rglob("scores.csv")
    assert path == federation.root / "bank/jobs" / scoring / "state/scores.csv"
    (header, *scores), (_, *truth) = read_rows(path), read_rows(new["bank"])
    assert header == ["ID", "prediction", "p_no", "p_yes", "missing_at"]
    assert [row[0] for row in scores] == [row[0] for row in truth]
    has = {name: dict(read_rows(new[name])) for name in ("insurer", "retailer")}
    for row in scores:
        assert row[4].split() == [name for name in has if row[0] not in has[name]]
        assert bool(row[1]) != bool(row[4])
    pairs = [(t[2] == "yes", float(s[3])) for t, s in zip(truth, scores, strict=True) if s[1]]
    assert roc_auc_score(*zip(*pairs, strict=True)) > 0.9
    assert "insurer lacks" in federation.log("bank")


@pytest.mark.slow
def test_a_draft_needs_one_label_holder_and_the_id_everywhere(tmp_path):
    _, sites = vertical_study(tmp_path)
    assert "samples of none" in draft(sites, "--id=id", "--target=x", status=2).stderr
    assert "'key'" in draft(sites, "--id=key", "--target=default", status=2).stderr
    assert "--id COL" in draft(sites, "--target=default", status=2).stderr


@pytest.mark.slow
def test_the_split_learning_example_reads_digits(tmp_path):
    sites = runpy.run_path(str(EXAMPLE / "prepare.py"))["prepare"](tmp_path)
    options = (f"--site={name}={path}" for name, path in sites.items())
    said = blindsum("simulate", EXAMPLE / "job.toml", *options, "--out", tmp_path / "out")
    assert "allow_vertical" in said.stderr
    assert json.loads((tmp_path / "out/summary.json").read_text())["metrics"]["accuracy"] > 0.93
