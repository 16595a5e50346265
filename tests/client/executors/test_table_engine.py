"""The built-in table task through the engine, under each unit of privacy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blindsum_client.executors.pytorch.training import slots
from blindsum_common.algorithms.training.queries import STATISTICS
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest, TensorInfo
from blindsum_common.tabular.network import forward, initial_tensors
from blindsum_common.tabular.statistics import row_statistics, statistics_shape
from support.rig import PERSON, PLAIN, RECORD, SITE, as_bytes

TASK = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": -4, "max": 4}}}


def table_site(rig, text, privacy, task=TASK, **training):
    raw = {"name": "t", "dataset": "d", "task": task, "privacy": privacy}
    job = Job.model_validate(raw | {"training": {"validation": 0} | training})
    tensors = {name: torch.from_numpy(a) for name, a in initial_tensors(job.task, 0).items()}
    infos = [
        TensorInfo(name=name, shape=tuple(tensor.shape), dtype="float32", role="weight")
        for name, tensor in tensors.items()
    ]
    path = rig.folder() / "rows.csv"
    path.write_text(text)
    return rig.around(job, Manifest(tensors=tuple(infos)), tensors, path).start()


def statistics(site):
    length, bound = statistics_shape(site.job.task)
    return site.compute(STATISTICS, length, bound=bound)


def separable(count):
    x = np.random.default_rng(0).normal(size=count)
    return "who,x,y\n" + "".join(f"p{i // 3},{v:.3f},{int(v > 0)}\n" for i, v in enumerate(x))


@pytest.mark.parametrize(
    ("privacy", "weights"),
    [(PLAIN, [1, 1, 1, 1]), (RECORD, [1, 1, 1, 1]), (SITE, [0.25] * 4), (PERSON, [0.5, 1, 0.5, 0])],
)
def test_statistics_weigh_rows_by_the_unit(rig, privacy, weights):
    site = table_site(rig, "who,x,y\na,1,0\nb,2,1\na,3,1\n,0,0\n", privacy)
    rows = row_statistics(site.job.task, np.array([[1.0], [2], [3], [0]]), np.array([0.0, 1, 1, 0]))
    np.testing.assert_allclose(statistics(site), weights @ rows, atol=1e-5)


@pytest.mark.parametrize("privacy", [PLAIN, SITE, RECORD, PERSON])
def test_a_table_is_learnt_and_scored(rig, privacy):
    site = table_site(rig, separable(900), privacy, validation=0.3)
    site.engine.load("statistics", as_bytes(np.append(0.0, statistics(site)).tobytes()))
    for round in range(1, 6):
        step = site.train(round)
        site.flat.weights[:] += step / np.linalg.norm(step)
        site.send()
    assert site.metrics()["accuracy"] > 0.9
    assert site.prepared.report[0].startswith("column")


def test_unclipped_records_add_up_to_the_plain_gradient(rig):
    text = separable(9000)
    total = table_site(rig, text, RECORD).train(bound=1e6)
    np.testing.assert_allclose(total / 9000, table_site(rig, text, PLAIN).train(), atol=1e-6)


@pytest.mark.parametrize("privacy", [SITE, RECORD, PERSON])
def test_an_empty_table_gives_zeros_under_privacy(rig, privacy):
    site = table_site(rig, "who,x,y\n", privacy, validation=0.2)
    assert site.prepared.units == 0
    assert not np.concatenate([statistics(site), site.train(), site.evaluate()]).any()


def test_the_fingerprint_follows_the_bytes(rig):
    texts = ["x,y\n1,0\n", "x,y\n1,0\n", "x,y\n2,0\n"]
    first, same, other = (table_site(rig, text, RECORD).prepared.fingerprint for text in texts)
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
    drawn = random.integers(2**31, size=len(lines))

    def total(count, weights):
        # The same draws for the rows that both tables hold, which is the coupling of the argument.
        source = SimpleNamespace(integers=lambda high, size: drawn[-size:] % high)
        monkeypatch.setattr(slots, "secret_generator", lambda: source)
        site = table_site(
            rig, "\n".join([",".join([*columns, "y"]), *lines[-count:]]), RECORD, task
        )
        site.flat.weights[:] = weights
        site.send()
        return site.train(bound=1.0)

    for _ in range(6):
        first = random.normal(size=(hidden, 7)).astype(np.float32)
        first[:, -1] = -first[:, :-1].sum(axis=1)
        weights = np.concatenate(
            [first.repeat(4, axis=1).ravel(), [0] * hidden, [1e3] * hidden, [0]]
        )
        for count in (203, 100, 60, 59):
            assert np.linalg.norm(total(count, weights) - total(count - 1, weights)) <= 1


@pytest.mark.parametrize(("count", "size"), [(0, 4), (1, 1), (9, 1), (3, 64), (500, 16)])
def test_each_example_is_dealt_once_to_a_slot_of_its_own(count, size):
    batches = list(slots.assign_random_slots(count, size))
    assert sorted(place for places, _ in batches for place in places) == list(range(count))
    assert all(len(places) == len(set(taken) & set(range(size))) for places, taken in batches)


def test_a_skewed_targets_predictions_have_its_mean(rig):
    """Clipping its large errors, or weighing its rows unequally, would lower them."""
    random = np.random.default_rng(0)
    x = random.normal(size=6000)
    y = np.minimum(random.lognormal(0.5 * x, 1.3), 200)
    text = "x,y\n" + "".join(f"{a:.3f},{b:.3f}\n" for a, b in zip(x, y, strict=True))
    site = table_site(
        rig, text, RECORD, {"target": "y", "min": 0, "max": 200, "columns": TASK["columns"]}
    )
    site.engine.load("statistics", as_bytes(np.append(4.0, statistics(site)).tobytes()))
    for round in range(1, 41):
        step = site.train(round)
        site.flat.weights[:] += 0.85**round * step / np.linalg.norm(step)
        site.send()
    scale = site.engine._parts()[0].context.task.preprocessing
    outputs = forward(
        {info.name: it for info, it in site.flat.tensors()}, scale.features(x[:, None])
    )
    assert scale.numbers(outputs).mean() == pytest.approx(y.mean(), rel=0.03)
