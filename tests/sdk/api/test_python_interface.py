"""`blindsum.connect` and its results, against real daemons."""

import _thread
import asyncio
import csv
import html
import pickle
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import psutil
import pytest

import blindsum
from support.real import eventually
from support.studies import TABLE_JOB, table_study, write_table

pytestmark = pytest.mark.xdist_group("python interface")
HOSTILE = "=<script>alert(1)</script>"
DESCRIBE = {
    "name": "<b>ages</b>",
    "dataset": "clinic",
    "task": {
        "kind": "describe",
        "by": "sex",
        "columns": {
            "age": {"min": 0, "max": 100},
            "sex": {"categories": {HOSTILE: ("F",), "1": ("M",)}},
        },
    },
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    _, sites = table_study(tmp_path_factory.mktemp("sites"), rows=1000)
    sites["c"] = pd.read_csv(sites["c"])
    with blindsum.local_federation(sites, dataset="clinic", one_row_each=True) as made:
        yield made


@pytest.fixture(scope="module")
def described(federation):
    job = federation.submit(DESCRIBE, overrides={"privacy.epsilon": 2})
    job.wait()
    return job


@pytest.mark.slow
def test_results_are_typed_and_match_the_fetched_file(federation, described, tmp_path, capfd):
    async def in_a_notebook():
        with blindsum.connect(federation.folders["lead"]) as lead:
            job = lead.job("<b>ages</b>")
            return job.wait(timeout=0), job.fetch(tmp_path)

    summary, results = asyncio.run(in_a_notebook())
    assert (summary.id, summary.state) == (described.id, "finished")
    assert summary.epsilon == pytest.approx(2, abs=0.01)
    assert results.description == described.results().description
    with (tmp_path / "description.csv").open() as file:
        values = [float(row["value"] or "nan") for row in csv.DictReader(file)]
    frame = results.description.to_pandas()
    assert frame.value.tolist() == pytest.approx(values, nan_ok=True)
    assert {HOSTILE, "1"} < {*frame.group}
    assert results.description[:0].to_pandas().dtypes.equals(frame.dtypes)
    with pytest.raises(blindsum.InputError, match=r"have no curves.*it has description"):
        _ = results.curves
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_text_stays_text_in_html(federation, described):
    results, report = described.results(), federation.report([described])
    for value in (results, results.description, federation.jobs(), results.summary, report):
        assert not re.search("<script|<b>ages", value._repr_html_())
    assert html.escape(HOSTILE) in results._repr_html_()
    assert html.escape(HOSTILE) in results.description._repr_html_()
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1]) == report.html


@pytest.mark.slow
def test_sites_keep_ledgers_and_the_default_policy(federation, described, tmp_path, capfd):
    sites = federation.sites()
    assert [(it.name, it.online, it.peers) for it in sites] == [
        (name, True, "confirmed") for name in "abc"
    ]
    assert all(0 < it.datasets[0].epsilon_left < 10 for it in sites)
    assert sites.to_pandas().online.all()

    job = federation.submit(DESCRIBE, {"name": "exact", "privacy.unit": "none"})
    assert "no differential privacy" in " ".join(job.warnings)
    with pytest.raises(blindsum.JobFailedError, match="The job failed") as failure:
        job.wait()
    assert "allow_no_privacy" in str(pickle.loads(pickle.dumps(failure.value)).summary.refusals)
    described.fetch(tmp_path)
    with pytest.raises(blindsum.BlindsumError, match="were kept"):
        job.fetch(tmp_path)
    job.delete()
    assert job.id not in [it.id for it in federation.jobs()]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_timeout_and_an_interrupt_leave_the_job_running(federation):
    endless = {"name": "endless", "training.rounds": 100_000, "privacy.epsilon": 1}
    job = federation.submit(tomllib.loads(TABLE_JOB), endless)
    for timeout in (0, 0.2):
        with pytest.raises(TimeoutError, match="The job goes on"):
            job.wait(timeout)
    seen = []

    def interrupt_after_two_rounds(update):
        seen.extend(it.round for it in update.new_rounds)
        if len(seen) >= 2:
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt, match="goes on"):
        job.wait(on_progress=interrupt_after_two_rounds)
    assert seen[:2] == [1, 2]
    assert job.status().state == "running"

    queued = federation.submit(tomllib.loads(TABLE_JOB), endless)
    with pytest.raises(blindsum.InputError, match=f"Several jobs.*{job.id}"):
        federation.job("endless")
    assert queued.cancel().state == job.cancel().state == "cancelled"
    with pytest.raises(blindsum.JobFailedError, match="cancelled by lead"):
        federation.job(job.id).wait()
    with pytest.raises(blindsum.InputError, match="No job has"):
        federation.job("No such job")


@pytest.mark.slow
def test_a_local_federation_does_not_outlive_a_killed_process(tmp_path):
    table = write_table(tmp_path / "a.csv", without="patient")
    code = (
        "import sys, tempfile, blindsum; tempfile.tempdir = sys.argv[1];"
        "made = blindsum.local_federation({'a': sys.argv[2]}, dataset='clinic');"
        "print(made.folders['lead'], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path, table], **pipes) as owner:
        lead = Path(owner.stdout.readline().strip())
        children = psutil.Process(owner.pid).children()
        owner.kill()
    assert len(children) >= 2
    eventually(lambda: not any(map(is_alive, children)))
    with pytest.raises(blindsum.UnreachableError):
        blindsum.connect(lead)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("sites", "options", "problem"),
    [
        ({}, {}, "Give a dict of 1 to 50"),
        ({"Lead": "a.csv"}, {}, "a name of its own"),
        ({"a": "a.csv"}, {"epsilon": float("nan")}, "epsilon above 0"),
        ({"a": "a.csv"}, {"form": {"comma": True}}, "no key 'comma'"),
        ({"a": "absent.csv"}, {}, "site a, absent.csv, do not exist"),
    ],
)
def test_a_local_federation_refuses_bad_arguments(sites, options, problem):
    with pytest.raises(blindsum.InputError, match=problem):
        blindsum.local_federation(sites, dataset="clinic", **options)


def test_a_table_is_drafted_from_and_planned_for(tmp_path, capfd):
    path = write_table(tmp_path / "sample.csv", without="patient")
    from_table, from_file = (
        blindsum.draft(it, dataset="clinic", target="outcome") for it in (pd.read_csv(path), path)
    )
    assert from_table.to_dict() == from_file.to_dict()
    plan = blindsum.plan(from_table.to_dict(), [900, 800, 700], overrides={"privacy.epsilon": 1})
    assert "Privacy: epsilon 1.00" in plan._repr_html_()
    with pytest.raises(blindsum.InputError, match="no kind 'cox'"):
        blindsum.draft(path, kind="cox")
    assert capfd.readouterr() == ("", "")


def test_every_public_name_exists_and_is_documented():
    page = (Path(__file__).parents[3] / "docs/reference/python.md").read_text(encoding="utf-8")
    for name in blindsum.__all__:
        assert getattr(blindsum, name).__name__ == name
        assert f"`{name}" in page
