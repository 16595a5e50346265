"""Each piecewise pass against the plain arithmetic on a whole vector."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blindsum_client.executors.interface import WorkError
from blindsum_client.privacy import gate
from blindsum_client.privacy.noise import NoiseBuffer
from blindsum_common.arrays import STRIDE, all_finite
from blindsum_common.secagg import fixed_point
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.aggregation.spools import Spools
from support.in_memory_sum import Consortium, make_study
from support.in_process import Federation
from support.real import RealFederation
from support.studies import vector_study

LONG = 3 * STRIDE + 17


def test_the_gate_in_pieces_clips_noises_and_rounds_as_in_one_go():
    random, plan = np.random.default_rng(0), Plan(bits=32)
    plan.segments.add(length=LONG, noise=0.5, step=2.0**-8)
    plan.segments.add(length=3, noise=7.0, step=2.0)
    vector, normals = random.normal(size=(2, LONG + 3))
    left = iter(normals)
    noise = SimpleNamespace(
        take=lambda count, deviation: deviation * np.fromiter(left, float, count)
    )
    factor = 10 / np.linalg.norm(vector[:LONG])
    segments = [gate.Clipped(vector[:LONG], factor, 10), gate.Clipped(vector[LONG:])]
    total = np.concatenate([*fixed_point.chunks(gate._noised(plan, segments, noise, 1), 5000)])

    def each(first, second):
        return np.repeat([first, second], [LONG, 3])

    steps = each(2.0**-8, 2.0)
    points = np.rint((vector * each(factor, 1) + normals * each(0.5, 7.0)) / steps)
    assert np.array_equal(total.view(np.int32), points)
    for wanted in (slice(0, 5), slice(LONG - 2, LONG + 1), slice(LONG + 1, LONG + 3)):
        assert np.array_equal(fixed_point.reals(total, plan, wanted), (points * steps)[wanted])


def test_an_update_that_grows_after_it_was_measured_is_stopped_within_its_bound():
    vector = np.full(LONG, LONG**-0.5)
    pieces = gate.Clipped(vector, 1.0, 1.0).pieces()
    sent = [next(pieces)]
    vector *= 1.3
    with pytest.raises(WorkError, match="changed"):
        sent.extend(pieces)
    assert np.linalg.norm(np.concatenate(sent)) <= 1


def test_noise_drawn_ahead_is_gaussian_and_never_handed_out_twice():
    stock, taken = NoiseBuffer(), []
    for ahead, waits in [(LONG, True), (2 * LONG, False), (10, True), (LONG, False), (LONG, True)]:
        drawing = threading.Thread(target=stock.draw_ahead, args=[ahead])
        drawing.start()
        drawing.join(None if waits else 0)
        taken += [stock.take(count, 2.0) for count in (STRIDE, 5, STRIDE, STRIDE + 100)]
        drawing.join()
    values = np.concatenate(taken)
    assert len(np.unique(values)) == len(values)
    assert values.std() == pytest.approx(2, rel=0.01)
    assert (abs(values) > 4).mean() == pytest.approx(0.0455, rel=0.05)


@pytest.mark.parametrize("value", [0.0, 1e200, np.inf, -np.inf, np.nan])
def test_finiteness_in_one_pass(value):
    assert all_finite(np.array([1.0, value, -value])) == np.isfinite(value)


def test_adam_and_averaging_in_pieces_equal_torch_on_the_whole_model(tmp_path):
    rows = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 1, LONG)), strict=True))
    settings = {
        "rounds": 4,
        "server_optimizer": "adam",
        "server_learning_rate": 0.1,
        "average": 0.5,
    }
    overrides = {f"training.{key}": value for key, value in settings.items()}
    federation = Federation(*vector_study(tmp_path, rows), overrides | {"privacy.unit": "none"})
    assert federation.run().state == "finished"
    mean = torch.tensor(np.mean([*rows.values()], axis=0))
    weights, history = torch.zeros_like(mean, requires_grad=True), []
    optimizer = torch.optim.Adam([weights], 0.1)
    for _ in range(4):
        weights.grad = -mean
        optimizer.step()
        history.append(weights.detach().clone())
    clear = mean.abs().numpy() > 1e-3  # Adam magnifies the ring's rounding of the rest.
    expected = (sum(history[2:]) / 2).numpy()
    np.testing.assert_allclose(federation.model["weight"][clear], expected[clear], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--help"], ["job", "status", "some-job", "--as", "lead"]])
def test_quick_commands_import_neither_torch_nor_the_accountant(tmp_path, words):
    RealFederation(tmp_path).enrol("lead", "analyst")
    command = [sys.executable, "-X", "importtime", "-m", "blindsum", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Usage" in done.stdout or "Cannot reach the coordinator" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "dp_accounting", "scipy", "sqlalchemy"}


def test_a_reused_spool_takes_back_only_what_this_sum_wrote(tmp_path):
    consortium, spools, per_chunk = Consortium(make_study(5 * STRIDE), 4), Spools(tmp_path), STRIDE
    for leaves in ({}, {"s1": "upload"}):
        run = consortium.begin(leaves=leaves, chunk=per_chunk)
        run.aggregator._uploads._spool = lambda: spools.take(20 * STRIDE)
        assert run.run().aggregator.total.tolist() == run.plain_sum(run.aggregator.survivors)
        assert len(spools._idle) == 4
    spools.close()
