"""Ghost clipping against its plain twin: one backward pass for each example."""

import numpy as np
import pytest
import torch

from blindsum_client.executors.pytorch.training import ghost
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
        ("", "self.second(self.first(x.expand(3, -1, -1)).sum(0))", RECORD, 1),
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


def test_a_tensor_dataset_read_at_once_gives_what_its_examples_give_one_by_one(rig):
    rows = [(torch.randn(2), torch.randn(())) for _ in range(150)]
    body = """
        def data(self, path):
            return torch.utils.data.TensorDataset(*map(torch.stack, zip(*torch.load(path))))
    """
    at_once, one_by_one = (rig.site(rows, it, RECORD).train() for it in (body, ""))
    np.testing.assert_allclose(at_once, one_by_one, atol=1e-5)
