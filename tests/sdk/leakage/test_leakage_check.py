"""Noise cannot be seeded, so every limit on a protected run is many deviations away."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from blindsum.cli.leakage import app
from blindsum.leakage import canaries, check_leakage, gradient_inversion, variants
from blindsum.leakage.trial import LeakageSetup
from blindsum_client.executors.pytorch.training import clipping, dp_sgd
from blindsum_client.executors.tabular import clipping as table_clipping
from blindsum_client.executors.tabular import local_training
from blindsum_client.privacy.noise import NoiseBuffer
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.load import load_job
from blindsum_common.privacy.randomness import secret_generator

FASHION = Path("/usr/share/datasets/fashion-mnist")
EXAMPLE = Path(__file__).parents[3] / "examples/fashion-mnist"
TASK = """
import torch
from safetensors.torch import load_file
from torch import nn

import blindsum


class Digits(blindsum.Task):
    def __init__(self, tokens=False):
        self.tokens = tokens

    def model(self):
        if self.tokens:
            return nn.Sequential(nn.Embedding(17, 1), nn.Flatten(), nn.Linear(64, 10))
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    def data(self, path):
        site = load_file(path)
        inputs = site["images"].long() if self.tokens else site["images"] / 16
        return torch.utils.data.TensorDataset(inputs, site["labels"])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
"""
HEAD = 'name = "check"\ndataset = "data"\n'
TRAINING = "[training]\nrounds = 10\nvalidation = 0\n[privacy]\nsample_rate = 0.5\n"
WEIGHTS = 64 * 32 + 32 + 32 * 10 + 10


def deal(folder, images, labels):
    sites = {name: folder / f"{name}.safetensors" for name in "abc"}
    for at, path in enumerate(sites.values()):
        save_file({"images": images[at::3].copy(), "labels": labels[at::3].copy()}, path)
    return sites


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(gradient_inversion, "STEPS", 60)


@pytest.fixture
def digits(tmp_path, short_search):
    (tmp_path / "task.py").write_text(TASK)
    job = tmp_path / "job.toml"
    job.write_text(f'{HEAD}[task]\nkind = "python"\nentry = "task.py:Digits"\n{TRAINING}')
    data = load_digits()
    return job, deal(tmp_path, data.images[:600].astype(np.float32), data.target[:600])


@pytest.fixture
def table(tmp_path, short_search):
    data, job = load_digits(), tmp_path / "job.toml"
    columns = "".join(f"p{n} = {{ min = 0, max = 16 }}\n" for n in range(64))
    task = '[task]\ntarget = "odd"\nclasses = [0, 1]\n'
    job.write_text(f"{HEAD}{task}[task.columns]\n{columns}{TRAINING}")
    rows = np.column_stack([data.data, data.target % 2])[:600]
    header = ",".join([*(f"p{n}" for n in range(64)), "odd"])
    sites = {name: tmp_path / f"{name}.csv" for name in "abc"}
    for at, path in enumerate(sites.values()):
        np.savetxt(path, rows[at::3], "%d", ",", header=header, comments="")
    return job, sites


def command(job, sites, out):
    given = [word for name, path in sites.items() for word in ("--site", f"{name}={path}")]
    return CliRunner().invoke(app, [str(job), *given, "--out", str(out)])


def audit(job, sites, overrides):
    setup = LeakageSetup(load_job(job, overrides), job.parent, sites)
    planted = canaries.Canaries.draw(setup.job, setup.sites, WEIGHTS)
    return canaries.audit(setup, variants.with_frozen_model(setup.job), planted)


def weaken_the_gate(monkeypatch):
    take = NoiseBuffer.take
    monkeypatch.setattr(NoiseBuffer, "take", lambda self, n, size: take(self, n, size / 100))


def weaken_local_steps(monkeypatch):
    class Quiet:
        def normal(self, mean, deviation, count):
            return secret_generator().normal(mean, deviation / 100, count)

        def standard_normal(self, out):
            out[:] = self.normal(0, 1, len(out))

    for module in dp_sgd, local_training:
        monkeypatch.setattr(module, "secret_generator", Quiet)


def loosen_the_clip(monkeypatch):
    # Only tenfold, with the noise as it was: the coordinator discards a total that is far too long.
    for module in clipping, table_clipping:
        monkeypatch.setattr(module, "_MARGIN", 10.0)


@pytest.mark.slow
def test_a_sound_job_passes_and_its_unprotected_twin_leaks(digits, tmp_path):
    result = command(*digits, tmp_path / "out")
    assert result.exit_code == 0, result.exception
    assert "Passing proves nothing" in result.stdout
    report = json.loads((tmp_path / "out/leakage.json").read_text())
    assert not report["exceeded"]
    assert not report["not_applicable"]
    inversion, planted = report["gradient_inversion"], report["gradient_canaries"]
    assert inversion["off"]["identified"] == 4
    assert inversion["off"]["similarity"] > 0.9
    assert inversion["on"]["similarity"] < 0.45
    assert planted["off"]["epsilon_bound"] > 5
    assert planted["on"]["epsilon_bound"] < planted["on"]["reported_epsilon"] <= 3
    assert planted["on"]["ceiling"] > 3
    classes = report["model_inversion"]["off"]
    assert classes["similarity"] > classes["chance"] + 0.2
    assert report["pictures"] == ["gradient-inversion.png", "model-inversion.png"]
    for name in report["pictures"]:
        with Image.open(tmp_path / "out" / name) as picture:
            assert picture.width > picture.height > 300


@pytest.mark.slow
def test_weak_noise_fails_a_table_job(table, tmp_path, monkeypatch):
    weaken_the_gate(monkeypatch)
    job = table[0]
    job.write_text(job.read_text() + "epsilon = 1.5\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model-inversion.png").write_bytes(b"of an earlier check")
    result = command(*table, tmp_path / "out")
    assert isinstance(result.exception, BlindsumError)
    assert "leaks more than its epsilon allows" in str(result.exception)
    assert "OVER reported" in result.stdout
    report = json.loads((tmp_path / "out/leakage.json").read_text())
    assert report["exceeded"]
    assert report["gradient_inversion"]["off"]["similarity"] > 0.9
    assert report["model_inversion"]["off"]["similarity"] > 0.3
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["leakage.json"]


@pytest.mark.parametrize(
    ("overrides", "fault"),
    [
        pytest.param({}, weaken_the_gate, marks=pytest.mark.slow),
        pytest.param(
            {"privacy.sample_rate": 1, "training.rounds": 2},
            loosen_the_clip,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"training.algorithm": "fedavg", "training.rounds": 3},
            weaken_local_steps,
            marks=pytest.mark.slow,
        ),
        ({"privacy.unit": "site", "privacy.epsilon": 1, "training.rounds": 20}, weaken_the_gate),
        pytest.param(
            {"aggregation.protocol": "none", "training.rounds": 6},
            weaken_the_gate,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["noise", "clip", "local steps", "site", "unmasked"],
)
def test_the_bound_passes_epsilon_only_with_a_fault(digits, monkeypatch, overrides, fault):
    sound = audit(*digits, overrides)
    assert sound.epsilon_bound < sound.reported_epsilon
    fault(monkeypatch)
    faulty = audit(*digits, overrides)
    assert faulty.epsilon_bound > faulty.reported_epsilon == sound.reported_epsilon


@pytest.mark.parametrize(
    ("overrides", "fault"),
    [
        pytest.param(
            {"privacy.sample_rate": 1, "training.rounds": 2},
            loosen_the_clip,
            marks=pytest.mark.slow,
        ),
        ({"training.algorithm": "fedavg", "training.rounds": 3}, weaken_local_steps),
    ],
    ids=["clip", "local steps"],
)
def test_a_fault_in_the_executor_of_tables_is_found(table, monkeypatch, overrides, fault):
    overrides = overrides | {"task.model": "mlp", "task.hidden": [20]}  # With room for `WEIGHTS`.
    sound = audit(*table, overrides)
    assert sound.epsilon_bound < sound.reported_epsilon
    fault(monkeypatch)
    faulty = audit(*table, overrides)
    assert faulty.epsilon_bound > faulty.reported_epsilon == sound.reported_epsilon


@pytest.mark.slow
def test_a_model_that_memorises_gives_its_members_away(digits, tmp_path):
    random = np.random.default_rng(0)
    tokens = random.integers(17, size=(300, 8, 8)).astype(np.float32)
    sites = deal(tmp_path, tokens, random.integers(10, size=300))
    overrides = {"task.options.tokens": True, "training.algorithm": "fedavg"}
    overrides |= {"training.rounds": 4, "training.local_epochs": 8, "training.learning_rate": 0.5}
    overrides |= {"privacy": {"unit": "none"}}
    report = check_leakage(digits[0], sites, tmp_path / "out", overrides=overrides)
    assert report.model_membership.on.epsilon_bound > 0.3
    assert not report.exceeded
    assert report.not_applicable.keys() == {"gradient_inversion", "model_inversion"}
    text = "\n".join(report.lines())
    assert "Gradient inversion does not apply: an example's first tensor is not" in text
    assert "no differential privacy" in text


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="Fashion-MNIST is not installed")
def test_fashion_mnist_is_recovered_only_without_protection(tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_inversion, "EXAMPLES", 2)
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    sites = deal(tmp_path, images.reshape(-1, 1, 28, 28)[:600], labels[:600].astype(np.int64))
    shutil.copy(EXAMPLE / "task.py", tmp_path)
    job = tmp_path / "job.toml"
    job.write_text(f'{HEAD}[task]\nkind = "python"\nentry = "task.py:Fashion"\n')
    found, sheet = gradient_inversion.run(LeakageSetup(load_job(job), tmp_path, sites))
    assert found.off.identified == 2
    assert found.off.similarity > 0.9
    assert found.on.similarity < 0.5
    assert [row.shape for row in sheet.values()] == [(2, 1, 28, 28)] * 3


def test_a_distill_job_is_said_to_be_untested(digits, tmp_path):
    save_file({"inputs": np.zeros((4, 8, 8), np.float32)}, tmp_path / "public.safetensors")
    overrides = {"compression": {"method": "distill", "public": "public.safetensors"}}
    report = check_leakage(*digits, tmp_path / "out", overrides=overrides)
    assert len(report.not_applicable) == 4
    assert "soft labels" in report.lines()[0]
    assert report.lines()[-1] == "Nothing was tested."


def test_a_vertical_job_is_said_to_be_untested(table, tmp_path):
    parties = {name: {"columns": {f"p{n}": {"min": 0, "max": 16}}} for n, name in enumerate("abc")}
    task = {"kind": "vertical", "target": "odd", "classes": [0, 1], "id": "p9"}
    overrides = {"task": task | {"label_holder": "a", "parties": parties}}
    overrides |= {"training": {}, "privacy": {}}
    report = check_leakage(*table, tmp_path / "out", overrides=overrides)
    assert len(report.not_applicable) == 4
    assert "a vertical job sends the coordinator no updates" in report.lines()[0]


def test_an_assessment_is_said_to_be_untested(table, tmp_path):
    report = check_leakage(*table, tmp_path / "out", overrides={"assess": "only"})
    assert "no updates and no model" in report.not_applicable["gradient_canaries"]


@pytest.mark.slow
def test_bad_input_names_its_remedy(table, tmp_path):
    job, sites = table
    with pytest.raises(InputError, match=r"do not exist\. Check the path"):
        check_leakage(job, sites | {"a": tmp_path / "absent.csv"}, tmp_path / "out")
    with pytest.raises(InputError, match=r"needs 3 sites, and has 1 site\. Give more"):
        check_leakage(job, {"a": sites["a"]}, tmp_path / "out")
    sites["b"].write_text("other,odd\n1,0\n")
    with pytest.raises(InputError, match=r"(?s)p0.*Mend the data or the job"):
        check_leakage(job, sites, tmp_path / "out")
    assert not (tmp_path / "out/leakage.json").exists()
