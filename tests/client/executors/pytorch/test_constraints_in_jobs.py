"""Whole jobs whose loss mixes its batch, or whose model has a padding row or spectral norm."""

import pytest
import torch

import blindsum
from support.in_process import Federation
from support.studies import python_job

TASK = """
import torch
from torch import nn
from torch.nn import functional as F
import blindsum

class Mine(blindsum.Task):
    def model(self):
        return {model}

    def data(self, path):
        x = torch.randint(9, (int(path.read_text()), 4))
        return torch.utils.data.TensorDataset(x, {labels})

    def loss(self, model, batch):
        x, y = batch
        {check}
        out = model[2](model[1](model[0](x))).sum(1)
        return {loss}
"""
LAYERS = "nn.Embedding(9, 64, padding_idx=0), nn.utils.spectral_norm(nn.Linear(64, 64))"
GUESSABLE = "nn.Sequential(nn.Embedding(9, 3), nn.Identity(), nn.Linear(3, 2))"
OPAQUE = "nn.ModuleList([nn.Embedding(9, 3), nn.Identity(), nn.Linear(3, 2)])"
COX = "y * ((x[None, :, 0] >= x[:, None, 0]).float() @ out[:, 0].exp()).log() - y * out[:, 0]"
EACH = "F.cross_entropy(out, y, reduction='none')"


def study(folder, model, loss, size, labels="x[:, 0] % 2", check=""):
    code = TASK.format(model=model, loss=loss, labels=labels, check=check)
    for name in "abc":
        (folder / name).write_text(str(size))
    more = "[training]\nrounds = 2\nvalidation = 0\n"
    return python_job(folder, code, more), {name: folder / name for name in "abc"}


def on_default_policies(job, sites):
    federation = Federation(job, sites)
    for folder in federation.folders.values():
        folder.policy.write_text("")
    return federation


def test_a_cox_loss_never_reaches_a_site_if_its_form_can_be_guessed(tmp_path):
    with pytest.raises(blindsum.InputError, match="depends on the other examples"):
        blindsum.simulate(*study(tmp_path, GUESSABLE, COX, 50), tmp_path / "out", quiet=True)
    assert not (tmp_path / "out/summary.json").exists()


def test_a_simulated_site_refuses_it_otherwise_with_nothing_spent(tmp_path):
    federation = Federation(*study(tmp_path, OPAQUE, COX, 50))
    assert federation.run().state == "failed"
    assert "piecewise exponential" in federation.log("a")
    assert federation.budget("a").committed == 0


def test_a_default_site_says_so_once_it_has_declared_a_large_size(tmp_path):
    federation = on_default_policies(*study(tmp_path, OPAQUE, COX, 3000))
    summary = federation.run()
    assert summary.state == "failed"
    assert "depends on other examples" in "\n".join(summary.lines())
    assert not federation.uploads("a")


def test_a_default_site_only_logs_what_its_rows_alone_show(tmp_path):
    labels = "torch.where(x[:, 1] < 3, -100, x[:, 0] % 2)"
    federation = on_default_policies(
        *study(tmp_path, OPAQUE, "F.cross_entropy(out, y)", 3000, labels)
    )
    assert federation.run().state == "finished"
    assert "depends on the other examples" in federation.log("a")
    assert "other examples" not in str(federation.received["a"])


@pytest.mark.parametrize(
    "overrides",
    [
        {"compression.method": "lowrank"},
        {"privacy.unit": "site", "compression.method": "topk"},
    ],
    ids=str,
)
def test_the_exported_model_keeps_its_padding_row_and_its_spectral_norm(tmp_path, overrides):
    model = f"nn.ModuleList([{LAYERS}, nn.Linear(64, 2)])"
    moved = tmp_path / "moved"
    check = f"if model[0].weight[0].any(): open({str(moved)!r}, 'w').close()"
    federation = Federation(*study(tmp_path, model, EACH, 40, check=check), overrides)
    assert federation.run().state == "finished"
    tensors = {name: torch.tensor(values) for name, values in federation.model.items()}
    assert not tensors["0.weight"][0].any()
    assert not moved.exists()
    weight = tensors["1.weight_orig"]
    estimate = tensors["1.weight_u"] @ weight @ tensors["1.weight_v"]
    assert estimate / torch.linalg.matrix_norm(weight, 2) == pytest.approx(1, abs=1e-4)
