"""The built-in table task through its executor, under each unit of privacy."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from blindsum_client.executors import units
from blindsum_client.executors.interface import LocalNoise, WorkError
from blindsum_common.algorithms.training.queries import STATISTICS
from blindsum_common.tabular.network import forward
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import row_statistics
from support.rig import PERSON, PLAIN, RECORD, SITE, TABLE_TASK, separable


@pytest.mark.parametrize(
    ("privacy", "weights"),
    [(PLAIN, [1, 1, 1, 1]), (RECORD, [1, 1, 1, 1]), (SITE, [0.25] * 4), (PERSON, [0.5, 1, 0.5, 0])],
)
def test_statistics_weigh_rows_by_the_unit(rig, privacy, weights):
    site = rig.table("who,x,y\na,1,0\nb,2,1\na,3,1\n,0,0\n", privacy)
    rows = row_statistics(site.job.task, np.array([[1.0], [2], [3], [0]]), np.array([0.0, 1, 1, 0]))
    np.testing.assert_allclose(site.compute(STATISTICS), weights @ rows, atol=1e-5)


@pytest.mark.parametrize("privacy", [PLAIN, SITE, RECORD, PERSON])
def test_a_table_is_learnt_and_scored(rig, privacy):
    site = rig.table(separable(900), privacy, validation=0.3)
    site.send_statistics(site.compute(STATISTICS), noise=0)
    for round in range(1, 6):
        step = site.train(round)
        site.flat.weights[:] += step / np.linalg.norm(step)
        site.send()
    assert site.metrics()["accuracy"] > 0.9
    assert site.prepared.report[0].startswith("column")


def test_unclipped_records_add_up_to_the_plain_gradient(rig):
    text = separable(9000)
    total = rig.table(text, RECORD).train(clip=1e6)
    np.testing.assert_allclose(total / 9000, rig.table(text, PLAIN).train(), atol=1e-6)


@pytest.mark.parametrize("privacy", [SITE, RECORD, PERSON])
def test_an_empty_table_gives_zeros_under_privacy(rig, privacy):
    site = rig.table("who,x,y\n", privacy, validation=0.2)
    assert site.prepared.units == 0
    assert not np.concatenate([site.compute(STATISTICS), site.train(), site.evaluate()]).any()


def test_the_fingerprint_follows_the_bytes(rig):
    texts = ["x,y\n1,0\n", "x,y\n1,0\n", "x,y\n2,0\n"]
    first, same, other = (rig.table(text, RECORD).prepared.fingerprint for text in texts)
    assert first == same != other


@pytest.mark.parametrize("hidden", [1, 3])
def test_weights_that_turn_on_rounding_cannot_make_one_row_move_the_others(
    rig, monkeypatch, hidden
):
    """Every hidden unit sits on its kink, where a row's place in the batch decides the side."""
    columns = {f"c{i}": {"categories": list("abc")} for i in range(7)}
    task = {
        "target": "y",
        "classes": [0, 1],
        "columns": columns,
        "model": "mlp",
        "hidden": [hidden],
    }
    random = np.random.default_rng(0)
    lines = [",".join([*random.choice(list("abc"), 7), str(i % 2)]) for i in range(203)]
    drawn, sites = random.permutation(len(lines)), {}

    def total(count, weights):
        if count not in sites:
            sites[count] = rig.table(
                "\n".join([",".join([*columns, "y"]), *lines[-count:]]), RECORD, task
            )
        site = sites[count]
        site.flat.weights[:] = weights
        site.send()
        # The same places for the rows that both tables hold, which is the coupling of the argument.
        source = SimpleNamespace(
            binomial=random.binomial,
            choice=random.choice,
            integers=random.integers,
            permutation=lambda size: np.roll(drawn, count),
        )
        monkeypatch.setattr(units, "secret_generator", lambda: source)
        return site.train(clip=1.0, padded_units=len(lines))

    for _ in range(6):
        first = random.normal(size=(hidden, 7)).astype(np.float32)
        first[:, -1] = -first[:, :-1].sum(axis=1)
        weights = np.concatenate(
            [first.repeat(4, axis=1).ravel(), [0] * hidden, [1e3] * hidden, [0]]
        )
        for count in (203, 100, 60, 59):
            assert np.linalg.norm(total(count, weights) - total(count - 1, weights)) <= 1


def test_a_skewed_targets_predictions_have_its_mean(rig):
    """Clipping its large errors, or weighing its rows unequally, would lower them."""
    random = np.random.default_rng(0)
    x = random.normal(size=6000)
    y = np.minimum(random.lognormal(0.5 * x, 1.3), 200)
    text = "x,y\n" + "".join(f"{a:.3f},{b:.3f}\n" for a, b in zip(x, y, strict=True))
    site = rig.table(
        text, RECORD, {"target": "y", "min": 0, "max": 200, "columns": TABLE_TASK["columns"]}
    )
    site.send_statistics(total := site.compute(STATISTICS), noise=4)
    for round in range(1, 41):
        step = site.train(round)
        site.flat.weights[:] += 0.85**round * step / np.linalg.norm(step)
        site.send()
    scale = Preprocessing.from_statistics(site.job.task, total, 4.0)
    outputs = forward(
        {info.name: it for info, it in site.flat.tensors()}, scale.features(x[:, None])
    )
    assert scale.numbers(outputs).mean() == pytest.approx(y.mean(), rel=0.03)


WIDE = TABLE_TASK | {"model": "mlp", "hidden": [128, 128]}


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("count", [0, 30])
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_local_noise_is_sigma_times_the_clip_at_every_step(rig, privacy, count, steps):
    """Noise that is fresh at each step grows with the root of their number."""
    site = rig.table(separable(count), privacy, WIDE, algorithm="fedavg", learning_rate=0.5)
    noise = LocalNoise(sigma=1.5, rate=0.02, steps=steps, expected_units=10)
    first, second = (site.train(clip=2, noise=noise, padded_units=40) for _ in range(2))
    assert first.std() == pytest.approx(0.5 * 1.5 * 2 * steps**0.5 / 10, rel=0.03)
    assert stats.kstest(first / first.std(), "norm").pvalue > 1e-7
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=["record", "person"])
def test_local_steps_follow_clipped_sums_over_the_declared_size(rig, privacy):
    local = rig.table(separable(30), privacy, algorithm="fedprox", mu=0.5, learning_rate=0.25)
    twin = rig.table(separable(30), privacy)
    for _ in range(3):
        twin.flat.weights[:] += 0.25 * (twin.train(clip=0.8) / 7 - 0.5 * twin.flat.weights)
        twin.send()
    found = local.train(clip=0.8, noise=LocalNoise(sigma=0, rate=1, steps=3, expected_units=7))
    assert np.abs(found).max() > 0.1
    np.testing.assert_allclose(found, twin.flat.weights, atol=1e-6)


def test_local_steps_sample_at_the_rate_that_they_are_told(rig):
    site = rig.table("x,y\n" + "1,1\n" * 4000, RECORD, algorithm="fedavg", learning_rate=1)
    noise = LocalNoise(sigma=0, rate=0.25, steps=1, expected_units=1)
    counts = [np.linalg.norm(site.train(clip=1e-3, noise=noise)) / 1e-3 for _ in range(20)]
    assert np.mean(counts) == pytest.approx(1000, abs=40)  # Its deviation is 6.
    assert np.std(counts) > 5


def test_private_local_steps_are_never_taken_without_their_noise(rig):
    with pytest.raises(WorkError, match="need their noise"):
        rig.table(separable(9), RECORD, algorithm="fedavg").train()
