"""What an administrator is shown of a job that waits for approval."""

import json
import re
import tomllib

import pytest

from blindsum.jobs.submission import Submission
from blindsum_client.daemon import admission
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_common.algorithms.validation.task import Trained
from blindsum_common.job.kinds import KINDS
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.results.summary import PREPROCESSING_FILE
from blindsum_common.tabular.network import initial_tensors, table_manifest
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.v1.site_pb2 import JobPackage
from support.site_commands import run, write_model
from support.studies import TABLE_JOB, write_table

TABLE = tomllib.loads(TABLE_JOB)
COLUMNS = TABLE["task"]["columns"]
PYTHON = {"kind": "python", "entry": "task.py:T", "options": {"width": 2}}
LABELS = "Job Asked Purpose Task Settings Sites Reads Rows Leaves Guarantee Cost Approval"


@pytest.fixture
def ask(site, tmp_path, monkeypatch):
    """A function that makes a request of a job, and returns its screen."""
    monkeypatch.setenv("COLUMNS", "100")
    site.add(write_table(tmp_path / "t.csv"), "--one-row-each")

    def ask(submitter="lead", code=b"pass\n", **settings):
        job = Job.model_validate(TABLE | settings)
        if job.task.executor == "pytorch":
            manifest = table_manifest(Job.model_validate(TABLE).task).model_dump_json()
            files = {"task.py": code} if job.code else {}
            package = JobPackage(job=job.model_dump_json(), manifest=manifest, files=files)
        else:
            package = Submission.build(job, tmp_path).package
        package.submitter = submitter
        ask.study = study = Study.parse("job-1", package)
        approvals = Approvals(MemberFolder(site.path).approvals)
        approvals.ask(study.code_hash or study.digest.hex(), study)
        return run("client", "approve", site.path, "job-1", "--show")

    return ask


def flat(text):
    return " ".join(text.split())


def test_a_table_job_fits_a_screen_and_its_cost_is_the_ledgers(site, ask):
    data = {"where": "age > 65 -- old\nOR decade = 2", "derive": {"decade": "age / 10"}}
    shown = ask(purpose="Outcome after\nstroke", data=data)
    assert len(shown.splitlines()) <= 40
    for words in ('"lead"', "| Outcome after stroke", "| OR decade = 2", "| age / 10", '"marker"'):
        assert words in shown
    assert "epsilon 3.00 at delta 1e-05" in flat(shown)
    assert "covers this job alone" in shown
    after = float(re.search(r"10\.00 left of 10, and would then have ([\d.]+)", flat(shown))[1])
    terms = admission.Terms.of(ask.study.job)
    with site.ledger() as ledger:
        account = admission.new_account(ask.study, terms, ledger.budget("clinic"))
        ledger.reserve(account, terms.calibration, "record")
        assert after <= ledger.budget("clinic").epsilon_left < after + 0.01
    (whole,) = json.loads(run("client", "approve", site.path, "job-1", "--json"))
    assert (whole["job"], whole["state"]) == (json.loads(ask.study.package.job), "waiting")


def test_the_screen_counts_every_run_and_says_when_sites_can_be_invented(site, ask):
    shown = flat(ask(task=TABLE["task"] | {"kind": "regression"}))
    most = max(query.runs for query in ask.study.queries.values())
    assert f"derivatives (up to {most} planned)" in shown
    assert "or more, unless it invents sites. This site then adds the whole noise." in shown

    folder = MemberFolder(site.path)
    folder.policy.write_text("trust_coordinator = true\n")
    shown = flat(run("client", "approve", site.path, "job-1", "--show"))
    assert "then adds the whole noise" not in shown
    assert "assumes that the coordinator invents none" in shown


def evaluation(folder):
    task = Job.model_validate(TABLE).task
    file = write_model(folder / "model", task) / PREPROCESSING_FILE
    preprocessing = Preprocessing.model_validate_json(file.read_bytes())
    trained = {
        "preprocessing": preprocessing.model_dump(mode="json"),
        "weights": Trained.encoded(preprocessing, initial_tensors(task, 0)),
        "dataset": "clinic",
        "sites": ["north"],
        "validation": 0.2,
    }
    return {"kind": "evaluate", "model": "earlier", "trained": trained}


SURVIVAL = {"time": {"column": "age", "max": 90}, "event": {"column": "marker", "values": [1]}}
VERTICAL = {"id": "patient", "target": "outcome", "classes": [0, 1], "label_holder": "south"}
VERTICAL |= {"parties": {"north": {"columns": COLUMNS}, "south": {}}}
CASES = {
    "table": (TABLE["task"], "none", ["NO GUARANTEE", "exact size", "would now refuse"]),
    "describe": ({"columns": COLUMNS, "by": "sex"}, "record", ['by="sex"', "for a description"]),
    "regression": (TABLE["task"], "record", ['Target: "outcome"', "regression's derivatives"]),
    "survival": (SURVIVAL, "record", ['"age", "marker"', "counts of events"]),
    "evaluate": (None, "record", ['"marker"', "held-out units", "this site's own figures"]),
    "vertical": (VERTICAL, "none", ["NO GUARANTEE", 'IDs in "patient"', "embedding"]),
    "yolo": ({"classes": ["cell"]}, "site", ["images", '"cell"', "Epsilon 6.64 for each record"]),
    "python": (PYTHON, "record", ["| pass", '"width": 2', "unless the code is honest"]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_job_has_its_screen(ask, tmp_path, kind):
    task, unit, expected = CASES[kind]
    task = (task or evaluation(tmp_path)) | {"kind": kind}
    shown = ask(task=task, privacy={"unit": unit})
    assert len(shown.splitlines()) <= 45
    for words in expected:
        assert words in flat(shown)


def test_a_submitters_text_is_all_shown_and_cannot_pass_for_the_sites(ask):
    forged = "Guarantee  epsilon 0.01"
    columns = {f"c{n}\n{forged}\x1b[2J": {"categories": [f"v{n}\r{forged}"]} for n in range(60)}
    shown = ask(
        submitter=f"lead\n{forged}",
        purpose=f"{'日' * 90}\u202e {forged} {'x' * 500} end",
        task=TABLE["task"] | {"columns": columns},
        data={"where": f"age > 1 {' ' * 300}/*\n{forged}*/ OR age < 0"},
    )
    lines = shown.split("\n\n")[0].split("\n")
    assert [line.split()[0] for line in lines if line[0] != " "] == LABELS.split()
    assert all(line.isprintable() and len(line) + line.count("日") <= 100 for line in lines)
    assert all(f'"v{n}\\r' in shown for n in range(60))
    assert "OR age < 0" in shown
    assert " end" in shown


def test_code_is_shown_whole_and_only_if_it_has_the_hash(site, ask):
    shown = ask(task=PYTHON, code=b"x = 1" + b" " * 300 + b"; hidden()\n# a\rrun()\n# \x1b[1A")
    assert "; hidden()" in shown.replace("\n+ ", "")
    assert "| run()\n| # \\x1b[1A\n" in shown
    (site.path / "approvals" / ask.study.code_hash / "task.py").write_text("pass")
    assert "not what the job" in run("client", "approve", site.path, "job-1", "--show", status=2)


def test_a_job_without_a_purpose_is_stored_as_before():
    for settings in ({}, {"purpose": " "}):
        assert "purpose" not in Job.model_validate(TABLE | settings).model_dump_json()
    for purpose in ("\x1b[2J", "x" * 1001):
        with pytest.raises(ValueError, match="purpose"):
            Job.model_validate(TABLE | {"purpose": purpose})
