"""The guard that keeps one bad label from ending all work on a GPU, tried here on the CPU."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from blindsum_client.executors.pytorch.model.index_guard import IndexGuard
from blindsum_client.executors.pytorch.training.context import TrainingContext
from support.rig import RECORD

SCORES = torch.zeros(2, 3)
# Each takes two indices, of which 0 to 2 are in range.
KERNELS = {
    "cross_entropy": lambda at: functional.cross_entropy(SCORES, at),
    "embedding": lambda at: functional.embedding(at, SCORES.T),
    "embedding_bag": lambda at: functional.embedding_bag(at[None], SCORES.T.contiguous()),
    "gather": lambda at: SCORES.gather(1, at[:, None]),
    "scatter": lambda at: SCORES.clone().scatter_(1, at[:, None], 1.0),
    "index_select": lambda at: SCORES.index_select(1, at),
    "index": lambda at: SCORES[:, at],
    "take": lambda at: SCORES[0].take(at),
    "multi_margin_loss": lambda at: functional.multi_margin_loss(SCORES, at),
    "binary_cross_entropy": lambda at: functional.binary_cross_entropy(at / 2, torch.zeros(2)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_bad_index_never_reaches_the_kernel(name):
    good, kernel = torch.tensor([0, 2]), KERNELS[name]
    with IndexGuard():
        guarded = kernel(good)
        for bad in 3, -7:
            with pytest.raises(IndexError, match="was given a value outside"):
                kernel(torch.tensor([0, bad]))
    assert torch.equal(guarded, kernel(good))


def test_an_ignored_label_is_allowed():
    with IndexGuard():
        assert functional.cross_entropy(SCORES, torch.tensor([1, -100])) > 0


def test_under_the_guard_a_bad_label_costs_only_its_own_example(rig, monkeypatch, caplog):
    body = """
        def model(self):
            return nn.Linear(2, 3)
        def loss(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    """
    rows = [(torch.tensor([1.0, number]), number % 3) for number in range(20)]
    clean = rig.site(rows, body, RECORD).train()
    monkeypatch.setattr(TrainingContext, "guarded", lambda context: IndexGuard())
    spoilt = rig.site([*rows, (torch.ones(2), 3)], body, RECORD).train()
    np.testing.assert_allclose(spoilt, clean, atol=1e-5)
    assert "was given a value outside 0 to 2" in caplog.text
