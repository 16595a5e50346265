"""Backpropagation in NumPy, against torch's autograd on the same loss."""

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from blindsum.leakage.table_task import EncodedRows, TorchTable
from blindsum_common.job.spec import Job
from blindsum_common.privacy.query import Batch, Outer
from blindsum_common.tabular.model import TableModel
from blindsum_common.tabular.network import table_manifest
from blindsum_common.tabular.statistics import row_statistics
from support.clinic import COLUMNS, TARGETS

ROWS = 60
MODELS = {
    "linear": {"model": "linear"},
    "one hidden layer": {"model": "mlp", "hidden": [7]},
    "two hidden layers": {"model": "mlp", "hidden": [7, 5]},
}
CLIPPED = {"unit": "record", "clip": 0.3}
CASES = {
    "two classes": ("binary", CLIPPED),
    "three classes": ("multiclass", CLIPPED),
    "a number": ("number", {"unit": "none"}),
    "a clipped number": ("number", CLIPPED),
}


def random_rows(task, random):
    values = np.column_stack(
        [
            random.integers(len(it.categories), size=ROWS)
            if it.categories
            else random.uniform(*it.bounds, ROWS)
            for it in task.columns.values()
        ]
    )
    values[random.random(values.shape) < 0.15] = np.nan
    if task.classes is None:
        target = random.uniform(*task.outcome.bounds, ROWS)
    else:  # Of unequal shares, so that the prior counts.
        target = np.floor(random.random(ROWS) ** 2 * len(task.classes))
    return Batch(values, target, np.zeros((ROWS, len(task.columns) + 1), bool))


def written_out(block):
    return np.einsum("ni,nj->nij", *block).reshape(ROWS, -1) if isinstance(block, Outer) else block


def by_autograd(table, tensors, rows):
    task = TorchTable(table)
    model = task.model()
    model.load_state_dict({name: torch.from_numpy(it) for name, it in tensors.items()})
    examples, found = EncodedRows(table, rows.values, rows.target), []
    for index in range(len(examples)):
        loss = task.loss(model, default_collate([examples[index]])).sum()
        parts = torch.autograd.grad(loss, [*model.parameters()])
        found.append(torch.cat([part.flatten() for part in parts]).numpy())
    return np.stack(found)


# Large weights put predictions beyond the target's bounds, and errors beyond the clip.
@pytest.mark.parametrize("spread", [0.2, 2.0])
@pytest.mark.parametrize("noise", [0.01, 3.0])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", MODELS)
def test_each_rows_descent_is_minus_its_gradient(model, case, noise, spread):
    kind, privacy = CASES[case]
    task = {"target": "outcome", "columns": COLUMNS} | TARGETS[kind] | MODELS[model]
    job = Job.model_validate({"name": "j", "dataset": "d", "task": task, "privacy": privacy})
    random = np.random.default_rng(0)
    rows = random_rows(job.task, random)
    table = TableModel(job.task, job, row_statistics(job.task, *rows).sum(axis=0), noise)
    assert table.clip == privacy.get("clip")
    tensors = {
        info.name: random.normal(0, spread, info.shape).astype(np.float32)
        for info in table_manifest(job.task).tensors
    }

    found = np.hstack([*map(written_out, table.descent(tensors, rows))])
    expected = -by_autograd(table, tensors, rows)
    assert expected[:, 0].any()
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max())
