"""Class weights, logarithmic scales and categories by prefix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import root
from sklearn.linear_model import LogisticRegression

from blindsum_common.errors import InputError
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.privacy.query import Batch, Outer
from blindsum_common.settings.columns import Column
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.histograms import bin_edges, table_bins
from blindsum_common.tabular.model import TableModel
from blindsum_common.tabular.network import forward, initial_tensors
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.statistics import row_statistics, statistics_shape

AMOUNT = {"min": -1e4, "max": 1e6, "scale": "log"}


def job_with(column=None, **task):
    task = {
        "target": "y",
        "classes": [0, 1],
        "columns": {"x": column or {"min": -5, "max": 5}},
    } | task
    return validate(Job, {"name": "n", "dataset": "d", "task": task}, "The job")


def rare_outcome(rows=20_000):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 1))
    y = 1.0 * (random.random(rows) < 1 / (1 + np.exp(3.5 - 1.2 * x[:, 0])))
    return Batch(x, y, np.zeros((rows, 2), bool))


def model_of(job, rows, noise=0.0):
    return TableModel(job.task, job, row_statistics(job.task, *rows).sum(axis=0), noise)


def gradients(model, tensors, rows):
    blocks = [
        np.einsum("ni,nj->nij", it.left, it.right) if isinstance(it, Outer) else it
        for it in model.descent(tensors, rows)
    ]
    return np.hstack([block.reshape(len(block), -1) for block in blocks])


@pytest.mark.parametrize("weights", ["balanced", {"1": 10}])
def test_clipped_training_with_weights_is_calibrated_and_predicts_by_them(weights):
    job, rows = job_with(class_weights=weights), rare_outcome()
    model = model_of(job, rows, noise=100.0)

    def tensors(point):
        return {"0.weight": np.array([[point[0], 0.0]]), "0.bias": point[1:]}

    def clipped_mean(point):
        each = gradients(model, tensors(point), rows)
        each /= np.maximum(np.linalg.norm(each, axis=1, keepdims=True) / job.privacy.clip, 1)
        return each.mean(axis=0)[[0, 2]]

    fitted, scaling = tensors(root(clipped_mean, [0.1, 0.1]).x), model.preprocessing
    logs = scaling.log_probabilities(forward(fitted, scaling.features(rows.values)))
    plain = LogisticRegression(C=1e6).fit(rows.values, rows.target)
    assert np.abs(np.exp(logs) - plain.predict_proba(rows.values)).mean() < 0.003

    theirs = weights if weights == "balanced" else {0: 1, 1: 10}
    weighted = LogisticRegression(C=1e6, class_weight=theirs).fit(rows.values, rows.target)
    predicted = scaling.predicted_classes(logs)
    assert (predicted == weighted.predict(rows.values)).mean() > 0.98
    scores = model.scores(fitted, rows)
    assert_array_equal(scores["correct"], predicted == rows.target)
    assert_allclose(scores["loss"], -logs[np.arange(len(logs)), rows.target.astype(int)])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2]])
def test_the_torch_twin_has_the_weighted_gradient(classes):
    import torch

    from blindsum.leakage.table_task import EncodedRows, TorchTable

    job = job_with(AMOUNT, classes=classes, class_weights={"1": 7}, model="mlp")
    rows = Batch(np.array([[-30.0], [5e4]]), np.array([0.0, 1.0]), np.zeros((2, 2), bool))
    model, tensors = model_of(job, rows), initial_tensors(job.task, 0)
    network = (twin := TorchTable(model)).model()
    network.load_state_dict({name: torch.from_numpy(it) for name, it in tensors.items()})
    for index, ours in enumerate(gradients(model, tensors, rows)):
        batch = tuple(it[None] for it in EncodedRows(model, rows.values, rows.target)[index])
        theirs = torch.autograd.grad(twin.loss(network, batch).sum(), [*network.parameters()])
        assert_allclose(-ours, torch.cat([it.ravel() for it in theirs]), atol=1e-6)


def test_a_class_that_nobody_has_leaves_the_others_balanced():
    rows = rare_outcome()
    model = model_of(job_with(classes=[0, 1, 2], class_weights="balanced"), rows)
    share = rows.target.mean()
    assert model.preprocessing.class_weights == pytest.approx([share / (1 - share), 1, 1])


def test_weights_change_no_budget_share_or_clip():
    plain, weighted = job_with(), job_with(class_weights="balanced")
    assert plain.privacy == weighted.privacy
    shares = [[it.budget_share for it in queries_of(job).values()] for job in (plain, weighted)]
    assert shares[0] == shares[1]


def test_a_log_column_is_a_plain_column_of_signed_logarithms():
    amounts = np.array([-1e9, -250, 0, 0.5, 3e3, 1e6, 1e300, np.nan])[:, None]
    logs = np.sign(amounts) * np.log(1 + np.abs(amounts))
    plain = {"min": -float(np.log(1e4 + 1)), "max": float(np.log(1e6 + 1))}
    found = []
    for column, values in (AMOUNT, amounts), (plain, logs):
        task = job_with(column).task
        statistics = row_statistics(task, values, np.zeros(len(values)))
        assert np.linalg.norm(statistics, axis=1).max() <= statistics_shape(task)[1] + 1e-9
        features = Preprocessing.from_statistics(task, statistics.sum(axis=0), 0).features(values)
        found.append(np.column_stack([statistics, features, table_bins(task.columns["x"], values)]))
    assert_allclose(*found, atol=1e-6)
    edges = bin_edges(column := Column(**AMOUNT))
    assert_allclose(edges[[0, -1]], column.bounds)
    assert table_bins(column, edges[:-1] + 0.01).tolist() == [*range(8)]


def test_a_code_takes_its_exact_category_or_else_its_longest_prefix():
    categories = ["E11.9", "e1*", "E*", "03*", "N*", 38]
    cells = {"E11.9": 0, " e11.8 ": 1, "E1": 1, "E2": 2, "039": 3, "38.0": 5, "N18": 4}
    cells |= dict.fromkeys(["39", "NA", "", "E99", "F1"], np.nan)
    reader = ColumnReader(Column(categories=categories, wildcards=True, missing=["E99"]), ".")
    assert_array_equal(reader.read([*cells])[0], [*cells.values()])
    assert reader.fit().unknown_examples == ("39", "F1")

    reader = ColumnReader(Column(categories=categories), ".")
    assert_array_equal(reader.read(["E2", "E*"])[0], [np.nan, 2])


def test_a_job_without_the_new_keys_is_written_without_them():
    job = job_with()
    for it in job, Preprocessing.from_statistics(job.task, None, 0):
        for key in ('"class_weights"', '"start"', '"wildcards"', '"scale":null'):
            assert key not in it.model_dump_json()
    job = job_with(AMOUNT, class_weights={"1": 2})
    assert Job.model_validate_json(job.model_dump_json()).task == job.task


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_weights": "equal"}, 'should be "balanced"'),
        ({"class_weights": {"2": 3}}, "'2', which is no class; use '0', '1'"),
        ({"class_weights": {"1": 3, "1.0": 2}}, "twice"),
        ({"class_weights": {"1": 0}}, "from 0.001 to 1,000"),
        ({"class_weights": "balanced", "classes": None, "min": 0, "max": 1}, "needs classes"),
        ({"column": {"categories": [1], "scale": "log"}}, "scale is for a number"),
        ({"column": {"categories": ["E1"], "wildcards": True}}, "ends in"),
        ({"start": {"job": "a"}}, "task.start.*text"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        job_with(**settings)
