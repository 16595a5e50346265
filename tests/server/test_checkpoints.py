"""Checkpoints after each sum, and what becomes of a job when one is missing or damaged."""

import asyncio
import json
import zipfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from blindsum.jobs.results import write_results
from blindsum.models.trained import trained_model
from blindsum_common.algorithms.base import Snapshot
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.model.manifest import Manifest
from blindsum_common.results.summary import MODEL_FILE, SUMMARY_FILE, Summary
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.folder import ServerFolder
from blindsum_server.storage import backup
from blindsum_server.storage.checkpoint import Checkpoint
from blindsum_server.storage.job_folder import JobFolder
from support.in_process import Federation
from support.studies import table_study

EXACT = {"privacy.unit": "none", "training.evaluate_every": 1, "training.rounds": 3}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


HARMS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "emptied": lambda path: path.write_bytes(b""),
    "flipped": flip_a_bit,
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return table_study(tmp_path_factory.mktemp("study"), rows=60)


@pytest.fixture(scope="module")
def calm(study):
    federation = Federation(*study, EXACT)
    federation.summary = federation.run()
    return federation


def newest(federation):
    _, index = federation.coordinator.store.checkpoints(federation.job_id)
    return federation.simulated.server.jobs / federation.job_id / index.entries[-1].file.name


def interrupted(federation, at_plans, meanwhile=lambda: None):
    """Restart the coordinator as it sends each of these plans, and return those that arrived."""
    sent, arrived, reached = set(), {}, asyncio.Event()

    def hold(site, frame):
        if frame.instruction.plan:
            plan = Plan.FromString(frame.instruction.plan)
            sent.add((id(federation.coordinator), plan.number))
            if len(sent) in at_plans:
                reached.set()
                return cut()
            arrived[plan.number] = plan.round, *plan.queries
        return None

    async def cut():
        await asyncio.sleep(0.01)
        raise ConnectionError

    async def scenario():
        stopped = []  # They are kept, so that no two have the same id.
        async with federation.running(), asyncio.timeout(120):
            job_id = await federation.submit()
            for _ in at_plans:
                await reached.wait()
                await federation.coordinator.close()
                stopped.append(federation.coordinator)
                meanwhile()
                federation.start_coordinator()
                reached.clear()
            return await federation.until_ended(job_id)

    federation.downward = hold
    return asyncio.run(scenario()), [*arrived.values()]


def same_results(federation, calm):
    assert federation.files[MODEL_FILE] == calm.files[MODEL_FILE]
    for field in ("round", "metrics", "step", "participants"):
        assert [it[field] for it in federation.rounds] == [it[field] for it in calm.rounds]


@pytest.mark.slow
def test_a_restart_before_every_sum_repeats_none_and_changes_nothing(study, calm):
    federation = Federation(*study, EXACT)
    summary, plans = interrupted(federation, range(1, 16, 2))
    assert set(Counter(plans).values()) == {1}
    assert len(plans) == 8
    same_results(federation, calm)
    for field in ("metrics", "metrics_round", "best_round", "assessment", "sites", "detail"):
        assert getattr(summary, field) == getattr(calm.summary, field)


@pytest.mark.parametrize(("harm", "at_plan"), [*zip(HARMS, [7, 6, 2, 5], strict=True)])
def test_a_job_goes_on_from_the_checkpoint_before_a_bad_one(study, calm, harm, at_plan):
    federation = Federation(*study, EXACT)
    summary, _ = interrupted(federation, [at_plan], lambda: HARMS[harm](newest(federation)))
    assert summary.state == "finished"
    same_results(federation, calm)
    assert "going back to round" in federation.log("coordinator")
    assert len([*federation.coordinator.audit.entries(event="rewind")]) == 1


@pytest.fixture
def finished(calm):
    """The undisturbed job, whose files are put back afterwards."""
    files = {path: path.read_bytes() for path in newest(calm).parent.iterdir()}
    yield calm
    for path, data in files.items():
        path.write_bytes(data)


@pytest.mark.parametrize("harm", HARMS)
def test_a_fetch_gives_the_round_before_a_bad_checkpoint_and_says_so(finished, harm, tmp_path):
    HARMS[harm](newest(finished))
    said = write_results(tmp_path, finished.coordinator.export(finished.job_id).files())
    assert "of round 2, and not of round 3" in said
    summary = Summary.model_validate_json((tmp_path / SUMMARY_FILE).read_bytes())
    assert (summary.rounds, summary.metrics_round) == (2, 2)
    assert summary.metrics == finished.rounds[1]["metrics"] != finished.summary.metrics
    lines = (tmp_path / "rounds.jsonl").read_text().splitlines()
    assert [*map(json.loads, lines)] == finished.rounds[:2]
    assert (tmp_path / MODEL_FILE).read_bytes() != finished.files[MODEL_FILE]


def test_a_job_that_names_a_model_by_its_id_gets_no_earlier_round(finished, tmp_path):
    coordinator, job_id = finished.coordinator, finished.job_id
    remote = SimpleNamespace(
        status=coordinator.summary,
        evidence=lambda it: coordinator.evidence(coordinator.store.study(it)),
        fetch=lambda it: coordinator.export(it).files(),
    )
    assert trained_model(job_id, tmp_path, remote).summary.rounds == 3
    flip_a_bit(newest(finished))
    with pytest.raises(BlindsumError, match=r"not of round 3.*job fetch"):
        trained_model(job_id, tmp_path, remote)


def test_with_no_whole_checkpoint_a_fetch_names_the_remedy(finished):
    for path in newest(finished).parent.iterdir():
        flip_a_bit(path)
    with pytest.raises(BlindsumError, match=r"is damaged, and .* from a backup"):
        finished.coordinator.export(finished.job_id)


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_a_backup_reports_a_bad_checkpoint_and_keeps_an_earlier_copy(finished, harm, tmp_path):
    server, job_id, last = finished.simulated.server, finished.job_id, newest(finished)
    whole, member = last.read_bytes(), f"jobs/{job_id}/{last.name}"
    assert backup.back_up(server, tmp_path / "nightly.zip") == {job_id: []}
    HARMS[harm](last)

    (fault,) = backup.back_up(server, tmp_path / "nightly.zip")[job_id]
    assert "earlier backup" in fault
    with zipfile.ZipFile(tmp_path / "nightly.zip") as archive:
        assert archive.read(member) == whole

    (fault,) = backup.back_up(server, tmp_path / "new.zip")[job_id]
    assert last.name in fault
    assert "left out" in fault
    backup.restore(tmp_path / "new.zip", restored := ServerFolder(tmp_path / "restored"), None)
    names = {path.name for path in (restored.jobs / job_id).iterdir()}
    assert names == {path.name for path in last.parent.iterdir()} - {last.name}


def state(value):
    return Snapshot({"model": np.full(4, value, np.uint8)})


def test_a_leader_that_wakes_up_changes_nothing_of_its_successors(tmp_path):
    folder = JobFolder(tmp_path, Manifest(tensors=[]))
    shared = folder.create(state(0), None)
    successors = folder.save(shared, 1, Checkpoint(state(1)), state(2))
    folder.save(shared, 1, Checkpoint(state(8)), state(9))
    folder.prune(shared)
    entry = successors.entries[-1]
    assert [folder.fault(file) for file in successors.files] == [None] * 3
    assert [folder.read(it).snapshot.arrays["model"][0] for it in (entry.file, entry.best)] == [
        1,
        2,
    ]
    folder.prune(successors)
    assert {path.name for path in tmp_path.iterdir()} == {it.name for it in successors.files}


def test_a_checkpoint_that_a_standby_removes_halfway_is_a_storage_error(tmp_path, monkeypatch):
    folder = JobFolder(tmp_path, Manifest(tensors=[]))
    monkeypatch.setattr("safetensors.numpy.save_file", lambda *_: folder.remove_unfinished())
    with pytest.raises(StorageError, match="Another coordinator"):
        folder.create(state(0), None)
