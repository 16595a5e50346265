"""The properties that record and person privacy need from the worker, measured."""

import numpy as np
import pytest
import torch

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.pytorch.checks import behaviour
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_common.metrics import Scorecard
from support.rig import PERSON, PLAIN, RECORD, SITE, line

ZERO = torch.tensor(0.0)
HOSTILE = {
    "nan": (torch.full((2,), torch.nan), ZERO),
    "infinite": (torch.ones(2), torch.tensor(torch.inf)),
    "huge": (torch.full((2,), 1e18), torch.tensor(1e18)),
    "wrong shape": (torch.ones(3), ZERO),
    "wrong type": (torch.ones(2).double(), ZERO),
    "text": ("a", "b"),
    "not collatable": None,
    "unreadable": "unreadable",
    "exit": "exit",
    "bad index": (torch.ones(2), torch.tensor(1e4)),
}
LOOKING_UP = """
    def loss(self, model, batch):
        gain = torch.ones(100).gather(0, (batch[1] == 1e4) * 100)
        return gain * super().loss(model, batch)
"""
BRANCHING = """
    def loss(self, model, batch):
        if batch[1].item() == 1e4:
            raise MemoryError
        return super().loss(model, batch)
"""
# Each example's gradient is its own indicator.
INDICATORS = """
    def model(self): return nn.Embedding(400, 1)
    def loss(self, model, batch): return -model(batch)[:, 0]
    def persons(self, dataset, column): return [index // 2 for index in dataset]
"""


@pytest.mark.parametrize(
    "body", [LOOKING_UP, pytest.param(BRANCHING, marks=pytest.mark.slow)], ids=["vmap", "loop"]
)
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_record_adds_at_most_its_own_clipped_gradient(rig, body, name):
    rows = line(20)
    without = rig.site(rows, body, RECORD).train(clip=0.5)
    moved = rig.site([*rows[:7], HOSTILE[name], *rows[7:]], body, RECORD).train(clip=0.5) - without
    assert np.linalg.norm(without) > 3
    assert np.linalg.norm(moved) == pytest.approx(0.5 if name == "huge" else 0, abs=1e-5)


def test_removing_any_person_moves_the_sum_by_at_most_the_bound(rig):
    body = """
    def data(self, path):
        self.owners, rows = zip(*torch.load(path))
        return Rows(rows)
    def persons(self, dataset, column): return self.owners
    """
    rows = [(index % 5, row) for index, row in enumerate(line(30))]
    rows += [(5 + index % 3, row) for index, row in enumerate(HOSTILE.values())]
    rows += [(8, HOSTILE["huge"])] * 200 + [(None, HOSTILE["huge"]), (float("nan"), rows[0][1])]
    site = rig.site(rows, body, PERSON)
    whole = site.train(clip=0.5)
    assert site.prepared.units == 9
    for person in range(9):
        rest = rig.site([row for row in rows if row[0] != person], body, PERSON).train(clip=0.5)
        expected = 0 if person in (5, 6, 7) else 0.5
        assert np.linalg.norm(whole - rest) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "remember",
    [
        "model.memory += x.sum()",
        "model.memory = model.memory + x.sum()",
        "model.fleeting.add_(x.sum())",
        "model.frozen.data += x.sum()",
        "model.weight.data += x.sum()",
        "model.plain += x.sum()",
        "model.history.append(x.sum())",
        "self.total = self.total + x.sum()",
        "self.norm.running_mean += x.sum()",
    ],
)
def test_nothing_is_remembered_from_one_record_to_the_next(rig, remember, monkeypatch):
    """Such code is refused where it is found, but the guarantee does not rest on finding it."""
    monkeypatch.setattr(behaviour, "find_layer_state", lambda *_: {})
    body = f"""
    def model(self):
        model = super().model()
        model.register_buffer("memory", torch.zeros(()))
        model.register_buffer("fleeting", torch.zeros(()), persistent=False)
        model.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
        model.plain, model.history = torch.zeros(()), []
        self.total, self.norm = 0, nn.BatchNorm1d(1)
        return model
    def loss(self, model, batch):
        x, y = batch
        known = model.memory + model.fleeting + model.frozen + model.plain + sum(model.history)
        y = y + known + model.weight.detach().sum() + self.total + self.norm.running_mean
        loss = (x @ model.weight[0].clone() - y).square()
        {remember}
        return loss
    """
    rows = line(12)
    site, plain = (rig.site(rows, text, RECORD, validation=0.3) for text in (body, ""))
    for _ in range(2):
        np.testing.assert_allclose(site.train(clip=100), plain.train(clip=100), rtol=1e-5)
        np.testing.assert_allclose(site.evaluate(), plain.evaluate(), rtol=1e-5)


def test_an_index_out_of_range_cannot_reach_a_neighbour(rig):
    body = """
    def loss(self, model, batch):
        table = model(batch[0]) + batch[0].T
        return F.embedding(batch[1], table).square()[:, 0]
    """
    rows = [(x, 0) for x, _ in line(6)]
    without = rig.site(rows, body, RECORD).train(clip=100)
    found = rig.site([(torch.ones(2), 2), *rows], body, RECORD).train(clip=100)
    np.testing.assert_allclose(found, without, rtol=1e-5)


@pytest.mark.parametrize("privacy", [pytest.param(RECORD, marks=pytest.mark.slow), PERSON])
def test_samples_are_poisson_at_the_stated_rate(rig, privacy):
    site = rig.site(list(range(400)), INDICATORS, privacy | {"sample_rate": 0.1})
    taken = np.array([site.train(round=1, clip=10) for _ in range(200)])
    if privacy is PERSON:
        np.testing.assert_array_equal(taken[:, ::2], taken[:, 1::2])
        taken = taken[:, ::2]
    assert set(np.unique(taken)) == {0, 1}
    assert taken.mean() == pytest.approx(0.1, abs=0.008)
    assert taken.any(axis=0).all()
    assert taken.sum(axis=1).var() == pytest.approx(0.09 * taken.shape[1], rel=0.6)


@pytest.mark.parametrize("count", [0, 30])
def test_local_noise_is_sigma_times_the_bound_at_every_step(rig, count):
    body = """
    def model(self): return nn.Linear(20_000, 1)
    def loss(self, model, batch): return 0 * model.bias
    """
    site = rig.site(line(count), body, RECORD, algorithm="fedavg", learning_rate=1)
    noise = LocalNoise(sigma=1.5, rate=0.02, steps=4, expected_units=10)
    first, second = (site.train(clip=2, noise=noise) for _ in range(2))
    assert first.std() == pytest.approx(1.5 * 2 * 4**0.5 / 10, rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_local_steps_clip_local_tensors_too_and_divide_by_the_declared_size(rig):
    body = "def model(self): return nn.Linear(2, 1)\ndef loss(self, m, b): return -m(b)[:, 0]"
    settings = {"algorithm": "fedprox", "mu": 0.5, "learning_rate": 1, "keep_local": ["bias"]}
    site = rig.site([torch.tensor([2.0, 2.0])] * 5, body, RECORD, **settings)
    noise = LocalNoise(sigma=1e-9, rate=1, steps=2, expected_units=10)
    step = 5 * (2 / 3) / 10
    np.testing.assert_allclose(site.train(noise=noise), [step + step - 0.5 * step] * 2, rtol=1e-5)


def test_dropout_is_secret_and_differs_between_records(rig):
    body = """
    def model(self): return nn.Linear(200, 1, bias=False)
    def loss(self, model, batch): return -model(F.dropout(batch))[:, 0] / 2
    """
    site = rig.site([torch.ones(200)] * 2, body, RECORD)
    first = site.train(clip=100)
    assert set(first) == {0, 1, 2}
    assert not np.array_equal(first, site.train(clip=100))


def test_a_secret_seed_is_more_than_the_32_bits_that_torch_uses():
    with seeded(None, torch.device("cpu")):
        replay = torch.Generator().manual_seed(torch.initial_seed())
        drawn = torch.rand(5000)
    assert not (drawn == torch.rand(5000, generator=replay))[:50].any()
    assert float(drawn.mean()) == pytest.approx(0.5, abs=0.03)


def counted(site):
    """How many units a site's scores are of. The last value of an example's vector counts it."""
    (row,) = site.card.rows({"loss": np.zeros(1), "size": np.zeros(1)})
    place = np.flatnonzero(row)[-1]
    return site.evaluate()[place] / row[place]


def test_one_example_cannot_change_the_score_of_another(rig, monkeypatch):
    monkeypatch.setattr(behaviour, "mixes", lambda *_: False)
    body = """
    def metrics(self, model, batch): return {"size": torch.ones(len(batch[1])) * len(batch[1]) / 4}
    """
    task = {"metrics": {"size": {}}}
    site = rig.site(line(50) + list(HOSTILE.values()) * 2, body, RECORD, task=task, validation=0.8)
    assert site.metrics()["size"] == pytest.approx(0.25)
    units = counted(site)
    assert 30 < units < 56
    tight = property(lambda card: 0.01, lambda card, value: None)
    monkeypatch.setattr(Scorecard, "bound", tight, raising=False)
    assert np.linalg.norm(site.evaluate()) <= 0.01 * units + 1e-5


@pytest.mark.parametrize(("privacy", "per_unit"), [(PLAIN, 1), (RECORD, 1), (PERSON, 1), (SITE, 0)])
def test_each_validation_unit_counts_once(rig, privacy, per_unit):
    site = rig.site(list(range(400)), INDICATORS, privacy, validation=0.5)
    held_out = (200 if privacy is PERSON else 400) - site.prepared.units
    assert counted(site) == pytest.approx(held_out * per_unit or 1, rel=1e-5)
