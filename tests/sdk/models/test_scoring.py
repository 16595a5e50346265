"""`predict` and `evaluate`."""

import csv
import json
import re

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from sklearn import metrics

from blindsum.drafting import sample_rows
from blindsum.models.prediction import predict
from blindsum.models.scoring import evaluate
from blindsum_common.errors import InputError
from blindsum_common.results.summary import BEST_FILE, MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.tabular.network import initial_tensors
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import load_rows
from blindsum_common.tabular.statistics import row_statistics
from support.clinic import (
    COLUMNS,
    HEADER,
    ROWS,
    TARGETS,
    as_parquet,
    as_text,
    as_workbook,
    job_of,
    save,
)
from support.site_commands import run


def write_weights(path, task, seed):
    random = np.random.default_rng(seed)
    tensors = {
        name: random.standard_normal(tensor.shape, np.float32) / 3
        for name, tensor in initial_tensors(task, 0).items()
    }
    safetensors.numpy.save_file(tensors, path)


def study(folder, kind="binary", model="linear", **task):
    """A results folder with random weights, a table, and its rows."""
    job = job_of(kind, model)
    job = job_of(task=job.task.model_dump() | task)
    header, *cells = sample_rows(job, 300)
    cells[0][:5] = ["", "500", "?", "X", "2.0"]
    cells[1][3] = " f"
    table = save(folder, [header, *cells], "patients.csv")
    rows = load_rows(table, job.task)
    total = row_statistics(job.task, rows.values, rows.target).sum(axis=0)
    results = folder / "results"
    (results / "model").mkdir(parents=True)
    preprocessing = Preprocessing.from_statistics(job.task, total, 1.0)
    save(results, preprocessing.model_dump_json(), PREPROCESSING_FILE)
    write_weights(results / MODEL_FILE, job.task, 0)
    return results, table, rows


def predicted(results, table, **options):
    out = table.with_name("out") / "predictions.csv"
    predict(results, table, out, **options)
    with out.open(encoding="utf-8") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def numbers(columns):
    """The probabilities of a classifier, or else the predictions."""
    return np.array(list(columns.values())[1:] or [columns["prediction"]], float).T


def test_predictions_and_accuracy_follow_class_weights(tmp_path):
    columns = COLUMNS | {
        "income": {"min": -1000, "max": 200_000, "scale": "log"},
        "sex": {"categories": ["F1", "F*", "*"], "wildcards": True},
    }
    results, table, rows = study(tmp_path, columns=columns, class_weights={"poor": 3})
    found = predicted(results, table)
    is_poor = numbers(found)[:, 1] > 1 / 4
    assert is_poor.sum() > (numbers(found)[:, 1] > 1 / 2).sum()
    assert found["prediction"] == np.where(is_poor, "poor", "good").tolist()
    accuracy = evaluate(results, table).metrics["accuracy"]
    assert accuracy == pytest.approx((is_poor == rows.target).mean())


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_classifiers_scores_match_scikit_learn(tmp_path, kind):
    results, table, rows = study(tmp_path, kind)
    columns, found = predicted(results, table), evaluate(results, table)
    labels, chances = list(TARGETS[kind]["classes"]), numbers(columns)
    assert list(columns) == ["prediction", *(f"p_{label}" for label in labels)]
    assert columns["prediction"] == [labels[index] for index in chances.argmax(axis=1)]
    expected = {
        "loss": metrics.log_loss(rows.target, chances),
        "accuracy": metrics.accuracy_score(rows.target, chances.argmax(axis=1)),
    }
    if kind == "binary":
        expected["auc"] = metrics.roc_auc_score(rows.target, chances[:, 1])
        expected["brier"] = metrics.brier_score_loss(rows.target, chances[:, 1])
    assert {name: found.metrics[name] for name in expected} == pytest.approx(expected)
    assert [group.rows for group in found.calibration] == [30] * 10
    assert json.loads(json.dumps(found.as_json()))["rows"] == 300


def test_a_regressions_scores_match_scikit_learn(tmp_path):
    results, table, rows = study(tmp_path, "number")
    pair = rows.target, numbers(predicted(results, table))[:, 0]
    assert evaluate(results, table).metrics == pytest.approx(
        {
            "loss": metrics.mean_squared_error(*pair),
            "rmse": metrics.root_mean_squared_error(*pair),
            "mae": metrics.mean_absolute_error(*pair),
            "r2": metrics.r2_score(*pair),
        }
    )


def test_predictions_follow_the_rows_and_need_no_target(tmp_path):
    results, table, _ = study(tmp_path)
    header, *cells = (row[-2::-1] for row in csv.reader(table.read_text().splitlines()))
    backwards = save(tmp_path, [header, *reversed(cells)])
    assert_allclose(
        numbers(predicted(results, backwards))[::-1], numbers(predicted(results, table))
    )
    assert predicted(results, save(tmp_path, [header]))["prediction"] == []


FORMATS = {"csv": as_text, "xlsx": lambda rows: as_workbook(data=rows), "parquet": as_parquet}


@pytest.mark.parametrize("saved", FORMATS)
@pytest.mark.parametrize("kind", ["binary", "number"])
def test_each_line_stands_beside_its_row(tmp_path, saved, kind):
    results, _, _ = study(tmp_path, kind)
    empty, total = [None] * 8, ["Summe", 116, 80.5, 115_500, *[None] * 4]
    unknown, note = ["p4", *[None] * 7], ["Source: our ward", *[None] * 7]
    rows = [empty, *ROWS[:2], total, empty, empty, *ROWS[2:], unknown, empty, note]
    table = save(tmp_path, FORMATS[saved]([HEADER, *rows, empty, empty]), "saved")
    found = predicted(results, table, id="ID")
    clean = predicted(results, save(tmp_path, [HEADER, *ROWS, unknown]), id="id")
    assert clean["id"] == ["p1", "p2", "p1", "p3", "p4"]
    for name, (a, b, c, d, e) in clean.items():
        assert found[name] == ["", a, b, "", "", "", c, d, e, "", ""]
    assert predicted(results, table)["prediction"] == found["prediction"]


def test_units_repeated_headers_and_damaged_rows_have_no_score(tmp_path):
    results, _, _ = study(tmp_path)
    units, broken = ["", "years", "kg", "EUR"], [*ROWS[0][:7], "two\nlines"]
    rows = [["Export"], HEADER, units, broken, HEADER, [*ROWS[1], "one more"], *ROWS]
    found = predicted(results, save(tmp_path, rows), options=FormOptions(skip_bad_rows=True))
    assert [*map(bool, found["prediction"])] == [False, True, False, False, *[True] * 4]


@pytest.mark.parametrize(
    ("saved", "ids", "written"),
    [
        ("csv", ["007", "=1+1", "1.230", "NA"], ["007", "'=1+1", "1.230", "NA"]),
        ("xlsx", ["007", 12345678901, 1.234, "1.2340"], ["007", "12345678901", "1.234", "1.2340"]),
        ("parquet", [7.0, 12345678901.0, 1.234, None], ["7", "12345678901", "1.234", ""]),
    ],
)
def test_ids_are_copied_as_they_are_written(tmp_path, saved, ids, written):
    results, _, _ = study(tmp_path)
    rows = [HEADER, *([id, *row[1:]] for id, row in zip(ids, ROWS, strict=True))]
    table, out = save(tmp_path, FORMATS[saved](rows)), tmp_path / "scores.csv"
    run("predict", results, table, "--out", out, "--id", "id")
    assert [line.split(",")[0] for line in out.read_text().splitlines()] == ["id", *written]
    assert "no column 'key'" in run("predict", results, table, "--out", out, "--id=key", status=2)


def test_one_class_has_no_auc_and_rows_without_a_target_are_counted(tmp_path):
    results, table, rows = study(tmp_path)
    found = evaluate(results, save(tmp_path, table.read_text().replace(",home", ",?")))
    assert found.metrics["auc"] is None
    assert found.skipped == (rows.target == 0).sum()
    assert re.search(r"auc +undefined", "\n".join(found.lines()))


def test_a_file_of_weights_can_be_named(tmp_path):
    results, table, _ = study(tmp_path)
    write_weights(results / BEST_FILE, job_of().task, 1)
    final = predicted(results, table)
    assert predicted(results / MODEL_FILE, table) == predicted(results / "model", table) == final
    assert predicted(results / BEST_FILE, table) != final


def test_predict_does_not_overwrite_its_input(tmp_path):
    results, table, _ = study(tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        predict(results, table, table)


DAMAGE = {
    "Name the folder": lambda results: (results / MODEL_FILE).unlink(),
    "not a table model": lambda results: (results / PREPROCESSING_FILE).unlink(),
    "Fetch it again": lambda results: save(results, b"cut short", MODEL_FILE),
    "task is missing": lambda results: save(results, "{}", PREPROCESSING_FILE),
    "from the same job": lambda results: write_weights(
        results / MODEL_FILE, job_of(model="mlp").task, 0
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_says_why(tmp_path, message):
    results, table, _ = study(tmp_path)
    DAMAGE[message](results)
    with pytest.raises(InputError, match=message):
        evaluate(results, table)
