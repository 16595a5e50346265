"""Column statistics, the scaling that follows from them, and the network."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from blindsum.leakage.table_task import TorchTable
from blindsum_common.tabular.network import forward, initial_tensors, input_width
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import row_statistics, statistics_shape
from support.clinic import COLUMNS, TARGETS, task_of

HOSTILE = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, -1, 0, 0.5, 1, 2, 3, 16, 100, 2.0**63]


def hostile_rows(count=2000):
    table = np.random.default_rng(0).choice(HOSTILE, (count, len(COLUMNS) + 1))
    return table[:, :-1], table[:, -1]


def ordinary_rows(count=5000):
    random = np.random.default_rng(0)
    numbers = random.normal([70, 80, 40_000], [8, 12, 9000], (count, 3))
    numbers[::5, 1] = np.nan
    values = np.column_stack([numbers, random.random(count) < 0.3, random.integers(3, size=count)])
    return values, (random.random(count) < 0.2).astype(float)


@pytest.mark.parametrize("kind", TARGETS)
def test_a_rows_statistics_are_bounded_and_its_own(kind):
    task, (values, target) = task_of(kind), hostile_rows()
    length, bound = statistics_shape(task)
    rows = row_statistics(task, values, target)
    assert rows.shape == (len(values), length)
    assert np.linalg.norm(rows, axis=1).max() == pytest.approx(bound)
    assert_array_equal(row_statistics(task, values[7:8], target[7:8]), rows[7:8])


def test_the_bound_holds_for_a_wide_table():
    task, (values, target) = task_of(), hostile_rows()
    columns = {f"{name}{i}": column for i in range(20) for name, column in task.columns.items()}
    task = task.model_copy(update={"columns": columns})
    rows = row_statistics(task, np.tile(values, 20), target)
    assert np.linalg.norm(rows, axis=1).max() == pytest.approx(statistics_shape(task)[1])


@pytest.mark.parametrize(("noise", "tolerance"), [(0.0, 1e-3), (5.0, 0.15)])
def test_the_total_centres_and_scales_the_columns(noise, tolerance):
    task, (values, target) = task_of(), ordinary_rows()
    total = row_statistics(task, values, target).sum(axis=0)
    total += np.random.default_rng(1).normal(0, noise, len(total))
    preprocessing = Preprocessing.from_statistics(task, total, noise)
    features = preprocessing.features(values)
    assert_allclose(features.mean(axis=0), 0, atol=tolerance)
    assert features[:, 0].std() == pytest.approx(features[:, 4].std(), rel=tolerance)
    assert 1 / (1 + np.exp(-preprocessing.output_centre[0])) == pytest.approx(
        target.mean(), abs=0.01
    )


@pytest.mark.parametrize("kind", TARGETS)
def test_features_are_bounded_whatever_the_total_and_the_row(kind):
    task, random = task_of(kind), np.random.default_rng(0)
    values, length = hostile_rows(200)[0], statistics_shape(task)[0]
    for size in [0.0, 1e-9, 1.0, 1e3, 1e12, 1e300]:
        for noise in [0.0, 1e-3, 10.0, 1e9]:
            for total in [None, *random.normal(0, size, (5, length))]:
                preprocessing = Preprocessing.from_statistics(task, total, noise)
                assert np.abs(preprocessing.features(values)).max() <= preprocessing.limit + 1e-5


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_the_network_is_the_same_with_and_without_torch(kind, model):
    task, random = task_of(kind, model), np.random.default_rng(0)
    tensors = {
        name: tensor + random.standard_normal(tensor.shape, np.float32)
        for name, tensor in initial_tensors(task, seed=0).items()
    }
    network = TorchTable(SimpleNamespace(task=task)).model()
    network.load_state_dict({name: torch.from_numpy(t) for name, t in tensors.items()})
    features = random.standard_normal((20, input_width(task)), np.float32)
    expected = network(torch.from_numpy(features)).detach().numpy()
    assert_allclose(forward(tensors, features), expected, atol=1e-4)
