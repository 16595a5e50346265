"""What whole jobs compute, through masks."""

import asyncio
import json

import numpy as np
import pytest
import safetensors.torch
import torch

import blindsum
from blindsum.jobs.submission import Submission, preview
from blindsum.models import scoring
from blindsum_common.errors import StorageError
from blindsum_common.job.load import load_job
from blindsum_server.storage.job_folder import JobFolder
from support.in_process import Federation
from support.studies import VECTOR_TASK, python_job, table_study, vector_study, write_table
from support.sweeps import slow_except

NO_DP = {"privacy.unit": "none"}

REGRESSION = """
import torch
from torch import nn

import blindsum


class Mine(blindsum.Task):
    def model(self):
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def data(self, path):
        return torch.utils.data.TensorDataset(*torch.load(path))

    def loss(self, model, batch):
        x, y = batch
        return (model(x)[:, 0] - y) ** 2
"""
FEDAVG = """
[training]
algorithm = "fedavg"
local_steps = 5
batch_size = 500
learning_rate = 0.1
validation = 0
[privacy]
unit = "none"
"""


def regression_sites(folder, sizes=(50, 200, 500)):
    torch.manual_seed(0)
    sites = {}
    for index, n in enumerate(sizes):
        x = torch.randn(n, 2)
        y = x @ torch.tensor([2.0, -3.0]) + 0.1 * torch.randn(n)
        sites[f"s{index}"] = folder / f"{index}.pt"
        torch.save((x, y), sites[f"s{index}"])
    return sites


def with_model(body):
    start, end = REGRESSION.index("        model = nn.Linear"), REGRESSION.index("\n    def data")
    return f"{REGRESSION[:start]}        {body}\n{REGRESSION[end:]}"


def simulate(folder, code, overrides, sites=None, more=FEDAVG):
    job, sites = python_job(folder, code, more), sites or regression_sites(folder)
    summary = blindsum.simulate(job, sites, folder / "out", overrides=overrides, quiet=True)
    return summary, safetensors.torch.load_file(folder / "out/model/model.safetensors")


def rounds(folder):
    return [json.loads(line) for line in (folder / "out/rounds.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("count", "weights"), [(1, [1.354, -2.023]), (3, [1.935, -2.898]), (5, [1.995, -2.99])]
)
def test_the_worked_example_of_fedavg(tmp_path, count, weights):
    summary, model = simulate(tmp_path, REGRESSION, {"training.rounds": count})
    assert summary.protocol == "masking"
    assert model["weight"][0].tolist() == pytest.approx(weights, abs=6e-4)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", lambda w: torch.optim.SGD(w, 0.05)),
        ("momentum", lambda w: torch.optim.SGD(w, 0.05, momentum=0.9)),
        ("adam", lambda w: torch.optim.Adam(w, 0.05)),
    ],
)
def test_fedsgd_equals_pooled_training_in_torch(tmp_path, name, reference):
    overrides = {"training.server_optimizer": name, "training.server_learning_rate": 0.05}
    overrides |= NO_DP | {"training.rounds": 8, "training.validation": 0}
    sites = regression_sites(tmp_path)
    _, model = simulate(tmp_path, REGRESSION, overrides, sites, more="")

    x, y = map(torch.cat, zip(*map(torch.load, sites.values()), strict=True))
    weight = torch.zeros(2, requires_grad=True)
    optimiser = reference([weight])
    for _ in range(8):
        optimiser.zero_grad()
        ((x @ weight - y) ** 2).mean().backward()
        optimiser.step()
    assert model["weight"][0].tolist() == pytest.approx(weight.tolist(), abs=1e-5)


@pytest.mark.slow
def test_yogi_converges_and_differs_from_adam(tmp_path):
    def weights(name):
        overrides = {"training.server_optimizer": name, "training.server_learning_rate": 0.2}
        return simulate(tmp_path, REGRESSION, overrides | {"training.rounds": 80})[1]["weight"][0]

    yogi = weights("yogi")
    assert yogi.tolist() == pytest.approx([2, -3], abs=0.1)
    assert not torch.allclose(yogi, weights("adam"), atol=1e-4)


def test_max_weight_caps_the_largest_site(tmp_path):
    rows = {"a": [[1.0]] * 98, "b": [[0.0]], "c": [[0.0]]}
    federation = Federation(*vector_study(tmp_path, rows), NO_DP | {"aggregation.max_weight": 0.5})
    federation.run()
    assert federation.model["weight"].item() == pytest.approx(0.5)


def test_a_value_beyond_the_scale_widens_it_and_is_never_clipped(tmp_path):
    rows = {"a": [[3e12]], "b": [[0.0]], "c": [[0.0]]}
    federation = Federation(*vector_study(tmp_path, rows), NO_DP)
    federation.run()
    assert federation.model["weight"].item() == pytest.approx(1e12, rel=1e-6)


@pytest.mark.slow
def test_sampled_sites_keep_within_their_limit_of_rounds(tmp_path):
    rows = {f"s{index}": [[1.0]] for index in range(8)}
    overrides = {"privacy.unit": "site", "training.rounds": 12, "training.participation": 0.5}
    federation = Federation(*vector_study(tmp_path, rows), overrides)
    summary = federation.run()
    assert [record["sites"] for record in federation.rounds] == [4] * 12
    assert [len(federation.uploads(site)) for site in rows] == [6] * 8
    assert len({tuple(record["participants"]) for record in federation.rounds}) > 2
    assert summary.epsilon == pytest.approx(2.76, abs=0.01)  # Its spare round was not needed.


@pytest.mark.slow
def test_a_job_whose_sites_retire_ends_well_with_its_model(tmp_path):
    federation = Federation(
        *table_study(tmp_path), {"training.rounds": 10, "training.participation": 0.5}
    )
    summary = federation.run()
    assert (summary.state, summary.rounds, summary.metrics_round) == ("finished", 5, 5)
    assert "budget" in summary.detail
    assert federation.model


@pytest.mark.slow
def test_adaptive_clipping_finds_the_quantile(tmp_path):
    rows = {f"s{norm}": [[norm, 0.0]] for norm in (10, 20, 30, 40, 50)}
    overrides = {"privacy.unit": "site", "privacy.clip_quantile": 0.5, "training.rounds": 90}
    federation = Federation(
        *vector_study(tmp_path, rows), overrides | {"privacy.noise_multiplier": 0.02}
    )
    federation.run()
    assert federation.rounds[0]["clip"] == 1.0
    assert 24 < federation.rounds[-1]["clip"] < 36


def test_early_stopping_keeps_the_best_and_the_last(tmp_path):
    overrides = {"training.validation": 0.3, "training.evaluate_every": 1, "training.patience": 2}
    overrides |= {"training.rounds": 40, "training.server_optimizer": "momentum"}
    summary, last = simulate(tmp_path, REGRESSION, overrides)
    losses = [record["metrics"]["loss"] for record in rounds(tmp_path)]
    assert summary.best_round == 1 + np.argmin(losses) == summary.rounds - 2 < 30
    best = safetensors.torch.load_file(tmp_path / "out/model/best.safetensors")
    truth = torch.tensor([2.0, -3.0])
    assert (best["weight"] - truth).norm() < (last["weight"] - truth).norm()


BATCH_NORM = "return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))"


@pytest.mark.slow
def test_buffers_are_averaged_and_keep_their_types_under_fedadam(tmp_path):
    sites = regression_sites(tmp_path)
    for path in sites.values():
        x, y = torch.load(path)
        torch.save((x * 70, y), path)
    overrides = {"training.rounds": 20, "training.server_optimizer": "adam"}
    _, tensors = simulate(tmp_path, with_model(BATCH_NORM), overrides, sites)
    assert tensors["0.num_batches_tracked"].dtype == torch.int64
    assert tensors["0.num_batches_tracked"].item() == 100
    assert tensors["0.running_var"].tolist() == pytest.approx([4900, 4900], rel=0.15)
    torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)).load_state_dict(tensors)


def test_site_privacy_leaves_variances_non_negative(tmp_path):
    overrides = {"privacy.unit": "site", "training.rounds": 10, "privacy.epsilon": 0.5}
    _, tensors = simulate(tmp_path, with_model(BATCH_NORM), overrides)
    assert tensors["0.running_var"].min() >= 0
    assert tensors["0.num_batches_tracked"].item() == 0


def test_record_privacy_refuses_batch_norm_by_name_before_anything_starts(tmp_path):
    with pytest.raises(blindsum.InputError, match=r"(?s)BatchNorm1d.*GroupNorm"):
        simulate(tmp_path, with_model(BATCH_NORM), {"privacy.unit": "record"})


def test_local_tensors_never_travel(tmp_path):
    overrides = {"training.rounds": 3, "training.keep_local": ["0"], "training.validation": 0.2}
    summary, tensors = simulate(tmp_path, with_model(BATCH_NORM), overrides)
    assert tensors["0.weight"].tolist() == [1, 1]
    assert tensors["0.num_batches_tracked"].item() == 0
    assert summary.metrics["loss"] < 3


@pytest.mark.parametrize("dtype", slow_except(["bfloat16", "float16", "float64"], "bfloat16"))
def test_a_model_keeps_its_precision(tmp_path, dtype):
    code = with_model(f"return nn.Linear(2, 1, bias=False).to(torch.{dtype})")
    code = code.replace("model(x)", f"model(x.to(torch.{dtype}))")
    _, tensors = simulate(tmp_path, code, {"training.rounds": 6})
    assert tensors["weight"].dtype == getattr(torch, dtype)
    assert tensors["weight"][0].tolist() == pytest.approx([2, -3], abs=0.06)


@pytest.mark.parametrize("unit", slow_except(["none", "record", "site"], "record"))
def test_frozen_tensors_travel_once_and_tied_ones_stay_tied(tmp_path, unit):
    body = """a, b, wide = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 50_000)
        b.weight = a.weight
        return nn.Sequential(a, b, wide.requires_grad_(False))"""
    given = {"2.weight": torch.randn(50_000, 2) / 2}
    safetensors.torch.save_file(given, tmp_path / "start.safetensors")
    overrides = {"task.weights": "start.safetensors", "privacy.unit": unit, "training.rounds": 2}
    overrides |= {"training.local_steps": 1, "training.batch_size": 8}
    _, tensors = simulate(tmp_path, with_model(body), overrides)
    assert torch.equal(tensors["2.weight"], given["2.weight"])
    assert torch.equal(tensors["0.weight"], tensors["1.weight"])
    first, second = rounds(tmp_path)
    assert first["bytes_down"] > 3 * 600_000
    assert max(second["bytes_down"], second["bytes_up"], first["bytes_up"]) < 10_000


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ('raise ValueError("Jane Doe")', "task"),
        pytest.param('raise MemoryError("Jane Doe")', "memory", marks=pytest.mark.slow),
        pytest.param('y = y * float("nan")', "not finite", marks=pytest.mark.slow),
    ],
)
def test_a_failing_task_fails_at_its_site_alone(tmp_path, fault, kind):
    code = REGRESSION.replace(
        "x, y = batch", f"x, y = batch\n        if len(x) == 77:\n            {fault}"
    )
    sites = regression_sites(tmp_path, (50, 200, 500, 77))
    federation = Federation(python_job(tmp_path, code, FEDAVG), sites, {"training.rounds": 12})
    summary = federation.run()
    assert (summary.state, summary.sites) == ("finished", ["s0", "s1", "s2"])
    assert summary.refusals["s3"].startswith(f"{kind}: ")
    assert federation.model["weight"][0] == pytest.approx([2, -3], abs=0.02)
    assert "Jane Doe" not in str(federation.received["s3"])
    if "raise" in fault:
        assert "Traceback" in federation.log("s3")
        assert "Jane Doe" in federation.log("s3")


@pytest.mark.parametrize(
    ("overrides", "epsilon", "warns"),
    [({"privacy.sample_rate": 0.0231}, "3.00", False), ({"privacy.unit": "site"}, "302.8", True)],
)
def test_a_noise_multipliers_epsilon_is_shown_first(tmp_path, overrides, epsilon, warns):
    given = {"privacy.noise_multiplier": 1.1, "training.rounds": 500}
    job = load_job(table_study(tmp_path)[0], given | overrides)
    lines, warnings = preview(Submission.build(job, tmp_path))
    assert f"Training alone: epsilon {epsilon}," in lines[-1 - warns]
    assert any("means little" in warning for warning in warnings) == warns


@pytest.mark.parametrize(
    "overrides",
    slow_except(
        [
            {},
            {"task.model": "mlp"},
            {"privacy.person": "patient"},
            {"training.algorithm": "fedprox", "training.rounds": 3},
            NO_DP,
        ],
        {},
    ),
)
def test_a_table_model_learns_and_its_private_metrics_are_near_the_truth(tmp_path, overrides):
    job, sites = table_study(tmp_path, rows=2000)
    overrides = {"training.rounds": 60} | overrides
    summary = blindsum.simulate(job, sites, tmp_path / "out", overrides=overrides, quiet=True)
    truth = scoring.evaluate(tmp_path / "out", write_table(tmp_path / "t.csv", 4000, 99))
    assert truth.metrics["auc"] > 0.93
    for name in ("auc", "accuracy"):
        low, high = summary.metrics_interval[name]
        assert low <= summary.metrics[name] <= high < low + 0.08
        assert summary.metrics[name] == pytest.approx(truth.metrics[name], abs=1.5 * (high - low))


def test_simulate_works_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        return blindsum.simulate(*table_study(tmp_path), tmp_path / "out", quiet=True)

    assert asyncio.run(cell()).rounds == 4


def test_a_job_that_is_cancelled_while_its_round_cannot_be_saved_stays_cancelled(
    tmp_path, monkeypatch
):
    federation, failed = Federation(*table_study(tmp_path), {"training.rounds": 50}), []
    save = JobFolder.save

    def full(folder, index, rounds, *more):
        if rounds == 2:
            failed.append(True)
            raise StorageError("full")
        return save(folder, index, rounds, *more)

    async def scenario():
        async with federation.running(), asyncio.timeout(60):
            job_id = await federation.submit()
            while not failed:
                await asyncio.sleep(0.01)
            await asyncio.wait_for(federation.coordinator.cancel(job_id, "lead"), 1.5)
            return federation.coordinator.summary(job_id)

    monkeypatch.setattr(JobFolder, "save", full)
    summary = asyncio.run(scenario())
    assert (summary.state, summary.rounds) == ("cancelled", 1)


def test_under_site_privacy_a_slow_site_goes_by_its_declared_speed(tmp_path):
    local = {"algorithm": "fedprox", "mu": 0, "local_steps": 5, "batch_size": 1, "round_seconds": 2}
    overrides = {f"training.{key}": value for key, value in local.items()}
    overrides |= {"privacy.unit": "site", "privacy.noise_multiplier": 0.01, "privacy.clip": 1}
    federation = Federation(*vector_study(tmp_path, {name: [[1.0]] for name in "abc"}), overrides)
    with federation.folders["a"].policy.open("a") as policy:
        policy.write("examples_per_second = 1.0")
    federation.run()
    assert federation.model["weight"][0, 0] == pytest.approx(0.1 * (2 + 5 + 5) / 3, abs=0.03)


# Four buffers, whose change doubles in each round, and which would outgrow 16 one after another.
GROWING = VECTOR_TASK.replace(
    "        return model\n",
    """\
        for n in range(4):
            model.register_buffer(f"b{n}", torch.tensor([2.0**-n / 3, 1e-3]))
        return model

    def train(self, model, batches, optimizer):
        for buffer in model.buffers():
            buffer[0] *= 2
""",
)


def test_buffers_that_grow_steadily_cost_no_repeated_round_and_stay_exact(tmp_path):
    study = vector_study(tmp_path, {key: [[1.0]] for key in "abc"})
    (tmp_path / "task.py").write_text(GROWING)
    federation = Federation(*study, NO_DP | {"training.algorithm": "fedavg", "training.rounds": 12})
    federation.run()
    assert len(federation.uploads("a")) == 12
    for n in range(4):
        assert federation.model[f"b{n}"] == pytest.approx([2 ** (12 - n) / 3, 1e-3], rel=1e-6)
