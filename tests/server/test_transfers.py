"""Submissions and fetches over a link that breaks, and the deletion of jobs."""

import json
import os
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from blindsum.jobs import transfer
from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.submission import Submission
from blindsum.simulation.federation import free_port
from blindsum_client.connection.channel import Dialler, UnreachableError
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.hashing import bytes_hash
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.results.summary import MODEL_FILE, Summary
from blindsum_common.v1 import coordinator_pb2 as pb
from blindsum_server.api import uploads
from blindsum_server.folder import ServerFolder
from blindsum_server.storage import deletion
from blindsum_server.storage.checkpoint_index import CheckpointIndex
from blindsum_server.storage.store import JobStore, open_store
from support.bookkeeping import command
from support.real import LONG, NO_PRIVACY, RealFederation, eventually
from support.relay import Relay
from support.studies import table_study, vertical_study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transfers")]
WIDE = {"task.model": "mlp", "task.hidden": [1024, 1024], "privacy.unit": "none"}
SIZE = 4 * 1024 * 1024  # Nearly all of that model.


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    root, port = tmp_path_factory.mktemp("transfers"), free_port()
    with RealFederation(root, f'metrics = "127.0.0.1:{port}"\n') as made:
        made.metrics = f"http://127.0.0.1:{port}/metrics"
        made.job_file, sites = table_study(root)
        made.populate(sites, NO_PRIVACY)
        made.enrol("far", "analyst")
        made.start_all(*sites)
        made.far, made.near = CoordinatorClient(root / "far"), CoordinatorClient(made.lead)
        yield made


@pytest.fixture
def relay(federation):
    with Relay(federation.port, bits_per_second=2e8) as made:
        federation.redirect("far", f"127.0.0.1:{made.port}")
        yield made


@pytest.fixture
def waiting(federation):
    """A large job that no site has the dataset for."""
    job = load_job(federation.job_file, WIDE | {"dataset": "absent"})
    return Submission.build(job, federation.root)


@pytest.fixture(scope="module")
def finished(federation):
    job_id = federation.send(federation.job_file, WIDE | {"training.rounds": 1})
    federation.results(job_id)
    return job_id


def events(federation, job_id, member=None):
    shown = command("audit", "show", federation.server, "--job", job_id, "--json").splitlines()
    return [it["event"] for it in map(json.loads, shown) if member in (None, it.get("member"))]


def partial_uploads(federation):
    return sorted(federation.server.glob("uploads/*/*"))


def fails(monkeypatch, call, *given):
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "PATIENCE_SECONDS", 0)
        with pytest.raises(UnreachableError, match="Repeat the command"):
            call(*given)


def test_a_cut_submission_resumes_by_itself_and_a_second_one_is_a_second_job(
    federation, relay, waiting
):
    relay.cut_after = 0.8 * SIZE
    ids = [federation.far.submit(waiting)]
    assert relay.cut_after is None
    assert relay.bytes_up < 1.5 * SIZE
    with ThreadPoolExecutor() as pool:
        ids += pool.map(federation.far.submit, [waiting] * 2)
    assert len({federation.near.cancel(it).id for it in ids}) == 3
    assert not partial_uploads(federation)


def test_cut_transfers_outlast_the_command_and_the_coordinator(
    federation, relay, waiting, finished, tmp_path, monkeypatch
):
    model = (federation.root / finished / MODEL_FILE).read_bytes()
    relay.cut_after = 0.8 * SIZE
    fails(monkeypatch, federation.far.submit, waiting)
    relay.cut_after_down = relay.bytes_down + 0.8 * SIZE
    fails(monkeypatch, federation.far.download, finished, tmp_path)
    assert not (tmp_path / MODEL_FILE).exists()
    federation.stop("coordinator", kill=True)
    federation.start("coordinator")

    relay.bytes_up = relay.bytes_down = 0
    federation.near.cancel(federation.far.submit(waiting))
    command("job", "fetch", finished, "--as", federation.root / "far", "--out", tmp_path)
    whole = sum(path.stat().st_size for path in tmp_path.glob("model/*"))
    assert relay.bytes_up < 0.5 * SIZE
    assert relay.bytes_down < whole - 0.5 * SIZE
    assert (tmp_path / MODEL_FILE).read_bytes() == model
    assert not list(tmp_path.glob(".*"))
    assert events(federation, finished, "far") == ["download", "download resumed"]


def test_damaged_parts_are_sent_again(federation, relay, waiting, finished, tmp_path, monkeypatch):
    relay.cut_after = 0.8 * SIZE
    fails(monkeypatch, federation.far.submit, waiting)
    relay.cut_after_down = relay.bytes_down + 0.8 * SIZE
    fails(monkeypatch, federation.far.download, finished, tmp_path)
    for part in (*partial_uploads(federation), tmp_path / ".part-fetch" / MODEL_FILE):
        with part.open("r+b") as file:
            file.seek(SIZE // 10)
            file.write(bytes(64))
    relay.bytes_up = 0
    federation.near.cancel(federation.far.submit(waiting))
    assert relay.bytes_up > SIZE
    federation.far.download(finished, tmp_path)
    model = (federation.root / finished / MODEL_FILE).read_bytes()
    assert (tmp_path / MODEL_FILE).read_bytes() == model


def test_a_lost_answer_queues_no_second_job(federation, relay, waiting, monkeypatch):
    def lose(job_id):
        queued.append(job_id)
        raise UnreachableError("The answer was lost.")

    queued, before = [], len(federation.near.jobs())
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "printable", lose)
        fails(monkeypatch, federation.far.submit, waiting)
    assert [federation.far.submit(waiting)] == queued
    assert len(federation.near.jobs()) == before + 1
    federation.near.cancel(*queued)


def test_partial_uploads_are_bounded_in_number_and_age(federation, waiting):
    with Dialler.of(MemberFolder(federation.lead)).calls() as stub:
        for number in range(uploads.MAX_UPLOADS + 2):
            header = pb.Upload(key=bytes([number]), size=SIZE, hash=bytes(32))
            first = pb.SubmitJobRequest(package=waiting.package, upload=header)
            parts = iter([first, pb.SubmitJobRequest(weights=b"start")])
            assert "was cut" in stub.SubmitJob.future(parts).exception().details()
        assert stub.GetUpload(pb.GetUploadRequest(key=header.key)).received == 5
    assert len(partial_uploads(federation)) == uploads.MAX_UPLOADS
    (stuck := partial_uploads(federation)[0].with_name("cannot be unlinked")).mkdir()
    for path in partial_uploads(federation):
        os.utime(path, (0, 0))
    eventually(lambda: partial_uploads(federation) == [stuck])
    federation.near.jobs()
    stuck.rmdir()


def test_plain_calls_still_submit_and_fetch(federation, waiting, finished):
    parts = (
        pb.SubmitJobRequest(package=waiting.package),
        pb.SubmitJobRequest(weights=waiting.weights),
    )
    with Dialler.of(MemberFolder(federation.lead)).calls() as stub:
        ids = {stub.SubmitJob(iter(parts)).job_id for _ in range(2)}
        pieces = [*stub.FetchJob(pb.FetchJobRequest(job_id=finished))]
    assert len([*map(federation.near.cancel, ids)]) == 2
    model = b"".join(piece.data for piece in pieces if piece.path == MODEL_FILE)
    assert model == (federation.root / finished / MODEL_FILE).read_bytes()


def test_a_running_jobs_fetch_keeps_to_one_round(federation, relay, tmp_path, monkeypatch):
    job_id = federation.send(federation.job_file, WIDE | LONG)
    federation.until(job_id, lambda it: it.rounds)
    for out in ("kept", "ended"):
        relay.cut_after_down = relay.bytes_down + 0.8 * SIZE
        fails(monkeypatch, federation.far.download, job_id, tmp_path / out)
    begun = json.loads((tmp_path / "kept/.part-fetch/progress.json").read_text())
    federation.until(job_id, lambda it: it.rounds > begun["rounds"] + 1)
    assert federation.far.download(job_id, tmp_path / "kept")[0].rounds == begun["rounds"]
    model = (tmp_path / "kept" / MODEL_FILE).read_bytes()
    assert bytes_hash(model).hex() == begun["hashes"][MODEL_FILE]

    with pytest.raises(InputError, match="job cancel"):
        federation.near.delete(job_id)
    last = federation.near.cancel(job_id).rounds
    assert federation.far.download(job_id, tmp_path / "ended")[0].rounds == last
    federation.near.download(job_id, tmp_path / "uncut")
    models = {(tmp_path / out / MODEL_FILE).read_bytes() for out in ("ended", "uncut")}
    assert len(models) == 1
    assert model not in models


@pytest.mark.parametrize("by_operator", [False, True])
def test_an_ended_job_is_deleted(federation, relay, by_operator):
    def is_measured():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(federation.metrics) as answer:
            return job_id.encode() in answer.read()

    federation.until(job_id := federation.send(federation.job_file))
    for checkpoint in (files := federation.server / "jobs" / job_id).iterdir():
        checkpoint.write_bytes(b"damaged")
    with pytest.raises(BlindsumError, match="Only lead"):
        federation.far.delete(job_id)
    words = ("job", "delete", job_id, "--as", federation.lead)
    if by_operator:
        words = ("server", "delete-job", federation.server, job_id)
    assert "Nothing was deleted" in command(*words, status=1)
    assert files.exists()
    assert is_measured()

    command(*words, "--confirm")
    assert not files.exists()
    for call in (federation.near.status, lambda it: [*federation.near.fetch(it)]):
        with pytest.raises(InputError, match="no job"):
            call(job_id)
    assert events(federation, job_id) == ["job", *["round"] * 4, "end", "deletion"]
    assert "intact" in command("audit", "verify", federation.server)
    eventually(lambda: not is_measured())


def test_a_job_is_deleted_during_a_fetch_and_a_watch(federation, relay, tmp_path, monkeypatch):
    job_id = federation.send(federation.job_file, WIDE | LONG)
    watch = federation.near.watch(job_id)
    next(summary for _, summary in watch if summary.rounds)
    relay.cut_after_down = relay.bytes_down + 0.8 * SIZE
    fails(monkeypatch, federation.far.download, job_id, tmp_path)
    with Dialler.of(MemberFolder(federation.lead)).calls() as stub:
        pieces = [next(fetch := stub.FetchJob(pb.FetchJobRequest(job_id=job_id)))]
        federation.near.cancel(job_id)
        federation.near.delete(job_id)
        pieces += fetch

    model = [piece for piece in pieces if piece.path == MODEL_FILE]
    assert bytes_hash(b"".join(piece.data for piece in model)) == model[0].hash
    try:  # The watch has had the ending, unless the deletion came first.
        outcome = [summary.state for _, summary in watch][-1]
    except InputError as error:
        outcome = str(error)
    assert outcome == "cancelled" or "no job" in outcome
    with pytest.raises(InputError, match="no job"):
        federation.far.download(job_id, tmp_path)
    assert not (tmp_path / MODEL_FILE).exists()
    assert not [*federation.server.glob(f"*/{job_id}")]
    assert "Traceback" not in federation.log("coordinator")


def test_a_deletion_waits_for_a_backup_and_is_finished_after_a_crash(
    federation, waiting, monkeypatch
):
    job_id = federation.near.cancel(federation.near.submit(waiting)).id
    words = "server", "delete-job", federation.server, job_id, "--confirm"
    monkeypatch.setattr(deletion, "_LOCK_SECONDS", 0)
    with (
        ServerFolder(federation.server).keeping_jobs(),
        pytest.raises(BlindsumError, match="backup is being written"),
    ):
        command(*words)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            command(*words)
    (other := federation.server / "jobs" / "not-deleted").mkdir()
    assert (federation.server / "jobs" / job_id).exists()
    federation.stop("coordinator", kill=True)
    federation.start("coordinator")
    assert not (federation.server / "jobs" / job_id).exists()
    assert other.exists()
    assert "Traceback" not in federation.log("coordinator")


def test_a_model_that_is_being_scored_with_is_not_deleted(federation, finished, tmp_path):
    job, _ = vertical_study(tmp_path)
    package = Submission.build(load_job(job, {"task.score": "trained"}), tmp_path).package
    store = JobStore(open_store(ServerFolder(RealFederation(tmp_path).server)))
    summary = federation.near.status(finished).model_dump()
    for job_id, state in {"trained": "finished", "scoring": "running"}.items():
        store.add(
            Study.parse(job_id, package),
            Summary(**summary | {"id": job_id, "state": state}),
            CheckpointIndex(),
        )
    with pytest.raises(InputError, match="scoring scores with"):
        deletion.require_deletable(store, "trained")
    store.save(Summary(**summary | {"id": "scoring"}))
    assert deletion.require_deletable(store, "trained").id == "trained"
