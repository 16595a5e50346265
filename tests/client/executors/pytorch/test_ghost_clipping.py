"""Ghost clipping against its plain twin: one backward pass for each example."""

import numpy as np
import pytest
import torch
from torch import nn

from blindsum_client.executors.pytorch.training import ghost
from blindsum_client.executors.pytorch.training.blocks import OuterProducts, TableRows
from support.rig import PERSON, RECORD

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1)
        {setup}
    def forward(self, x):
        return self.last({hidden})

class T(Base):
    def model(self):
        return Net()
    def persons(self, dataset, column):
        return list(range(len(dataset)))
"""
PLAIN = "self.second(self.first(x).tanh())"


@pytest.mark.parametrize(
    ("setup", "hidden", "privacy", "factored"),
    [
        ("", PLAIN, RECORD, 2),
        ("", PLAIN, PERSON, 0),
        ("", "self.second(input=self.first(x).relu_()).relu_()", RECORD, 2),
        ("", "self.second(self.first(self.first(x)))", RECORD, 1),
        ("", "self.second(self.first(x.expand(3, -1, -1)).sum(0))", RECORD, 2),
        ("", "self.second(self.first(x.expand(17, -1, -1)).mean(0))", RECORD, 1),
        ("", f"{PLAIN} + x @ self.first.weight", RECORD, 1),
        ("", "self.first(x)", RECORD, 1),
        ("self.second.weight = self.first.weight", PLAIN, RECORD, 0),
        ("self.first.register_forward_hook(lambda _, x, y: 3 * y)", PLAIN, RECORD, 2),
    ],
)
def test_the_clipped_sum_is_that_of_a_loop(rig, monkeypatch, setup, hidden, privacy, factored):
    source = MODEL.format(setup=setup, hidden=hidden)
    torch.manual_seed(0)
    rows = [(torch.randn(64) * scale, torch.randn(())) for scale in torch.rand(90)]
    spoiled = [(torch.full((64,), torch.nan), torch.zeros(())), "unreadable"]
    site, counts, tapped = rig.site(rows + spoiled, source, privacy), [], ghost.tapped
    monkeypatch.setattr(
        ghost, "tapped", lambda *given: counts.append(len(given[0])) or tapped(*given)
    )
    total = site.train(clip=2.0)
    assert set(counts) == {factored}

    scope = {"nn": torch.nn, "Base": object}
    exec(source, scope)
    model = scope["Net"]()
    model.load_state_dict(site.tensors, strict=False)
    expected, clipped = 0, 0
    for x, y in rows:
        loss = (model(x[None])[0, 0] - y).square()
        parts = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double()
        expected -= gradient * min(1, 2 / gradient.norm())
        clipped += gradient.norm() > 2
    assert 0 < clipped < len(rows)
    np.testing.assert_allclose(total, expected, atol=1e-4)


LAYER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}
    def forward(self, x):
        found = self.layer({given}).flatten()
        return (found * torch.arange(len(found)).cos()).tanh().mean()

class T(Base):
    def model(self):
        return Net()
    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square()
"""


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape", "given", "factored"),
    [
        ("nn.Linear(48, 64)", (2, 3, 48), "x", True),
        ("nn.Conv1d(16, 40, 3, stride=2, padding=2, dilation=2)", (16, 9), "x", True),
        ("nn.Conv1d(16, 40, 4, padding='same', bias=False)", (16, 5), "x[0]", True),
        ("nn.Conv2d(16, 64, (3, 2), (1, 2), 1, padding_mode='reflect')", (16, 3, 4), "x", True),
        ("nn.Conv2d(16, 80, 3, padding=1, padding_mode='circular')", (3, 16, 2, 2), "x[0]", True),
        ("nn.Conv2d(8, 32, 3)", (8, 3, 3), "x", True),
        ("nn.Conv3d(8, 64, (2, 3, 2), dilation=(2, 1, 1))", (8, 4, 4, 3), "x", True),
        ("nn.Conv2d(8, 32, 3)", (8, 12, 12), "x", False),
        ("nn.Conv2d(16, 48, 3, groups=2)", (16, 3, 4), "x", False),
        ("nn.Embedding(200, 8)", (2, 6), "x", True),
        ("nn.Embedding(200, 8)", (), "x.int()", True),
        ("nn.Embedding(200, 8, padding_idx=2)", (9,), "x", True),
        ("nn.Embedding(200, 8, sparse=True)", (9,), "x", True),
        ("nn.Embedding(200, 8)", (150,), "x", False),
    ],
)
def test_a_layer_is_factored_where_that_is_cheaper(rig, monkeypatch, layer, shape, given, factored):
    source, is_table = LAYER.format(layer=layer, given=given), "Embedding" in layer
    torch.manual_seed(0)
    rows = [
        (torch.randint(5, shape) if is_table else torch.randn(shape), torch.randn(()))
        for _ in range(12)
    ]
    bad_input = torch.full(shape, 200 if is_table else torch.nan)
    spoiled = [(bad_input, torch.zeros(())), (rows[0][0], torch.tensor(torch.inf))]
    site, counts, tapped = rig.site(rows + spoiled, source, RECORD), [], ghost.tapped
    monkeypatch.setattr(
        ghost, "tapped", lambda *given: counts.append(len(given[0])) or tapped(*given)
    )

    scope = {"nn": nn, "torch": torch, "Base": object}
    exec(source, scope)
    model = scope["Net"]()
    model.load_state_dict(site.tensors)
    gradients = []
    for x, y in rows:
        parts = torch.autograd.grad((model(x[None]) - y).square(), [*model.parameters()])
        gradients.append(torch.cat([part.to_dense().flatten() for part in parts]).double())
    bound = float(torch.stack(gradients).norm(dim=1).median())
    expected = -sum(it * min(1, bound / it.norm()) for it in gradients)

    total = site.train(clip=bound, padded_units=20)
    assert set(counts) == {int(factored)}
    assert len(counts) > 2  # Two are the trial's, so the batch did not go through a loop.
    np.testing.assert_allclose(total, expected, atol=1e-4 * bound)


def clipped_norm(block):
    total = torch.zeros(block.width, dtype=torch.float64)
    block.add(total, block.squared_norms.rsqrt().clamp(max=1))
    return float(total.norm())


@pytest.mark.parametrize("remainder", [0, 1e-12, 1e-9, 1e-7, 1e-4, 1])
def test_terms_that_cancel_never_hide_a_norm(remainder):
    """Huge terms nearly cancel, so that Gram matrices alone would give rounding for a norm."""
    torch.manual_seed(0)
    for _ in range(20):
        outputs = torch.randn(1, 4, 30, dtype=torch.float64) * 1e15
        inputs = torch.randn(1, 4, 40, dtype=torch.float64)
        nudged = inputs + remainder * torch.randn_like(inputs)
        opposed = torch.cat([outputs, -outputs], dim=1)
        assert clipped_norm(OuterProducts.of(opposed, torch.cat([inputs, nudged], 1))) <= 1 + 1e-9
        vectors = torch.cat([outputs, -outputs * (1 + remainder)], dim=1)
        assert clipped_norm(TableRows.of(torch.arange(8)[None] % 4, vectors, 9)) <= 1 + 1e-9


@pytest.mark.parametrize("positions", [1, 3])
def test_a_factor_whose_square_underflows_does_not_hide_a_norm(positions):
    ones = torch.ones(1, positions, 4, dtype=torch.float64)
    block = OuterProducts.of(ones * 1e-165, ones * 1e150)
    assert block.squared_norms.sqrt() >= 4e-15 * positions


def test_a_tensor_dataset_read_at_once_gives_what_its_examples_give_one_by_one(rig):
    rows = [(torch.randn(2), torch.randn(())) for _ in range(150)]
    body = """
        def data(self, path):
            return torch.utils.data.TensorDataset(*map(torch.stack, zip(*torch.load(path))))
    """
    at_once, one_by_one = (rig.site(rows, it, RECORD).train() for it in (body, ""))
    np.testing.assert_allclose(at_once, one_by_one, atol=1e-5)
