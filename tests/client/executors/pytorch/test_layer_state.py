"""Layers whose state privacy would discard or noise: spectral norm, padding rows, and others."""

import numpy as np
import pytest
import safetensors.torch
import torch
from pydantic import ValidationError

from blindsum.models.initial import initial_model
from blindsum_client.executors.interface import LocalNoise
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import Manifest
from blindsum_common.model.spectral import singular_vectors
from blindsum_common.model.state_dict import state_dict
from support.rig import PLAIN, RECORD, SITE, line

LAYER = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("saved", torch.zeros(2))
        self.register_buffer("fleeting", torch.zeros(2), persistent=False)
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.calls, self.first, self.cache = 0, None, None
    def forward(self, x):
        {forward}
        return x

class T(Base):
    def model(self): return nn.Sequential(nn.Linear(2, 2), Layer(), nn.Linear(2, 1))
"""
SPECTRAL = """
    def model(self):
        return nn.Sequential(nn.utils.{form}(nn.Linear(2, 5)), nn.Linear(5, 1))
    def loss(self, model, batch):
        output = model(batch[0])[:, 0]
        SEEN.append(torch.linalg.matrix_norm(model[0].weight, 2).item())
        return (output - batch[1]).square()
"""
PADDED = """
    def model(self): return nn.{layer}(5, 3, padding_idx=-2)
    def optimizer(self, parameters, rate): return torch.optim.AdamW(parameters, weight_decay=9)
    def loss(self, model, batch):
        SEEN.append(model.weight[3].tolist())
        return model(batch).flatten(1).square().sum(1)
"""
NOISE = LocalNoise(sigma=3, rate=1, steps=3, expected_units=1)


@pytest.fixture
def seen(monkeypatch):
    """A list to which a task's code can add, as SEEN."""
    monkeypatch.setattr("builtins.SEEN", found := [], raising=False)
    return found


def rebuilt(site):
    """The model as the coordinator would export it."""
    namespace = {}
    exec((site.setup.code / "task.py").read_text(), namespace)
    model = namespace["T"]().model()
    fixed = {it.name: site.tensors[it.name].numpy() for it in site.manifest.of("frozen", "local")}
    model.load_state_dict({k: torch.tensor(v) for k, v in state_dict(site.flat, fixed).items()})
    return model.eval()


def shake(site):
    """As noise, a server's optimiser or a compressed patch would."""
    for values in (site.flat.weights, site.flat.buffers):
        values += np.random.default_rng(0).standard_normal(len(values))
    site.send()


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        ("self.saved.lerp_(x.detach().mean(0), 0.1)", "saved"),
        ("self.fleeting = self.fleeting + x.detach().sum(0)", "fleeting"),
        ("self.teacher.data.copy_(x.detach()[0])", "teacher"),
        ("self.calls += 1; x = x * (self.calls > 1000)", "calls"),
        ("self.first = self.first or x.detach().sum().item(); x = x - self.first", "first"),
    ],
)
def test_a_layer_that_would_miss_its_writes_is_refused_by_name(rig, forward, name):
    with pytest.raises(InputError, match=rf"1 \(Layer\) writes to {name} in training"):
        initial_model(*rig.job(LAYER.format(forward=forward), RECORD))
    assert rig.site(line(4), LAYER.format(forward=forward), SITE).prepared.broken is None


@pytest.mark.parametrize(
    "forward",
    [
        "self.cache = torch.ones(2) if self.cache is None else self.cache; x = x * self.cache",
        "self.cache = (x + torch.rand_like(x)).detach()",
    ],
)
def test_a_cache_or_a_copy_of_the_last_output_is_no_state(rig, forward):
    assert rig.site(line(12), LAYER.format(forward=forward), RECORD).prepared.broken is None


@pytest.mark.parametrize("privacy", [RECORD, SITE])
@pytest.mark.parametrize("form", ["spectral_norm", "parametrizations.spectral_norm"])
def test_spectral_norm_is_one_at_sites_and_in_the_export(rig, seen, form, privacy):
    settings = {"algorithm": "fedavg", "learning_rate": 1, "validation": 0.5}
    site = rig.site(line(40), SPECTRAL.format(form=form), privacy, **settings)
    shake(site)
    seen.clear()
    site.evaluate()
    if privacy is RECORD:
        site.train(noise=NOISE)
    norms = [norm for norm in seen if norm == norm]  # Trying a form on zeros gives NaN.
    assert norms
    assert norms == pytest.approx([1] * len(norms), abs=1e-4)
    assert not site.train(noise=NOISE)[site.manifest.weight_count :].any()
    model = rebuilt(site)
    model(torch.zeros(1, 2))
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("shape", "dim"), [((3, 9), 0), ((9, 2, 3), 1), ((400, 300), 0)])
def test_singular_vectors_give_the_largest_singular_value(shape, dim):
    weight = np.random.default_rng(0).standard_normal(shape)
    matrix = np.moveaxis(weight, dim, 0).reshape(shape[dim], -1)
    left, right = singular_vectors(weight, dim)
    assert left @ matrix @ right == pytest.approx(np.linalg.norm(matrix, 2), rel=2e-3)


@pytest.mark.parametrize("privacy", [RECORD, SITE, PLAIN])
@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_a_padding_row_stays_as_it_began(rig, seen, layer, privacy):
    settings = {"algorithm": "fedavg", "local_steps": 3, "task": {"weights": "start"}}
    job, folder = rig.job(PADDED.format(layer=layer), privacy, **settings)
    safetensors.torch.save_file({"weight": (start := torch.rand(5, 3))}, folder / "start")
    torch.save([torch.tensor([0, 1, 3])] * 4, folder / "rows.pt")
    manifest, data = initial_model(job, folder)
    site = rig.around(job, manifest, safetensors.torch.load(data), folder / "rows.pt").start()
    shake(site)
    seen.clear()
    change = site.train(noise=NOISE).reshape(5, 3)
    rows = [row for row in seen if any(row)]  # A form is first tried with weights of zero.
    assert len(rows) >= 3
    assert all(row == start[3].tolist() for row in rows)
    assert change.any(axis=1).tolist() == [True, True, True, False, True]
    assert (rebuilt(site).weight == start).all(dim=1).tolist() == [False] * 3 + [True, False]


def test_a_manifest_without_constraints_is_written_as_before_and_still_serves(rig, seen):
    site = rig.plan([torch.tensor([0, 3])], PADDED.format(layer="Embedding"))
    older = (
        '{"tensors":[{"name":"weight","shape":[5,3],"dtype":"float32","role":"weight","tied":[]}]}'
    )
    assert Manifest.model_validate_json(older).model_dump_json() == older
    site.setup = site.setup.model_copy(update={"manifest": older})
    assert site.start().train().any()


@pytest.mark.parametrize(
    "more",
    [
        {"fixed_rows": [{"index": 5}]},
        {"fixed_rows": [{"index": 0, "values": [1]}]},
        {"spectral": {"left": "u", "right": "v", "dim": 0}},
    ],
)
def test_constraints_must_fit_their_tensor(more):
    tensor = {"name": "w", "shape": (5, 3), "dtype": "float32", "role": "weight"}
    with pytest.raises(ValidationError, match="not fit"):
        Manifest.model_validate({"tensors": [tensor | more]})
