"""Ghost clipping against its plain twin: one backward pass for each example."""

import numpy as np
import pytest
import torch
from torch import nn

from blindsum_client.executors.pytorch.training import ghost, per_example
from blindsum_client.executors.pytorch.training.blocks import Kernels, OuterProducts, TableRows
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
def edited(layer, **changes):
    for name, value in changes.items():
        setattr(layer, name, nn.Parameter(torch.rand(value) / 9) if name == "weight" else value)
    return layer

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
PERSONS = "    def persons(self, dataset, column): return [i // 2 for i in range(len(dataset))]"
SMALL_CONVOLUTIONS = [
    ("nn.Conv1d(2, 4, 3, stride=2, padding=2, dilation=2)", (2, 19), "x"),
    ("nn.Conv1d(2, 4, 4, padding='same', padding_mode='replicate', bias=False)", (2, 9), "x[0]"),
    ("nn.Conv2d(1, 6, 4, 2, 2)", (1, 9, 12), "x"),
    ("nn.Conv2d(3, 4, (3, 2), (1, 2), (2, 1), (2, 3), padding_mode='reflect')", (3, 7, 9), "x"),
    ("nn.Conv2d(3, 4, (2, 3), padding='same', padding_mode='circular')", (2, 3, 5, 4), "x[0]"),
    ("nn.Conv2d(8, 32, 3, padding='valid')", (8, 12, 12), "x"),
    ("nn.Conv3d(2, 3, (2, 3, 1), (1, 2, 3), (1, 0, 2), (2, 1, 1))", (2, 4, 7, 5), "x"),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape", "given", "kept_as"),
    [
        ("nn.Linear(48, 64)", (2, 3, 48), "x", OuterProducts),
        ("nn.Conv1d(16, 40, 3, stride=2, padding=2, dilation=2)", (16, 9), "x", OuterProducts),
        ("nn.Conv1d(16, 40, 4, padding='same', bias=False)", (16, 5), "x[0]", OuterProducts),
        (
            "nn.Conv2d(16, 64, (3, 2), (1, 2), 1, padding_mode='reflect')",
            (16, 3, 4),
            "x",
            OuterProducts,
        ),
        (
            "nn.Conv2d(16, 80, 3, padding=1, padding_mode='circular')",
            (3, 16, 2, 2),
            "x[0]",
            OuterProducts,
        ),
        ("nn.Conv2d(8, 32, 3)", (8, 3, 3), "x", OuterProducts),
        ("nn.Conv3d(8, 64, (2, 3, 2), dilation=(2, 1, 1))", (8, 4, 4, 3), "x", OuterProducts),
        *((*case, Kernels) for case in SMALL_CONVOLUTIONS),
        ("edited(nn.Conv2d(3, 8, 7, 4, 2), padding=(3, 3))", (3, 32, 32), "x", Kernels),
        ("edited(nn.Conv2d(3, 8, 3, 2), weight=(8, 1, 4, 4))", (1, 8, 8), "x", Kernels),
        ("edited(nn.Conv2d(3, 8, 3, padding='same'), dilation=2)", (3, 8, 8), "x", Kernels),
        ("nn.Conv2d(3, 4, (2, 3), padding='same')", (3, 5, 4), "x", Kernels),
        ("nn.Conv2d(8, 32, 3)", (8, 26, 26), "x", None),
        ("nn.Conv2d(16, 48, 3, groups=2)", (16, 3, 4), "x", None),
        ("nn.Embedding(200, 8)", (2, 6), "x", TableRows),
        ("nn.Embedding(200, 8)", (), "x.int()", TableRows),
        ("nn.Embedding(200, 8, padding_idx=2)", (9,), "x", TableRows),
        ("nn.Embedding(200, 8, padding_idx=-198)", (9,), "x", TableRows),
        ("nn.Embedding(200, 8, sparse=True)", (9,), "x", TableRows),
        ("nn.Embedding(200, 8)", (150,), "x", None),
    ],
)
def test_a_layer_is_factored_where_that_is_cheaper(rig, monkeypatch, layer, shape, given, kept_as):
    source, is_table = LAYER.format(layer=layer, given=given), "Embedding" in layer
    rows = layer_rows(shape, is_table)
    bad_input = torch.full(shape, 200 if is_table else torch.nan)
    spoiled = [(bad_input, torch.zeros(())), (rows[0][0], torch.tensor(torch.inf))]
    site, blocks, block = rig.site(rows + spoiled, source, RECORD), [], ghost.Ghost.block
    monkeypatch.setattr(
        ghost.Ghost, "block", lambda *given: blocks.append(block(*given)) or blocks[-1]
    )
    gradients = plain_gradients(site, source, rows)
    bound = float(gradients.norm(dim=1).median())

    total = site.train(clip=bound, padded_units=20)
    assert set(map(type, blocks)) == {kept_as} - {None}
    if kept_as:  # The trial has one example, so a batch of more did not go through a loop.
        assert max(len(it.squared_norms) for it in blocks) > 1
    np.testing.assert_allclose(total, -plain_clipped_sum(gradients, bound), atol=1e-4 * bound)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [("nn.Conv2d(8, 32, 3)", (8, 3, 3)), ("nn.Embedding(200, 8, padding_idx=2)", (9,))],
)
def test_a_persons_examples_are_added_before_they_are_clipped(rig, layer, shape):
    source = LAYER.format(layer=layer, given="x") + PERSONS
    rows = layer_rows(shape, "Embedding" in layer)
    site = rig.site(rows, source, PERSON)
    gradients = plain_gradients(site, source, rows).unflatten(0, (-1, 2)).sum(dim=1)
    bound = float(gradients.norm(dim=1).median())
    total = site.train(clip=bound, padded_units=20)
    np.testing.assert_allclose(total, -plain_clipped_sum(gradients, bound), atol=1e-4 * bound)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("nn.Linear(48, 64)", (48,)),
        ("nn.Linear(48, 64)", (3, 48)),
        ("nn.Conv2d(16, 64, 3)", (16, 4, 4)),
        ("nn.Sequential(nn.Conv2d(1, 8, 3), nn.MaxPool2d(2))", (1, 9, 9)),
        ("nn.Conv2d(4, 4, 3, groups=2)", (4, 5, 5)),
        ("nn.Embedding(200, 8)", (9,)),
    ],
)
def test_in_its_own_seat_a_record_is_rounded_alike_whoever_else_is_there(
    rig, monkeypatch, layer, shape
):
    source, rows = LAYER.format(layer=layer, given="x"), layer_rows(shape, "Embedding" in layer)
    seats = np.random.default_rng(0).choice(20, len(rows), replace=False)

    def total(present):
        site = rig.site(rows[present], source, RECORD)
        site.flat.weights[:] = np.random.default_rng(0).normal(0, 0.3, len(site.flat.weights))
        site.send()
        with monkeypatch.context() as patch:
            patch.setattr(per_example, "draw_seats", lambda *_: seats[present])
            return site.train(clip=0.01, padded_units=20)

    together, apart = total(slice(None)), total(slice(1)) + total(slice(1, None))
    # One rounding in float32 would be a hundred thousand times as large.
    assert np.linalg.norm(together - apart) < 1e-13 * np.linalg.norm(together)


def layer_rows(shape, is_table):
    """Twelve examples. There are only five tokens, so that they repeat."""
    torch.manual_seed(0)
    return [
        (torch.randint(5, shape) if is_table else torch.randn(shape), torch.randn(()))
        for _ in range(12)
    ]


def plain_gradients(site, source, rows):
    scope = {"nn": nn, "torch": torch, "Base": object}
    exec(source, scope)
    model = scope["Net"]()
    model.load_state_dict(site.tensors, strict=False)
    gradients = []
    for x, y in rows:
        parts = torch.autograd.grad((model(x[None]) - y).square(), [*model.parameters()])
        gradients.append(torch.cat([part.to_dense().flatten() for part in parts]).double())
    return torch.stack(gradients)


def plain_clipped_sum(gradients, bound):
    return sum(it * min(1, bound / it.norm()) for it in gradients)


TWINS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = {layer}, {layer}
        {setup}
    def forward(self, x):
        return (self.first(x).sin() * self.{other}(x.flip(-1)).cos()).mean()
"""


@pytest.mark.parametrize(
    ("setup", "other"),
    [("self.second.weight = self.first.weight", "second"), ("del self.second", "first")],
)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("nn.Conv2d(8, 32, 3)", (8, 3, 3)),
        ("nn.Conv2d(1, 4, 3)", (1, 6, 6)),
        ("nn.Embedding(200, 8)", (9,)),
    ],
)
def test_a_weight_that_is_used_twice_is_clipped_as_one(rig, layer, shape, setup, other):
    source = TWINS.format(layer=layer, setup=setup, other=other) + LAYER[LAYER.index("class T") :]
    rows = layer_rows(shape, "Embedding" in layer)
    site = rig.site(rows, source, RECORD)
    gradients = plain_gradients(site, source, rows)
    bound = float(gradients.norm(dim=1).median())
    total = site.train(clip=bound, padded_units=20)
    np.testing.assert_allclose(total, -plain_clipped_sum(gradients, bound), atol=1e-4 * bound)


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


@pytest.mark.parametrize("pool", [nn.functional.max_pool2d, torch.max_pool2d])
def test_pooling_that_could_reach_a_neighbour_is_never_batched(pool):
    images = torch.ones(1, 1, 2, 2)
    with per_example._WithinEachExample():
        assert pool(images, 2, 1, 1, 1).shape == (1, 1, 3, 3)
        with pytest.raises(IndexError, match="padding"):
            pool(images, 2, 1, 1, 3)
