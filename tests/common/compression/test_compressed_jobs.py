"""Whole jobs: what is learnt, what it costs, and what happens when something goes wrong."""

import asyncio

import numpy as np
import pytest
import safetensors.numpy

import blindsum
from blindsum.jobs.submission import Submission
from blindsum.jobs.traffic import expected_traffic
from blindsum_client.daemon.compressing import SiteCompression
from blindsum_client.daemon.site_job import worker_setup
from blindsum_client.executors.interface import Request
from blindsum_client.executors.pytorch.executor import TorchExecutor
from blindsum_client.policy.rules import Policy
from blindsum_client.privacy.ledger import Dataset
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.compression.methods import PROJECTION
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE, RoundRecord
from blindsum_common.tabular.network import forward
from blindsum_common.v1.sum_pb2 import Plan
from support.in_process import Federation
from support.real import blindsum as command
from support.studies import blobs, classifier_study, vector_study
from support.sweeps import slow_except

LOCAL = {"training.algorithm": "fedavg", "privacy.unit": "none", "training.rounds": 12}
UNMASKED = {"aggregation.protocol": "none"}


def compression(method, **more):
    return {f"compression.{key}": value for key, value in {"method": method, **more}.items()}


def accuracy(tensors):
    points, labels = blobs(500, 50)
    return np.mean(forward(tensors, points).argmax(axis=1) == labels)


@pytest.mark.parametrize(
    "settings",
    slow_except(
        [
            compression("none"),
            compression("quantize", bits=4),
            compression("quantize", bits=1) | UNMASKED,
            compression("topk", ratio=4),
            compression("topk", ratio=0.05) | UNMASKED,
            compression("lowrank", rank=2, bits=8),
            compression("sign") | {"training.server_learning_rate": 0.01},
            compression("submodel"),
            compression("none") | {"aggregation.protocol": "sharing"},
            compression("topk") | {"aggregation.protocol": "homomorphic"},
        ],
        compression("lowrank", rank=2, bits=8),
    ),
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_each_method_learns_with_about_the_traffic_that_it_announced(tmp_path, settings):
    federation = Federation(*classifier_study(tmp_path), LOCAL | settings)
    assert federation.run().metrics["loss"] < 0.5
    assert accuracy(federation.model) > 0.93
    said = expected_traffic(Study.parse("job", federation.simulated.submission.package), 3)
    federation = Federation(
        *classifier_study(tmp_path), LOCAL | settings | {"training.validation": 0}
    )
    federation.run()
    for key, expected in ("bytes_up", said.up), ("bytes_down", said.down):
        found = np.mean([line[key] for line in federation.rounds[2:]]) / 3
        assert found == pytest.approx(expected, rel=0.3), key


@pytest.mark.slow
@pytest.mark.parametrize("more", [compression("topk"), compression("topk") | UNMASKED])
def test_error_feedback_delivers_in_the_end_what_was_left_out(tmp_path, more):
    row = np.linspace(1, 2, 200)
    job, sites = vector_study(tmp_path, {name: [row] for name in "abc"})
    federation = Federation(job, sites, {"privacy.unit": "none", "training.rounds": 40} | more)
    federation.run()
    assert np.median(federation.model["weight"][0] / row) == pytest.approx(36, abs=2)


@pytest.mark.parametrize("method", slow_except(["topk", "lowrank"], "topk"))
def test_under_record_privacy_nothing_of_one_round_reaches_the_next(tmp_path, method):
    federation = Federation(
        *classifier_study(tmp_path), {"training.rounds": 3} | compression(method, bits=16)
    )
    seen, before_gate = [], SiteCompression.before_gate

    def watched(self, plan, vector, inputs):
        if PROJECTION in inputs:
            seen.append(before_gate(self, plan, np.zeros(len(vector)), inputs))
        compressed = before_gate(self, plan, vector, inputs)
        assert np.linalg.norm(compressed) <= np.linalg.norm(vector) * (1 + 1e-12)
        return compressed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SiteCompression, "before_gate", watched)
        assert federation.run().state == "finished"
    assert len(seen) >= 9
    assert not any(vector.any() for vector in seen)


def test_a_narrow_ring_carries_the_whole_noise(tmp_path):
    job, sites = vector_study(tmp_path, {name: np.zeros((2, 20_000)) for name in "abc"})
    noise = {"privacy.unit": "site", "privacy.noise_multiplier": 2.0, "training.rounds": 5}
    federation, bits = Federation(job, sites, noise | compression("quantize", bits=6)), set()
    federation.downward = lambda _, frame: bits.add(
        Plan.FromString(frame.instruction.plan).packed_bits
    )
    assert federation.run().rounds == 5
    assert bits == {0, 6}
    # Each of three sites adds 2 / sqrt(2), in each of five rounds, and the total is divided by 3.
    assert federation.model["weight"].std() == pytest.approx((2 * 3 * 5) ** 0.5 / 3, rel=0.03)


def test_a_total_that_wraps_is_repeated_wider_and_never_applied(tmp_path):
    job, sites = vector_study(tmp_path, {name: [np.linspace(-900, 900, 500)] for name in "abc"})
    federation = Federation(job, sites, {"privacy.unit": "none"} | compression("quantize"))
    assert federation.run().state == "finished"
    assert "wrapped around" in federation.log("coordinator")
    assert np.allclose(federation.model["weight"][0], np.linspace(-900, 900, 500), atol=250)


def downloads(federation):
    """For each site, whether each model that it is sent is a patch."""
    found = {name: [] for name in federation.folders}

    def note(site, frame):
        if frame.input.name == "model":
            found[site].append(bool(frame.input.base))

    federation.downward = note
    return found


@pytest.mark.slow
def test_a_site_that_missed_rounds_catches_up_by_patches(tmp_path):
    settings = LOCAL | compression("topk") | {"training.participation": 0.5}
    federation = Federation(*classifier_study(tmp_path, "abcdef"), settings)
    sent = downloads(federation)
    assert federation.run().state == "finished"
    assert all(kinds[1:] == [True] * (len(kinds) - 1) for kinds in sent.values())
    assert not any(line["dropped"] for line in federation.rounds)


@pytest.mark.slow
def test_a_patch_that_gives_the_wrong_model_is_refused_and_the_whole_one_sent(tmp_path):
    federation = Federation(*classifier_study(tmp_path), LOCAL | compression("quantize"))
    sent = downloads(federation)
    note = federation.downward

    def spoil(site, frame):
        note(site, frame)
        if site == "a" and frame.input.base and len(sent["a"]) == 3:
            frame.input.digest = bytes(32)

    federation.downward = spoil
    assert federation.run().rounds == 12
    assert sent["a"][:5] == [False, True, True, False, True]
    assert "a patch did not give the model" in federation.log("a")


@pytest.mark.parametrize("method", slow_except(["topk", "lowrank"], "topk"))
def test_a_restarted_coordinator_goes_on_with_its_scale_and_projection(tmp_path, method):
    settings = LOCAL | compression(method, bits=8, ratio=4) | {"training.validation": 0}
    federation, plans = Federation(*classifier_study(tmp_path), settings), []
    federation.downward = lambda _, frame: plans.append(Plan.FromString(frame.instruction.plan))

    async def interrupted():
        async with federation.running():
            job_id = await federation.submit()
            await federation.until(job_id, lambda summary: summary.rounds >= 4)
            await federation.coordinator.close()
            federation.start_coordinator()
            return await federation.until_ended(job_id)

    assert asyncio.run(interrupted()).rounds == 12
    assert accuracy(federation.model) > 0.93
    assert all(plan.expected_norm for plan in plans if plan.round > 1)


@pytest.mark.slow
def test_a_student_learns_from_soft_labels_and_the_analyst_can_train_it_again(tmp_path):
    job, sites = classifier_study(tmp_path)
    settings = {"privacy.unit": "none", "training.local_epochs": 5, "training.rounds": 2}
    settings |= compression("distill", public="public")
    summary = blindsum.simulate(job, sites, out := tmp_path / "out", overrides=settings, quiet=True)
    student = safetensors.numpy.load_file(out / MODEL_FILE)
    assert accuracy(student) > 0.93
    assert summary.metrics["loss"] < 0.8  # Chance is 1.1.
    (out / MODEL_FILE).unlink()
    command("job", "student", job, out, *(f"--set={key}={it}" for key, it in settings.items()))
    again = safetensors.numpy.load_file(out / MODEL_FILE)
    assert all(np.allclose(student[name], again[name], atol=1e-4) for name in student)


@pytest.mark.slow
def test_real_daemons_state_their_traffic_and_log_the_ratio(tmp_path):
    job, sites = classifier_study(tmp_path)
    settings = LOCAL | compression("lowrank", rank=2, bits=8)
    said = command(
        *("simulate", job, "--out", out := tmp_path / "out", "--engine", "processes"),
        *(f"--site={name}={path}" for name, path in sites.items()),
        *(f"--set={key}={value}" for key, value in settings.items()),
    ).stderr
    assert said.index("Traffic for each of 3 sites") < said.index("round 1/12")
    last = RoundRecord.model_validate_json((out / ROUNDS_FILE).read_text().splitlines()[-1])
    assert last.ratio_up > 2
    assert f"({last.ratio_up:.1f}x less)" in said
    assert accuracy(safetensors.numpy.load_file(out / MODEL_FILE)) > 0.93


@pytest.mark.slow
def test_a_short_vector_in_the_narrowest_ring_keeps_its_scale(tmp_path):
    job, sites = vector_study(tmp_path, {name: [np.ones(10)] for name in "abc"})
    settings = {"privacy.unit": "none", "training.rounds": 60} | compression("quantize", bits=3)
    federation = Federation(job, sites, settings)
    assert federation.run().rounds == 60
    assert federation.model["weight"].mean() == pytest.approx(60, rel=0.3)


def test_masked_error_feedback_without_dp_needs_consent(tmp_path):
    job, _ = classifier_study(tmp_path)
    for method, rules in ("topk", ["allow_regrouping"]), ("quantize", []):
        loaded = load_job(job, LOCAL | compression(method))
        assert [
            r.rule for r in Policy(allow_no_privacy=True).refusals(loaded, "record", 0, "bank")
        ] == rules


def test_the_student_follows_every_input_whatever_came_before(tmp_path):
    job, sites = classifier_study(tmp_path)
    settings = LOCAL | compression("distill", public="public", student_epochs=1)
    submission = Submission.build(load_job(job, settings), tmp_path)
    study, tensors = (
        Study.parse("job", submission.package),
        safetensors.numpy.load(submission.weights),
    )
    labels = tensors.pop(".soft_labels").ravel().view(np.uint8)
    dead = {name: 0 * tensor for name, tensor in tensors.items()}
    request, found = Request(query=TRAINING, round=1), []
    for history in [tensors], [dead, tensors]:
        dataset = Dataset("clinic", str(sites["a"]), None, None, 1, 1e-5)
        executor = TorchExecutor(worker_setup("a", study, dataset, tmp_path / "site", bytes(16)))
        executor.prepare()
        executor.load("model", labels)
        for frozen in history:
            executor.load("frozen", np.frombuffer(safetensors.numpy.save(frozen), np.uint8))
            executor.compute(request, out := np.empty(600))
        found.append(out)
    assert np.array_equal(*found)
