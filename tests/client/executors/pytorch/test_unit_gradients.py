"""Clipped sums of gradients, against a plain loop and against Opacus."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from blindsum_client.executors.pytorch.training import slots
from support.rig import PERSON, PLAIN, RECORD, line

CLASSIFY = """
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none")
"""
CNN = """
    def model(self):
        return nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(),
            nn.Linear(72, 3),
        )
"""
TEXT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 4)
        self.middle = {middle}
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(4, 3)
        self.head.weight = self.embed.weight
    def forward(self, x):
        x = self.middle(self.embed(x))
        return self.head(self.frozen((x[0] if isinstance(x, tuple) else x).mean(dim=1)))

class T(Base):
    def model(self):
        return Net()
"""
MIDDLES = [
    "nn.Identity()",
    "nn.GRU(4, 4, batch_first=True)",
    "nn.LSTM(4, 4, batch_first=True)",
    "nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)",
]


def images(count):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(1, 8, 8, generator=generator), i % 3) for i in range(count)]


def sentences(count):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randint(3, (2 + i % 3,), generator=generator), i % 3) for i in range(count)]


def rebuilt(site):
    namespace = {}
    exec((site.setup.code / "task.py").read_text(), namespace)
    task = namespace["T"]()
    model = task.model()
    model.load_state_dict(site.tensors, strict=False)
    return task, model


def by_loop(site, units, bound):
    task, model = rebuilt(site)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    total = 0
    for rows in units:
        loss = sum(task.loss(model, default_collate([row])).sum() for row in rows)
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1).double() for part in parts])
        total += gradient * min(1.0, bound / float(gradient.norm()))
    return -total.numpy()


@pytest.mark.parametrize(("bound", "most_units"), [(0.5, 0), (1e6, 0), (0.5, 200), (0.5, 149)])
def test_a_cnn_matches_a_loop_with_seats_without_them_and_with_too_few(rig, bound, most_units):
    rows = images(150)
    site = rig.site(rows, CNN + CLASSIFY, RECORD)
    expected = by_loop(site, [[row] for row in rows], bound)
    np.testing.assert_allclose(site.train(clip=bound, padded_units=most_units), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_cnn_matches_opacus(rig):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    rows = images(20)
    site = rig.site(rows, CNN + CLASSIFY, RECORD)
    task, model = rebuilt(site)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0),
        noise_multiplier=0,
        max_grad_norm=0.7,
        expected_batch_size=1,
        loss_reduction="sum",
    )
    task.loss(GradSampleModule(model, loss_reduction="sum"), default_collate(rows)).sum().backward()
    optimizer.step()
    expected = torch.cat([weight.grad.reshape(-1) for weight in model.parameters()])
    np.testing.assert_allclose(site.train(clip=0.7), -expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("middle", MIDDLES)
def test_tied_frozen_and_unused_tensors_on_unequal_lengths(rig, middle):
    rows = sentences(12)
    site = rig.site(rows, TEXT.format(middle=middle) + CLASSIFY, RECORD)
    assert site.manifest.tensors[0].tied == ("head.weight",)
    expected = by_loop(site, [[row] for row in rows], 0.3)
    np.testing.assert_allclose(site.train(clip=0.3), expected, atol=1e-5)


@pytest.mark.parametrize("middle", MIDDLES)
def test_scores_of_single_records_match_those_of_batches(rig, middle):
    body = TEXT.format(middle=middle) + CLASSIFY
    alone, batched = (rig.site(sentences(12), body, p, validation=0.5) for p in (RECORD, PLAIN))
    assert alone.metrics() == pytest.approx(batched.metrics(), rel=1e-5)


@pytest.mark.parametrize("ids", ["{}", "torch.tensor({})", "[(torch.tensor(i), 'x') for i in {}]"])
def test_a_person_is_clipped_once_however_the_task_names_them(rig, ids):
    rows = line(310)
    owners = [i % 3 if i < 10 else 7 for i in range(310)]
    body = f"def persons(self, dataset, column): return {ids.format(owners)}"
    site = rig.site(rows, body, PERSON)
    units = [[r for r, owner in zip(rows, owners, strict=True) if owner == p] for p in set(owners)]
    assert site.prepared.units == 4
    np.testing.assert_allclose(site.train(clip=20), by_loop(site, units, 20), atol=1e-4)


@pytest.mark.parametrize("extra", [{}, {"file": "scan.png"}])
def test_dict_batches_and_an_averaged_loss(rig, extra):
    rows = [{"x": x, "y": float(y)} | extra for x, y in line(9)]
    body = "def loss(self, model, b): return (model(b['x'])[:, 0] - b['y']).square().mean()"
    site = rig.site(rows, body, RECORD)
    np.testing.assert_allclose(site.train(), by_loop(site, [[r] for r in rows], 1), atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_rounding_never_exceeds_the_bound(rig, dtype):
    body = f"def model(self): return nn.Linear(5000, 1).to(torch.{dtype})"
    row = torch.randn(5000).to(getattr(torch, dtype)), torch.tensor(3.0)
    norm = np.linalg.norm(rig.site([row], body, RECORD).train(clip=0.3))
    assert 0.3 * (1 - 1e-5) < norm <= 0.3


def test_getitems_is_used_but_never_on_two_examples_at_once(rig):
    body = """
    class Centred:
        def __init__(self, rows): self.rows = rows
        def __len__(self): return len(self.rows)
        def __getitem__(self, index): raise NotImplementedError
        def __getitems__(self, indices):
            return [(self.rows[i][0] * len(indices), self.rows[i][1]) for i in indices]
    class T(Base):
        def data(self, path): return Centred(torch.load(path))
    """
    rows = line(20)
    plain = rig.site(rows, "", RECORD).train(clip=100)
    np.testing.assert_allclose(rig.site(rows, body, RECORD).train(clip=100), plain)


RIDGE = """
    def model(self):
        return nn.ParameterDict({"ridge": nn.Parameter(torch.ones(()))})
    def loss(self, model, batch):
        return torch.linalg.inv(batch[0][:, :1, None].square() + model["ridge"])[:, 0, 0]
"""


def test_weights_under_which_empty_slots_raise_give_nobody_a_say_over_others(rig, monkeypatch):
    in_turn = SimpleNamespace(integers=lambda high, size: np.arange(size) % high)
    monkeypatch.setattr(slots, "secret_generator", lambda: in_turn)

    def total(count, seen_before):
        site = rig.site([(torch.ones(1), torch.zeros(()))] * count, RIDGE, RECORD)
        if seen_before:
            assert site.train()[0] > 0
        site.flat.weights[:] = 0
        site.send()
        return site.train()[0]

    totals = [total(count, seen) for count in (31, 32) for seen in (False, True)]
    assert max(totals) - min(totals) <= 1
