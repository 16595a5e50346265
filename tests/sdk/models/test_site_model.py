"""`export --state-dict`, after a job with `keep_local` has ended."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from blindsum.jobs.results import write_results
from support.in_process import Federation
from support.site_commands import run
from support.studies import python_job

pytestmark = pytest.mark.slow

CODE = """
import torch
from torch import nn

import blindsum


class Mine(blindsum.Task):
    def model(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        model[2].weight = model[1].weight
        return model

    def data(self, path):
        return torch.utils.data.TensorDataset(torch.load(path))

    def loss(self, model, batch):
        return ((model(batch[0]) - batch[0]) ** 2).sum(dim=1)
"""
SETTINGS = """
[training]
algorithm = "fedavg"
rounds = 5
validation = 0
keep_local = ["1"]
[privacy]
unit = "none"
"""


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    sites = {name: folder / f"{name}.pt" for name in "abc"}
    for index, path in enumerate(sites.values()):
        torch.save(torch.arange(40.0).reshape(20, 2).sin() + index, path)
    federation = Federation(python_job(folder, CODE, SETTINGS), sites)
    federation.run()
    write_results(folder / "results", federation.files.items())
    edit(folder / "results/summary.json", submitter="lead")
    return folder / "results", federation.folders["a"].path


@pytest.fixture
def copies(ended, tmp_path):
    return [shutil.copytree(it, tmp_path / it.name) for it in ended]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def export(results, site, status=0):
    out = site.parent / "ours.safetensors"
    return run("export", results, "--site", site, "--state-dict", out, status=status), out


def kept(site, round):
    (path,) = site.glob(f"jobs/*/state/kept-{round}.safetensors")
    return path


def test_the_state_dict_has_shared_local_and_tied_tensors(copies):
    results, site = copies
    output, out = export(results, site)
    exec(CODE, names := {})
    model = names["Mine"]().model()
    model.load_state_dict(load_file(out))
    shared, local = load_file(results / "model/model.safetensors"), load_file(kept(site, 5))
    assert not shared["1.weight"].equal(local["local/1.weight"])
    assert model[1].weight.equal(local["local/1.weight"])
    assert model[1].bias.equal(local["local/1.bias"])
    assert model[0].weight.equal(shared["0.weight"])
    assert "outside the privacy guarantee" in output
    assert out.stat().st_mode & 0o077 == 0


def test_a_checkpoint_gets_the_local_tensors_of_its_own_round(copies):
    results, site = copies
    best = shutil.copy(results / "model/model.safetensors", results / "model/best.safetensors")
    edit(results / "summary.json", best_round=4)
    _, out = export(best, site)
    assert load_file(out)["1.bias"].equal(load_file(kept(site, 4))["local/1.bias"])
    edit(results / "summary.json", best_round=2)
    assert "before round 3" in export(best, site, 2)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": "running"}, "once it has ended"),
        ({"submitter": "the simulator"}, "simulation"),
        ({"sites": ["b", "c"]}, "took no part"),
        ({"id": "another-1"}, "no local tensors of another-1"),
    ],
)
def test_results_that_do_not_match_are_refused(copies, change, message):
    edit(copies[0] / "summary.json", **change)
    output, out = export(*copies, 2)
    assert message in output
    assert not out.exists()


def test_another_job_with_the_same_id_is_refused(copies):
    evidence = copies[0] / "evidence.json"
    edit(evidence, job=json.loads(evidence.read_text())["job"] | {"seed": 99})
    assert "is not the one of" in export(*copies, 2)[0]


def test_state_from_the_first_release_is_exported_unless_a_tensor_may_be_tied(copies):
    results, site = copies
    local = {name: it.clone() for name, it in load_file(kept(site, 5)).items()}
    save_file(local, kept(site, 5), {"format": "1", "optimizer": "{}"})
    assert "'2.weight' may be tied" in export(results, site, 2)[0]
    shared = {
        name: it.clone() for name, it in load_file(results / "model/model.safetensors").items()
    }
    save_file(shared | {"2.weight": torch.ones(2, 2)}, results / "model/model.safetensors")
    assert load_file(export(results, site)[1])["1.weight"].equal(local["local/1.weight"])
