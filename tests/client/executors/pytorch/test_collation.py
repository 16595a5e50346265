"""Batches made by `Task.collate`, and examples that are objects."""

import multiprocessing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blindsum.models.initial import initial_model
from blindsum_client.executors.pytorch.checks import behaviour
from blindsum_client.executors.pytorch.model.batches import contents, to_device
from blindsum_client.executors.pytorch.ranks.fitness import data_digest
from blindsum_common.errors import InputError
from support.rig import PERSON, PLAIN, RECORD, SITE

# An example is a graph's node features and its label. The loss is linear in the weights, and the
# step for a graph is its label times the sum of its nodes.
GRAPHS = """
import collections, os, types
from torch.nn.utils.rnn import pad_sequence

class Graph:
    def __init__(self, x, y): self.x, self.y = x, y
    def __repr__(self): return "Graph"

class Counter(types.SimpleNamespace):
    count = 0

class Graphs(Base):
    seen = []
    def __init__(self):
        self.longest, self.helper, self.buffer = 0, Counter(), torch.zeros(5000, 2)
        self.words = collections.defaultdict(int)
        self.deep = {"sum": [torch.zeros(())], "steps": Counter(inner=(Counter(),))}
    def persons(self, dataset, column): return [n // 2 for n in range(len(dataset))]
    def loss(self, model, batch): return -model(batch[0]).sum((1, 2)) * batch[1]
    def padded(self, examples):
        xs, ys = zip(*examples)
        return pad_sequence(xs, batch_first=True), torch.stack(ys)

class T(Graphs):
"""
OBJECTS = """
    def data(self, path): return [Graph(*row) for row in torch.load(path)]
    def loss(self, model, batch): return torch.stack([-model(g.x).sum() * g.y for g in batch])
"""
PADDED = """
    def collate(self, examples): return self.padded(examples)
"""
SORTED = """
    def collate(self, examples): return self.padded(sorted(examples, key=lambda it: float(it[1])))
"""
MERGED = """
    def collate(self, examples):
        xs, ys = zip(*examples)
        owners = torch.repeat_interleave(torch.tensor([len(x) for x in xs]))
        return {"x": torch.cat(xs), "owners": owners, "y": torch.stack(ys)}
    def loss(self, model, batch):
        sums = torch.zeros_like(batch["y"]).index_add(0, batch["owners"], model(batch["x"])[:, 0])
        return -sums * batch["y"]
"""
COUNTED = """
    def data(self, path): return [row and Graph(*row) for row in torch.load(path)]
    def collate(self, examples):
        return *self.padded([(g.x, g.y) for g in examples]), len(examples)
    def loss(self, model, batch): return super().loss(model, batch)[: batch[2]]
"""
CENTRED = """
    def collate(self, examples):
        x, y = self.padded(examples)
        return x - x.mean(), y
"""


def graphs(count=8):
    generator = torch.Generator().manual_seed(0)
    sizes = [2 + n % 3 for n in range(count)]
    return [
        (torch.randn(size, 2, generator=generator), torch.tensor(4.0 - n))
        for n, size in enumerate(sizes)
    ]


def step(rows):
    return sum(x.sum(0) * y for x, y in rows).numpy()


@pytest.fixture
def unchecked(monkeypatch):
    """Finds no problem in any task, since the guarantee must not rest on finding them."""
    monkeypatch.setattr(behaviour.TaskChecker, "of_rows", lambda *_: [])


@pytest.mark.parametrize("body", [OBJECTS, PADDED, SORTED, MERGED, COUNTED], ids=range(5))
@pytest.mark.parametrize("privacy", [PLAIN, RECORD, PERSON], ids=lambda it: it["unit"])
def test_such_tasks_train_with_and_without_privacy(rig, body, privacy):
    site = rig.site(graphs(), GRAPHS + body, privacy, algorithm="fedsgd")
    assert site.prepared.broken is None
    expected = step(graphs()) / (8 if privacy is PLAIN else 1)
    np.testing.assert_allclose(site.train(clip=100)[:2], expected, rtol=1e-5)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("privacy", [RECORD, PERSON], ids=lambda it: it["unit"])
@pytest.mark.parametrize(
    "change",
    [
        "x = x * len(examples) * min(len(it[0]) for it in examples) / x.shape[1]",
        "x = x * x.abs().max() / examples[0][0].abs().max()",
        "self.longest = max(self.longest, x.shape[1]); x = x * self.longest / x.shape[1]",
        "self.helper.count += 1; x = x * self.helper.count",
        "self.words['a'] += 1; self.seen.append(1); x = x * self.words['a'] * len(self.seen)",
        "x = x * self.deep['sum'][0].add_(1)",
        "(it,) = self.deep['steps'].inner; it.count += 1; x = x * it.count",
        "x = self.buffer[: x.shape[1]].copy_(x[0])[None]",
        "return self.buffer[: x.shape[1]].copy_(x[0])[None], y, Graph(0, 0)",
    ],
    ids=range(9),
)
def test_collate_cannot_carry_one_example_into_another(rig, change, privacy):
    body = f"""
    def collate(self, examples):
        x, y = self.padded(examples)
        {change}
        return x, y
    """
    site = rig.site(graphs(), GRAPHS + body, privacy)
    np.testing.assert_allclose(site.train(clip=100), step(graphs()), rtol=1e-5)


def test_the_checks_write_no_example_into_another(rig):
    """They make batches of several real examples, which this `collate` changes in place."""
    body = """
    def data(self, path): return [Graph(*row) for row in torch.load(path)]
    def collate(self, examples):
        largest = max(g.y for g in examples)
        for g in examples:
            g.y = largest
        return self.padded([(g.x, g.y) for g in examples])
    """
    site = rig.site(graphs(), GRAPHS + body, RECORD)
    np.testing.assert_allclose(site.train(clip=100), step(graphs()), rtol=1e-5)


def test_a_collate_that_mixes_examples_is_reported(rig):
    body = GRAPHS + CENTRED + "    def loss(self, m, b): return super().loss(m, b).square()\n"
    words = "depends on the other examples of the batch, by itself or through Task.collate"
    assert words in rig.site(graphs(3), body, RECORD).prepared.broken.message
    body += "    def made_up_example(self): return torch.ones(3, 2), torch.ones(())\n"
    with pytest.raises(InputError, match=words):
        initial_model(*rig.job(body, RECORD))


def test_a_collate_that_keeps_state_is_reported(rig):
    body = """
    def collate(self, examples):
        self.helper.count += 1
        x, y = self.padded(examples)
        return x * self.helper.count, y
    """
    assert "writes to helper" in rig.site(graphs(), GRAPHS + body, RECORD).prepared.broken.message


@pytest.mark.parametrize("privacy", [SITE, RECORD], ids=lambda it: it["unit"])
def test_an_example_that_cannot_be_collated_costs_only_itself(rig, privacy):
    rows = [None, ("no graph", torch.ones(())), *graphs()]
    site = rig.site(rows, GRAPHS + COUNTED, privacy, algorithm="fedsgd")
    expected = step(graphs()) / (8 if privacy is SITE else 1)
    np.testing.assert_allclose(site.train(clip=100)[:2], expected, rtol=1e-5)


def test_a_tensor_dataset_is_collated_too(rig):
    body = """
    def data(self, path): return torch.utils.data.TensorDataset(torch.ones(4, 1, 2), torch.ones(4))
    def collate(self, examples): return [2 * column for column in self.padded(examples)]
    """
    np.testing.assert_allclose(rig.site([], GRAPHS + body, RECORD).train(clip=100), [16, 16])


@pytest.mark.parametrize("body", [OBJECTS, MERGED], ids=range(2))
def test_a_loss_that_averages_is_scored_example_by_example(rig, body):
    averaged = body + "class T(T):\n    def loss(self, m, b): return super().loss(m, b).mean()\n"
    scores = []
    for text in body, averaged:
        site = rig.plan(graphs(), GRAPHS + text, PLAIN, validation=0.9)
        site.tensors["weight"] += 1
        scores.append(site.start().metrics()["loss"])
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0]


def test_an_object_inside_a_tuple_gets_the_remedy(rig):
    body = "    def data(self, path): return [(Graph(*row), 0) for row in torch.load(path)]\n"
    assert (
        "define Task.collate" in rig.site(graphs(), GRAPHS + body, RECORD).prepared.broken.message
    )


def test_ranks_compare_objects_by_their_values(rig):
    def digest(rows):
        return data_digest(rig.site(rows, GRAPHS + OBJECTS, RECORD).executor.opened, 0)

    assert digest(graphs(3)) == digest(graphs(3)) != digest(graphs(3)[::-1])


def test_contents_cover_long_arrays_and_cycles():
    def held(middle):
        graph = SimpleNamespace(values=np.zeros(5000), names={"a", "b"})
        graph.values[2500], graph.whole = middle, graph
        return [*contents([graph])]

    assert held(0) == held(0) != held(1)


def test_objects_go_to_the_device_by_their_own_method():
    graph, meta = SimpleNamespace(to=lambda device: device), torch.device("meta")
    moved = to_device({"graph": graph, "pair": ("name", torch.ones(1)), "count": 1}, meta)
    assert (moved["graph"], moved["pair"][1].device, moved["count"]) == (meta, meta, 1)


@pytest.mark.filterwarnings("ignore:This (DataLoader|process)")
@pytest.mark.parametrize(
    ("method", "extra"), [pytest.param("spawn", "0", marks=pytest.mark.slow), ("fork", "lambda: 0")]
)
def test_loader_workers_collate(rig, method, extra, caplog):
    """A batch that holds a lambda cannot be sent back, so it is read again."""
    body = f"""
    def data(self, path):
        self.log, self.own = path.with_name("readers"), torch.Generator()
        return torch.load(path)
    def collate(self, examples):
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)
        x, y = self.padded(examples)
        return x * torch.rand((), generator=self.own), y, Graph(x, {extra})
    """
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        alone, helped = (
            rig.site(graphs(), GRAPHS + body, algorithm="fedsgd", batch_size=2, loader_workers=n)
            for n in (0, 1)
        )
        np.testing.assert_array_equal(helped.train(), alone.train())
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert len(set((helped.setup.code / "readers").read_text().split())) == 2
    assert "without loader workers" not in caplog.text
