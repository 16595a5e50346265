"""Each rule against the attack in its own paper, and against those that could turn it."""

import asyncio

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils.data import TensorDataset

import blindsum
from blindsum.jobs.submission import Submission
from blindsum.models.scoring import evaluate
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum_common.algorithms.robust import rules
from blindsum_common.algorithms.training.combining import GroupMeans
from blindsum_common.algorithms.training.state import Progress, TrainingState
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.job.spec import default_job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.results.summary import MODEL_FILE
from blindsum_common.secagg.aggregate import GroupTotal
from blindsum_common.settings.aggregation import Aggregation
from blindsum_common.v1.sum_pb2 import Plan
from support.in_memory_sum import make_study
from support.in_process import Federation
from support.studies import table_study, vector_study, write_table
from support.sweeps import slow_except

RULES = ["median", "trimmed_mean", "krum", "multi_krum", "foolsgold", "rffl"]
WIDTH, SITES, STEP = 200, 24, 2.0**-20
AIM = np.eye(WIDTH)[0] * WIDTH**0.5


def total(sites, rows):
    """Without noise, sites of one size send their rows times equal weights, which add up to 1."""
    plan = Plan(bits=64, roster=[{"site": str(site), "units": 1} for site in sites])
    plan.segments.add(length=WIDTH, step=STEP)
    return GroupTotal(plan, np.rint(rows.mean(axis=0) / STEP).astype("<i8"), [*map(str, sites)])


def last_updates(rule, attack, bad=2, size=1):
    """The mean of the last ten updates. Honest ones are near 1, with a bias for each site."""
    random = np.random.default_rng(0)
    job = default_job().model_copy(update={"aggregation": Aggregation(rule=rule, tolerate=2)})
    job = job.model_copy(update={"privacy": job.privacy.model_copy(update={"unit": "none"})})
    manifest = make_study(WIDTH).manifest
    compressor = compressor_for(job, manifest)
    state, found = TrainingState(Progress(), FlatModel(manifest)), []
    biases = random.normal(0, 0.5, (SITES, WIDTH))
    for _ in range(30):
        rows = 1 + biases + random.normal(0, 0.1, biases.shape)
        rows[:bad] = attack(rows[:bad], random)
        groups = random.permutation(SITES).reshape(-1, size)
        means = GroupMeans(compressor, [total(group, rows[group]) for group in groups])
        update, state = means.combine(means.gram(), 2, state)
        found.append(update(slice(0, WIDTH)))
    return np.mean(found[-10:], axis=0)


ATTACKS = {
    "none": lambda rows, random: rows,
    "gaussian": lambda rows, random: random.normal(0, 200, rows.shape),
    "omniscient": lambda rows, random: -1e6 * rows,
    "rescaled": lambda rows, random: 100 * rows,
    "random signs": lambda rows, random: rows * random.choice([-1, 1], rows.shape),
    "inverted": lambda rows, random: 1 / rows,
    "zeros": lambda rows, random: 0 * rows,
}


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("rule", RULES)
def test_no_rule_is_turned_or_stalled_by_two_bad_sites(rule, attack):
    update = last_updates(rule, ATTACKS[attack])
    assert 0.75 < update.mean() < 1.1
    assert update.std() < (0.6 if rule == "krum" else 0.2)


@pytest.mark.parametrize("size", [1, 3])
def test_foolsgold_stops_more_sybils_than_are_tolerated(size):
    def sybils(rows, random):
        return AIM + random.normal(0, 0.1, rows.shape)

    plain, defended = (last_updates(rule, sybils, 5, size) for rule in ("mean", "foolsgold"))
    assert plain[0] > 3.5
    assert defended[0] == pytest.approx(1, abs=0.3)
    assert defended[1:].mean() > 0.8


def test_krum_keeps_its_tolerance_down_to_2f_plus_1():
    rows = np.array([[9.0], [9.0], [0.0], [1.0], [3.0]])
    assert rules.krum(rows @ rows.T, 2, 3).nonzero()[0].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("opened", "impossible", "withstood"),
    [(8, 0, 2), (5, 0, 2), (4, 0, None), (4, 1, 1), (2, 1, None), (1, 2, 0), (4, 3, None)],
)
def test_only_an_impossible_total_uses_up_a_fault(opened, impossible, withstood):
    assert Aggregation(rule="krum", tolerate=2).withstood(opened, impossible) == withstood


@pytest.mark.parametrize(
    ("rule", "sites", "bad"),
    slow_except([("krum", 5, 1), ("multi_krum", 9, 3)], ("krum", 5, 1)),
)
def test_garbage_costs_no_round_even_with_no_group_to_spare(tmp_path, rule, sites, bad):
    study = vector_study(tmp_path, {f"s{n}": np.ones((1, 4)) for n in range(sites)})
    settings = {"aggregation.rule": rule, "aggregation.protocol": "none"}
    settings |= {"aggregation.tolerate": bad, "privacy.unit": "none", "training.rounds": 2}
    garbage = {f"s{n}": "garbage" for n in range(bad)}
    blindsum.simulate(*study, tmp_path / "out", overrides=settings, quiet=True, misbehave=garbage)
    model = safetensors.numpy.load_file(tmp_path / "out" / MODEL_FILE)
    np.testing.assert_allclose(model["weight"], 2, atol=1e-4)


def test_a_rule_that_tolerates_nobody_is_refused_but_a_stored_job_still_opens(tmp_path):
    path, sites = table_study(tmp_path)
    job = load_job(path, {"aggregation.rule": "trimmed_mean", "aggregation.tolerate": 0})
    with pytest.raises(InputError, match="Set it to 1 or more"):
        Submission.build(job, tmp_path)
    federation = Federation(path, sites)
    package = federation.simulated.submission.package
    package.job = job.model_dump_json()
    assert Study.parse("stored", package).job == job

    async def submit():
        async with federation.running():
            await federation.submit()

    with pytest.raises(InputError, match="Set it to 1 or more"):
        asyncio.run(submit())


@pytest.mark.parametrize("form", [lambda data: data, list])
def test_a_sybil_has_only_the_first_class_and_calls_it_the_second(form):
    bad = Misbehaviour({"a": "sybil"}, "a")
    data = bad.data("a", form(TensorDataset(torch.arange(5), torch.tensor([2, 0, 1, 0, 2]))))
    assert [(int(x), int(y)) for x, y in data] == [(1, 1), (3, 1), (1, 1), (3, 1), (1, 1)]
    with pytest.raises(InputError, match="examples of the first class"):
        bad.data("a", form(TensorDataset(torch.arange(2), torch.tensor([1, 2]))))


@pytest.mark.slow
def test_sybils_bend_a_table_model_under_the_mean_but_not_under_foolsgold(tmp_path):
    study, test = table_study(tmp_path, "abcdefg"), write_table(tmp_path / "test.csv", seed=9)
    settings = {"privacy.unit": "none", "training.rounds": 12, "training.validation": 0}
    settings |= {"aggregation.protocol": "none", "aggregation.tolerate": 2, "assess": "never"}
    settings |= {"training.server_learning_rate": 0.2}
    accuracy, sybils = {}, dict.fromkeys("ab", "sybil")
    for rule in ("mean", "foolsgold"):
        overrides, out = settings | {"aggregation.rule": rule}, tmp_path / rule
        blindsum.simulate(*study, out, overrides=overrides, quiet=True, misbehave=sybils)
        accuracy[rule] = evaluate(out, test).metrics["accuracy"]
    assert accuracy["mean"] < 0.82 < accuracy["foolsgold"]
