"""What a yolo job may say, and who accepts it. None of this needs Ultralytics."""

import sys

import pytest

from blindsum.jobs.results import write_results
from blindsum.jobs.submission import Submission
from blindsum.reporting import JobHistory, write_report
from blindsum_client.policy.rules import Policy
from blindsum_common.errors import InputError, ProtocolError
from blindsum_common.job.load import idle_settings, load_job
from blindsum_common.job.spec import Job
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import Summary
from blindsum_common.storage.audit import AuditHead
from support.drawn import write_job


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy": {}}, 'BatchNorm.*privacy.unit = "site" or "none"'),
        ({"privacy.unit": "person"}, 'each person. Set privacy.unit = "site"'),
        ({"training.algorithm": "fedsgd"}, '"fedavg"'),
        ({"compression.method": "submodel"}, '"quantize"'),
        ({"task.model": "../other.yaml"}, "yolo26n"),
        ({"task.data": "data.yaml"}, "data"),
        ({"task.image_size": 100}, "32"),
        ({"task.ignore": ["Red "]}, "twice"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_remedy(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        load_job(write_job(tmp_path), settings)


@pytest.mark.parametrize(
    ("unit", "rule"), [("none", "allow_no_privacy"), ("site", "allow_site_unit")]
)
def test_a_site_must_consent(tmp_path, unit, rule):
    job = load_job(write_job(tmp_path), {"privacy.unit": unit})
    assert job.masked
    assert not idle_settings(job)
    assert [refusal.rule for refusal in Policy().refusals(job, "record", 1.0, "bank")] == [rule]
    assert not Policy(**{rule: True}).refusals(job, "record", 1.0, "bank")


def test_without_ultralytics_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    with pytest.raises(InputError, match=r"\[yolo\].*AGPL"):
        Submission.build(load_job(write_job(tmp_path)), tmp_path)


def test_a_checkpoint_is_never_taken_from_the_coordinator(tmp_path):
    with pytest.raises(ProtocolError):
        write_results(tmp_path, [("model/model.pt", b"a pickle")])
    assert not list(tmp_path.iterdir())


def test_a_batch_has_a_limit_and_a_report_names_the_classes(tmp_path):
    raw = {"name": "cells", "dataset": "d", "privacy": {"unit": "none"}}
    raw["task"] = {"kind": "yolo", "classes": ["RBC", "WBC"]}
    with pytest.raises(ValueError, match="batch_size to at most 64"):
        Job.model_validate(raw | {"training": {"batch_size": 65}})
    words = dict.fromkeys(["id", "name", "submitter", "submitted", "algorithm", "protocol"], "x")
    summary = Summary(**words, rounds_planned=1, unit="none", epsilon=None, delta=None)
    head = AuditHead().model_dump()
    evidence = Evidence(
        job=raw, code_hash=None, weights=1, coordinator={}, downloads=[], audit_head=head
    )
    page, annex = write_report([JobHistory(summary, [], evidence)], tmp_path)
    assert "yolo26n" in page.read_text()
    assert "classes: RBC, WBC" in annex.read_text()
