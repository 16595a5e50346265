"""Pretrained BatchNorm and InstanceNorm under record or person privacy."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import blindsum
from blindsum.models.initial import initial_model
from blindsum_client.executors.pytorch.checks import coverage
from blindsum_client.executors.pytorch.training import probe
from blindsum_common.errors import InputError
from support.rig import PERSON, PLAIN, PRELUDE, RECORD, SITE
from support.studies import python_job

# The wide layer gets ghost clipping, and one norm is used twice. As with a pretrained model, the
# statistics come from the job, and are not those that a site's constructor gives.
NETWORK = """
class NormAct(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU(inplace=True)
    def forward(self, x):
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
        given = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(F.batch_norm(x, *given, self.training or self.running_mean is None))

class Buffered(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var)

class Stubborn(nn.Sequential):
    def train(self, mode=True):
        for layer in self.modules():
            layer.training = False
        return self

class T(Base):
    def model(self):
        norm = NORM
        layers = nn.Conv1d(2, 4, 1), norm, nn.Tanh(), norm, nn.Flatten(), nn.Linear(12, 128)
        model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(128, 1))
        # Built
        return model.eval()
    def loss(self, model, batch):
        # Each time
        return super().loss(model, batch)
    def persons(self, dataset, column):
        return range(len(dataset))
"""


def network(norm="nn.BatchNorm1d(4)", built="", each_time=""):
    return NETWORK.replace("NORM", norm).replace("# Built", built).replace("# Each time", each_time)


def rows(count=6):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(2, 3, generator=generator), torch.tensor(1.0 + n)) for n in range(count)]


def built(body):
    names = {}
    exec(PRELUDE + body, names)
    return names["T"]().model()


def pretrained(body):
    model = built(body)
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model


def started(rig, body, model, privacy=RECORD, **more):
    site = rig.plan(rows(), body, privacy, **more)
    site.tensors = {name: model.state_dict()[name].clone() for name in site.tensors}
    return site.start()


def clipped_step(model, clip):
    total = 0
    for x, y in rows():
        parts = torch.autograd.grad((model(x[None]) - y).square().sum(), [*model.parameters()])
        gradient = torch.cat([part.flatten() for part in parts])
        total -= gradient * min(1, clip / gradient.norm())
    return total


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the trials of a task's code, on which the result must not depend."""
    for module in coverage, probe:
        monkeypatch.setattr(module, "needs_behaviour_checks", lambda _: False)


@pytest.mark.parametrize(
    ("norm", "privacy"),
    [
        ("nn.BatchNorm1d(4)", RECORD),
        ("nn.BatchNorm1d(4, affine=False)", PERSON),
        ("nn.SyncBatchNorm(4)", RECORD),
        ("NormAct(4)", RECORD),
        ("Buffered(4)", RECORD),
        ("nn.InstanceNorm1d(4, affine=True, track_running_stats=True)", RECORD),
    ],
)
def test_gradients_are_those_of_the_submitted_model_in_eval_mode(rig, norm, privacy):
    model = pretrained(network(norm))
    site = started(rig, network(norm), model, privacy)
    assert site.prepared.broken is None
    assert not site.manifest.buffer_count
    np.testing.assert_allclose(site.train(clip=5), clipped_step(model, 5), atol=2e-5)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "switch",
    [
        {"each_time": "model.train()"},
        {"each_time": "vars(model[1]).update(training=True, track_running_stats=False)"},
        {"each_time": "model[1].training, model[1].track_running_stats = True, False"},
        {"built": "norm.register_forward_pre_hook(lambda it, _: setattr(it, 'training', True))"},
    ],
)
def test_nothing_switches_a_layer_back(rig, switch):
    model = pretrained(network())
    site = started(rig, network(**switch), model)
    for _ in range(2):
        np.testing.assert_allclose(site.train(clip=5), clipped_step(model, 5), atol=2e-5)


@pytest.mark.usefixtures("unchecked")
def test_a_model_whose_own_train_method_keeps_eval_mode_is_accepted(rig):
    model = pretrained(network())
    site = started(rig, network(built="return Stubborn(*model)"), model)
    np.testing.assert_allclose(site.train(clip=5), clipped_step(model, 5), atol=2e-5)


@pytest.mark.usefixtures("unchecked")
def test_evaluation_uses_the_submitted_statistics(rig):
    model = pretrained(network())
    site = started(rig, network(each_time="model.train()"), model, validation=0.9)
    held = [rows()[index] for index in site.executor.opened.parts.validation.examples]
    losses = [(model(x[None]) - y).square().item() for x, y in held]
    expected = site.card.rows({"loss": np.array(losses)}).sum(axis=0)
    np.testing.assert_allclose(site.evaluate(), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"norm": "nn.BatchNorm1d(4, track_running_stats=False)"}, "without running statistics"),
        ({"built": "norm.track_running_stats = False"}, "without running statistics"),
        ({"built": "norm.running_var = None"}, "without running statistics"),
        (
            {"built": "norm.register_buffer('running_mean', torch.rand(4), persistent=False)"},
            "without running statistics",
        ),
        ({"norm": "nn.LazyBatchNorm1d(affine=False)"}, "lazy layer"),
        ({"each_time": "model[1].running_mean = model[1].running_var = None"}, "writes to running"),
        (
            {"each_time": "batch[0] = F.batch_norm(batch[0], None, None, training=True)"},
            "depends on the other examples",
        ),
    ],
)
def test_statistics_that_are_not_fixed_are_refused(rig, change, words):
    example = "    def made_up_example(self): return torch.ones(2, 3), torch.ones(())\n"
    with pytest.raises(InputError, match=words):
        initial_model(*rig.job(network(**change) + example, RECORD))


def test_layers_in_training_mode_make_one_error_with_both_remedies(rig):
    body = """
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(2).eval(), *(nn.BatchNorm1d(64) for _ in range(20)))
    """
    with pytest.raises(InputError) as caught:
        initial_model(*rig.job(body, RECORD))
    (problem,) = str(caught.value).split("\n  - ")[1:]
    assert problem.startswith("20 BatchNorm layers in training mode")
    assert ".eval()" in problem
    assert "nn.GroupNorm(32, 64)" in problem


@pytest.mark.parametrize("privacy", [PLAIN, SITE])
def test_other_jobs_still_train_the_statistics(rig, privacy):
    site = started(rig, network(), pretrained(network()), privacy, algorithm="fedavg")
    assert type(site.executor.opened.context.model[1]) is nn.BatchNorm1d
    assert site.train(clip=100)[site.manifest.weight_count :][:8].all()


@pytest.mark.slow
def test_the_result_loads_strictly_with_its_statistics_unchanged(tmp_path):
    model = pretrained(network())
    safetensors.torch.save_model(model, tmp_path / "start.safetensors")
    torch.save(rows(30), tmp_path / "rows.pt")
    job = python_job(tmp_path, PRELUDE + network() + "Mine = T\n", "")
    overrides = {"task.weights": "start.safetensors", "training.rounds": 2}
    sites = dict.fromkeys("abc", tmp_path / "rows.pt")
    blindsum.simulate(job, sites, tmp_path / "out", overrides=overrides, quiet=True)
    trained = built(network())
    trained.load_state_dict(safetensors.torch.load_file(tmp_path / "out/model/model.safetensors"))
    for name, buffer in model.named_buffers():
        assert torch.equal(trained.get_buffer(name), buffer)
    assert not torch.equal(trained[1].weight, model[1].weight)
