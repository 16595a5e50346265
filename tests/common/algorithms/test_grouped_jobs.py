"""Whole jobs in groups, with sites that go wrong."""

import asyncio
import itertools
import json

import numpy as np
import pytest
import safetensors.numpy

import blindsum
from blindsum.models.scoring import evaluate
from blindsum_client.policy.rules import Policy
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE
from blindsum_common.v1.sum_pb2 import Plan
from support.in_process import Federation
from support.real import blindsum as command
from support.studies import VECTOR_TASK, table_study, vector_study, write_table
from support.sweeps import slow_except

NAMES = "abcdefghijkl"
RULES = ["mean", "median", "trimmed_mean", "krum", "multi_krum"]
PLAIN = {"privacy.unit": "none"}


def near_one(folder, names=NAMES):
    random = np.random.default_rng(0)
    return vector_study(folder, {name: random.normal(1, 0.05, (2, 20)) for name in names})


def simulate(folder, study, overrides, **misbehave):
    summary = blindsum.simulate(
        *study, folder / "out", overrides=overrides, quiet=True, misbehave=misbehave
    )
    return summary, safetensors.numpy.load_file(folder / "out" / MODEL_FILE)


@pytest.mark.parametrize(
    ("rule", "protocol"),
    slow_except(itertools.product(RULES, ["masking", "sharing", "none"]), ("median", "masking")),
)
def test_a_rule_withstands_the_update_that_ruins_the_mean(tmp_path, rule, protocol):
    overrides = PLAIN | {"aggregation.rule": rule, "aggregation.protocol": protocol}
    _, model = simulate(tmp_path, near_one(tmp_path, NAMES + "mno"), overrides, a="negate")
    assert model["weight"].mean() == pytest.approx(4 / 15 if rule == "mean" else 1, abs=0.03)


def test_groups_by_the_mean_give_the_model_of_one_sum(tmp_path):
    rows = {name: np.full((size, 3), size) for size, name in enumerate("abcdefg", 1)}
    _, model = simulate(
        tmp_path, vector_study(tmp_path, rows), PLAIN | {"aggregation.group_size": 3}
    )
    np.testing.assert_allclose(model["weight"], 140 / 28, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "bad"), [("rffl", {"a": "negate"}), ("foolsgold", dict.fromkeys("abc", "copy"))]
)
def test_the_rules_with_a_memory_leave_their_targets_out(tmp_path, rule, bad):
    rows = {name: np.eye(8)[[index]] + (rule == "rffl") for index, name in enumerate("abcdefgh")}
    overrides = PLAIN | {
        "aggregation.rule": rule,
        "aggregation.protocol": "none",
        "training.rounds": 8,
    }
    summary, model = simulate(tmp_path, vector_study(tmp_path, rows), overrides, **bad)
    if rule == "foolsgold":
        np.testing.assert_allclose(model["weight"][0], [0] * 3 + [8 / 5] * 5, atol=1e-5)
    else:
        assert model["weight"][0, 1:].min() > 0.93 * 8 * (1 + 1 / 7)
        assert summary.contributions["a"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["negate", "garbage"])
def test_scores_single_out_a_bad_site_and_suspend_it_alone(tmp_path, kind):
    overrides = PLAIN | {
        "aggregation.rule": "median",
        "aggregation.suspend_after": 15,
        "training.rounds": 25,
    }
    summary, model = simulate(tmp_path, near_one(tmp_path), overrides, c=kind)
    assert min(summary.contributions, key=summary.contributions.get) == "c"
    assert summary.suspended == ["c"]
    assert "Suspended: c" in summary.lines()
    last = json.loads((tmp_path / "out" / ROUNDS_FILE).read_text().splitlines()[-1])
    assert (last["sites"], last["groups"]) == (11, [3, 3])
    assert model["weight"].mean() == pytest.approx(25, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["shares", "upload", "opening", "silence"])
def test_a_site_that_spoils_every_sum_cannot_stop_a_private_table_job(tmp_path, way):
    overrides = {"aggregation.rule": "median", "training.rounds": 3}
    federation = Federation(
        *table_study(tmp_path, NAMES, 60), overrides, phase_seconds=2 if way == "silence" else None
    )

    def spoil(site, frame):
        message = frame.contribution
        if site == "a" and way == "silence" and message.HasField("upload"):
            message.number = 0
        elif site == "a" and way != "silence" and message.HasField(way):
            for peer in message.shares.sealed if way == "shares" else ():
                message.shares.sealed[peer] = bytes(len(message.shares.sealed[peer]))
            if way == "upload":
                message.upload.data = np.random.bytes(len(message.upload.data))
            if way == "opening":
                message.opening.shares[:] = [bytes(33)] * len(message.opening.shares)

    federation.upward = spoil
    summary = federation.run()
    assert (summary.state, summary.rounds, summary.metrics_round) == ("finished", 3, 3)
    assert "a" not in summary.sites
    assert not any(line["skipped"] for line in federation.rounds)


@pytest.mark.slow
def test_sampling_keeps_a_group_to_spare_and_an_honest_overflow_widens(tmp_path):
    rows = {name: np.full((1, 2), 40.0 if name == "b" else 1.0) for name in NAMES + "mnopqr"}
    overrides = {"aggregation.rule": "median", "training.participation": 0.5, "training.rounds": 6}
    summary, _ = simulate(tmp_path, vector_study(tmp_path, rows), PLAIN | overrides, a="garbage")
    assert (summary.detail, summary.rounds) == ("", 6)
    summary, _ = simulate(
        tmp_path, vector_study(tmp_path, rows), PLAIN | {"aggregation.group_size": 3}
    )
    assert "b" in summary.sites


# A site's row says how far it moves its weight in each round, and then each of four buffers in
# the round of that number.
MOVING = VECTOR_TASK.replace(
    "        return model\n",
    """\
        for n in range(1, 5):
            model.register_buffer(f"b{n}", torch.zeros(1))
        model.register_buffer("done", torch.zeros(()))
        return model

    def train(self, model, batches, optimizer):
        row = next(iter(batches))[0][0]
        model.done += 1
        model.weight.data += row[0]
        for n, buffer in enumerate([*model.buffers()][:4], 1):
            buffer += row[n] if n == model.done else 2
""",
)


def moving(folder, usual, **others):
    study = vector_study(folder, {name: [others.get(name, usual)] for name in NAMES})
    (folder / "task.py").write_text(MOVING)
    settings = {"aggregation.rule": "median", "training.algorithm": "fedavg", "training.rounds": 4}
    federation = Federation(*study, PLAIN | settings)
    summary = federation.run()
    assert summary.state == "finished", summary.detail
    return federation


@pytest.mark.slow
def test_one_honest_site_can_outgrow_a_buffers_range(tmp_path):
    federation = moving(tmp_path, [1, 2, 2, 2, 2], a=[1, 2, 50, 2, 2])
    assert [line["sites"] for line in federation.rounds] == [12] * 4


@pytest.mark.slow
def test_one_site_cannot_coarsen_the_weights_when_others_overflow_a_buffer(tmp_path):
    federation = moving(tmp_path, [0.01, 99, 99, 99, 99], a=[1e30, 2, 2, 2, 2])
    assert federation.model["weight"] == pytest.approx(0.04, abs=1e-4)


def test_without_a_group_to_spare_rounds_are_skipped_and_never_repeated(tmp_path):
    overrides = PLAIN | {"aggregation.rule": "median", "training.rounds": 2}
    rows = {name: np.full((1, 2), 1e30 if name == "a" else 1.0) for name in NAMES[:9]}
    with pytest.raises(Exception, match="nothing was learnt: 2 rounds skipped"):
        simulate(tmp_path, vector_study(tmp_path, rows), overrides)


@pytest.mark.slow
def test_each_group_has_its_own_threshold_and_noise_and_they_run_at_once(tmp_path):
    federation, plans = (
        Federation(*near_one(tmp_path, NAMES[:7]), {"aggregation.group_size": 3}),
        {},
    )

    async def all_planned():
        while len(plans) < 7:
            await asyncio.sleep(0.01)

    def hold(site, frame):
        if frame.instruction.HasField("plan"):
            plans[site] = Plan.FromString(frame.instruction.plan)
            return all_planned()
        return None

    federation.downward = hold
    assert federation.run().state == "finished"
    assert sorted(len(plan.roster) for plan in plans.values()) == [3] * 3 + [4] * 4
    for plan in plans.values():
        (sigma,) = plan.noise_multipliers
        assert plan.segments[0].noise == pytest.approx(sigma * plan.clip / 2**0.5)


def test_flipped_labels_hurt_a_table_model(tmp_path):
    study, test = table_study(tmp_path), write_table(tmp_path / "test.csv", seed=7)
    simulate(tmp_path, study, PLAIN | {"training.rounds": 10}, a="flip", b="flip")
    assert evaluate(tmp_path / "out", test).metrics["auc"] < 0.3


@pytest.mark.slow
def test_too_few_sites_are_refused_with_the_numbers_that_would_do(tmp_path):
    job, sites = table_study(tmp_path, NAMES[:10])
    words = [word for name, path in sites.items() for word in ("--site", f"{name}={path}")]
    words += ["--set", "aggregation.rule=median", "--set", "aggregation.tolerate=2"]
    error = command("simulate", job, "--out", tmp_path / "out", *words, status=2).stderr
    for remedy in ("Use 15 sites", "tolerate = 1", 'protocol = "none", which needs 5 sites'):
        assert remedy in error
    with pytest.raises(InputError, match="5 groups of 3"):
        load_job(job, {"sites": list(sites), "aggregation.rule": "krum"})

    async def submit():
        federation = Federation(job, sites)
        async with federation.running():
            package = federation.simulated.submission.package
            package.job = load_job(job, {"aggregation.rule": "krum"}).model_dump_json()
            await federation.submit()

    with pytest.raises(InputError, match="there are 10 sites"):
        asyncio.run(submit())


@pytest.mark.parametrize(
    ("policy", "overrides", "rule"),
    [
        ({}, {"aggregation.rule": "median"}, None),
        ({}, {"aggregation.protocol": "sharing"}, None),
        ({"min_sites": 4}, {"aggregation.group_size": 3}, "min_sites"),
        ({"min_sites": 4}, {"aggregation.group_size": 4, "aggregation.min_sites": 4}, None),
        ({"allow_no_privacy": True}, PLAIN | {"aggregation.rule": "median"}, "allow_regrouping"),
        ({}, {"aggregation.protocol": "homomorphic"}, "allow_homomorphic"),
        ({}, {"aggregation.protocol": "none", "aggregation.rule": "krum"}, "allow_unmasked"),
    ],
)
def test_what_needs_a_sites_consent(tmp_path, policy, overrides, rule):
    job = load_job(table_study(tmp_path)[0], overrides)
    assert [it.rule for it in Policy(**policy).refusals(job, "record", 3, "bank")] == [rule] * bool(
        rule
    )


@pytest.mark.parametrize("protocol", ["sharing", "homomorphic"])
def test_a_relayed_sum_resumes_where_its_stream_was_cut(tmp_path, protocol):
    rows = {name: np.full((1, 140_000), value) for value, name in enumerate("abc")}
    federation = Federation(
        *vector_study(tmp_path, rows), PLAIN | {"aggregation.protocol": protocol}
    )
    seen = []

    def cut(site, frame):
        if site == "b" and frame.instruction.HasField("relayed"):
            seen.append(frame)
            if len(seen) == 2:
                raise ConnectionError

    federation.downward = cut
    assert federation.run().state == "finished"
    assert len(seen) > 2
    assert "repeating" not in federation.log("coordinator")
    np.testing.assert_allclose(federation.model["weight"], 1, atol=1e-6)
