"""Declining a job, undoing that, and what becomes of requests."""

import asyncio
import json

import pytest

from blindsum.jobs.submission import Submission
from blindsum_client.daemon import site_job
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.rules import RefusalError
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.v1.site_pb2 import JobPackage
from support.in_process import Federation
from support.site_commands import run
from support.studies import table_study


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(site_job, "POLL_SECONDS", 0.02)


def held_at_a(folder, names="abc", overrides=None):
    federation = Federation(*table_study(folder, names), {"training.rounds": 1} | (overrides or {}))
    site = federation.folders["a"]
    site.policy.write_text("approve_every_job = true")
    return federation, site.path, Approvals(site.approvals)


async def eventually(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def with_code(folder, job_id, code=b"pass\n"):
    (path := folder / "python.toml").write_text(
        'name = "x"\ndataset = "clinic"\n[task]\nkind = "python"\nentry = "task.py:T"\n'
    )
    manifest = Submission.build(load_job(table_study(folder, "")[0]), folder).package.manifest
    job = load_job(path).model_dump_json()
    return Study.parse(job_id, JobPackage(job=job, manifest=manifest, files={"task.py": code}))


def test_the_lead_hears_of_a_decline_and_the_request_goes_with_the_job(tmp_path):
    federation, site, approvals = held_at_a(tmp_path)

    async def scenario():
        async with federation.running():
            job_id = await federation.submit()
            await eventually(approvals.requests)
            run("client", "decline", site, job_id, "--reason", "no ethics approval")
            summary = await federation.until_ended(job_id)
            await eventually(lambda: not approvals.requests())
            return summary

    summary = asyncio.run(scenario())
    assert summary.state == "failed"
    assert summary.refusals["a"].endswith("declined the job: no ethics approval")
    assert not federation.budget("a").accounts
    assert 'declined "outcome"' in run("audit", "show", site, "--job", summary.id)
    assert "A request goes when" in run("client", "decline", site, summary.id, "--undo", status=2)


@pytest.mark.slow
def test_a_decline_survives_a_restart_and_can_be_undone(tmp_path):
    federation, site, approvals = held_at_a(tmp_path, "abcd", {"aggregation.min_sites": 3})

    def refusals_sent():
        return sum(it.status.reason.rule == "declined" for it in federation.received["a"])

    async def scenario():
        async with federation.running():
            await federation.stop_site("d")  # The job waits for it meanwhile.
            job_id = await federation.submit()
            await eventually(approvals.requests)
            run("client", "decline", site, job_id)
            await federation.until(job_id, lambda summary: "a" in summary.refusals)
            await federation.stop_site("a")
            before = refusals_sent()
            federation.start_site("a")
            await eventually(lambda: refusals_sent() > before)
            assert "waits for approval again" in run("client", "decline", site, job_id, "--undo")
            await federation.until(job_id, lambda summary: "approval" in summary.detail)
            run("client", "approve", site, job_id)
            await federation.until(job_id, lambda summary: "a" in summary.accepted)
            assert "client withdraw" in run("client", "decline", site, job_id, status=2)
            federation.start_site("d")
            return await federation.until_ended(job_id)

    summary = asyncio.run(scenario())
    assert (summary.state, summary.sites, summary.refusals) == ("finished", [*"abcd"], {})
    entries = map(json.loads, run("audit", "show", site, "--json").splitlines())
    assert [it["event"] for it in entries][:4] == [
        "decline",
        "decline undone",
        "approval",
        "acceptance",
    ]
    assert "intact" in run("audit", "verify", site)


@pytest.mark.slow
def test_requests_go_that_ended_while_the_daemon_was_down_or_that_an_old_release_left(tmp_path):
    federation, site, approvals = held_at_a(tmp_path)
    old = {"version": 1, "hash": "ab" * 32, "covers": "job", "job_id": "old-1", "job_name": "old"}
    old |= {"submitter": "lead", "job": federation.simulated.submission.package.job}

    async def scenario():
        async with federation.running():
            cancelled, deleted, kept = [await federation.submit() for _ in range(3)]
            await eventually(lambda: approvals.requests()[1:])
            await federation.stop_site("a")
            approvals.code(old["hash"]).mkdir()
            (site / f"approvals/{old['hash']}.json").write_text(json.dumps(old))
            assert "a model update" in run("client", "approve", site, "old-1", "--show")
            for job_id in (cancelled, deleted):
                await federation.coordinator.cancel(job_id, "lead")
            await federation.coordinator.delete(deleted, "lead")
            federation.start_site("a")
            await eventually(lambda: [it.job_id for it in approvals.requests()] == [kept])

    asyncio.run(scenario())
    assert not approvals.code(old["hash"]).exists()


def test_jobs_that_wait_on_one_hash_are_declined_and_cleared_one_by_one(site, tmp_path):
    approvals = Approvals(MemberFolder(site.path).approvals)
    first, second = with_code(tmp_path, "first"), with_code(tmp_path, "second")
    for study in (first, second):
        approvals.ask(study.code_hash, study)
    shown = " ".join(run("client", "approve", site.path, "first", "--show").split())
    assert "NOT ONLY THIS JOB" in shown
    assert "would start: second" in shown
    assert "second has the same code" in run("client", "decline", site.path, "first")
    assert "first stays declined" in run("client", "approve", site.path, first.code_hash)
    assert [*map(approvals.state, approvals.requests())] == ["declined", "approved"]
    assert "first may now start" in run("client", "approve", site.path, "first")
    approvals.clear("first")
    assert approvals.files(*approvals.requests()) == {"task.py": b"pass\n"}
    approvals.clear("second")
    assert not approvals.code(first.code_hash).exists()
    assert approvals.is_approved(first.code_hash)


def test_an_id_that_was_read_cannot_come_to_name_something_else(tmp_path):
    approvals, read = Approvals(tmp_path / "approvals"), with_code(tmp_path, "job")
    approvals.ask(read.code_hash, read)
    approvals.clear("job")
    for other in (with_code(tmp_path, "job", b"other\n"), with_code(tmp_path, "ab" * 32)):
        with pytest.raises(RefusalError, match=r"\bid\b"):
            approvals.ask(other.code_hash, other)
    assert not approvals.requests()
