"""`export --onnx`: ONNX Runtime against `predict`, on awkward values."""

import csv
import datetime as dt
import json
import random

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper

from blindsum.models.fitted import load_model
from blindsum.models.onnx_export.graph import NUMBER, TRUTH
from blindsum.models.onnx_export.inputs import Inputs
from blindsum.models.prediction import predict
from blindsum_common.algorithms.survival.risk import RISK_FILE, RiskModel
from blindsum_common.settings.columns import Column, PlainSchema
from blindsum_common.settings.data import Data, with_data
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import load_rows
from support.serving import random_results, serve, write_job
from support.site_commands import run

POINT = FormOptions(decimal="point")
ANY = {"min": -1e30, "max": 1e30}
COLUMNS = {
    "age": {"min": 16, "max": 100, "missing": [999, "-1"]},
    "income": {"min": -1000, "max": 200_000, "scale": "log"},
    "stage": {"categories": [0, 1, 2.5, -3, 2**60 + 1], "missing": [9, "not done"]},
    "place": {"categories": {"home": ["Care Home", "Straße"], "away": ["Zürich", "none", "a.b"]}},
    "smokes": {"categories": [False, True]},
    "code": {"categories": ["E11", "E1*", "E11.9*", "0*", "x y*", "*"], "wildcards": True},
}
CELLS = {
    "age": ["", "15", "16", "64.5", "100", "1e200", "999", "9.99e2", "-1", "inf", "-inf"],
    "income": ["", "0", "1e-20", "-5000", "-3.5", "12500", "1e9"],
    "stage": [
        *["", "0", "-0.0", "1", " 1.0", "01", "+1.", "TRUE", "false", "2.50", "-3", "3", "25"],
        *["9", "09.0", "NOT  done", "NA", "?", "x", "<1", "1-2", str(2**60 + 1), str(2**60)],
    ],
    "place": [
        *["care home", " CARE \t HOME\xa0", "carehome", "Straße", "STRASSE", "ZÜRICH", "Genève"],
        *["None", "null", "a.b", "axb", "東京", "O'Neil", "'t Zand", "12", "$1", ""],
    ],
    "smokes": ["True", "false", "1", "0.0", "yes", ""],
    "code": ["e11", "E11.", "e11.90", " E10", "E2", "007", "7", "X  Yz", "xy", "n/a", "", "é"],
}
DAYS = [str(dt.date(1896, 1, 1) + dt.timedelta(days)) for days in range(0, 76_000, 293)]
DAYS += ["2020-02-29", "2020-01-31", "2021-01-03", "2018-12-31", "0001-01-01", "9999-12-31"]
SOURCES = {
    "a": ["", "0", "1", "-1", "2.5", "-2.5", "7", "1000", "0.001", "8", "1e200", "1e-200", "0.15"],
    "b": ["", "0", "2", "-3", "0.5", "7", "1e99"],
    "age": CELLS["age"],
    "stage": [it for it in CELLS["stage"] if it not in ("<1", "NOT  done")],
    "icd": [
        *["I63.9", " i63", "I6", "I70", "V45", "250.01", "250", "0250", "428", "1.5", "a b c"],
        *["None", "NA", "", "Zürich", "é", "true", "x" * 45],
    ],
    "other": ["I63", "250.0", "", "none", "Genève", "1", "y" * 45],
    "born": [*DAYS, *["", "2021-02-29", "unknown"] * 3],
    "seen": [*DAYS, *["", "2020-01-31 23:59:00", "2020-03-01T00:00:00Z"] * 20],
}
DATE_UNITS = "day", "week", "month", "quarter", "year"
NUMBERS = [
    *(f"a {sign} b" for sign in ("+", "-", "*", "/", "%", "<", "<=", ">", ">=", "=", "<>")),
    *(f"{name}(a)" for name in ("ABS", "LN", "EXP", "SQRT", "FLOOR", "CEIL", "ROUND", "-", "NOT")),
    *(f"{name}(a, b)" for name in ("POWER", "LEAST", "GREATEST", "COALESCE", "NULLIF")),
    *["FLOOR(LOG10(a))", "CEIL(LOG2(a))", "ROUND(a, 1)", "ROUND(a, -1)", "a AND b", "a OR b", "3"],
    *["a IS NULL", "a IS TRUE", "a IS FALSE", "a IN (1, '7', NULL)", "age NOT IN (15, 999)"],
    *["age * 2", "age = a * 16", "CASE WHEN a > 1 THEN b WHEN a < 0 THEN age END", "stage + 1"],
    *["stage = 'x'", "stage IS NULL", "stage = '1'", f"stage = {2**60}", "stage = age - 15"],
]
TEXTS = [
    *["icd LIKE 'I6_%'", "icd LIKE '2_0'", "icd IN ('v45', 'none', 428, 'É')", "icd <> 250"],
    *["icd <> '250'", "LEFT(icd, 3) BETWEEN 'I60' AND 'I69'", "icd >= 'i63'", "icd = other"],
    *["LEFT(icd, 3) BETWEEN 390 AND 459", "SUBSTR(icd, 2, 4)", "SUBSTR(icd, 2, 3) = 'b'"],
    *["COALESCE(icd, other) = 'i63'", "LEFT(icd, 3) = LEFT(other, 3) AND icd < 'x'"],
    *["LEFT(SUBSTR(icd, 3), 1) = 'b'", "icd IS NULL", "age LIKE '1%'"],
]
DATES = [
    *(f"DATE_PART('{part}', born)" for part in (*DATE_UNITS, "doy", "dow", "isodow")),
    *(f"DATE_DIFF('{unit}', born, seen)" for unit in DATE_UNITS),
    *(f"TIMESTAMPDIFF({unit}, born, seen)" for unit in DATE_UNITS),
    *(f"(seen + INTERVAL 13 {unit}) - DATE '2000-01-01'" for unit in DATE_UNITS),
    *["seen = '2020-01-31'", "born + 30 < seen", "YEAR(GREATEST(born, seen))"],
]


def table_of(folder, cells, count=400):
    """A CSV file in which every listed cell occurs, and its rows."""
    draw = random.Random(0)
    columns = {
        name: draw.sample((listed * count)[: max(count, len(listed))], count)
        for name, listed in cells.items()
    }
    rows = [{"id": f"p{at}"} | {k: it[at] for k, it in columns.items()} for at in range(count)]
    with (folder / "table.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder / "table.csv", rows


def exported(results, *words):
    output = run("export", results, "--onnx", path := results.parent / "model.onnx", *words)
    onnx.checker.check_model(path, full_check=True)
    return path, output


def predicted(results, table, **keys):
    predict(results, table, out := table.with_name("out.csv"), POINT, **keys)
    with out.open(encoding="utf-8") as file:
        return np.array([*csv.reader(file)][1:])


def columns_in_onnx(schema, rows):
    """The model's columns as the graph computes them, and which rows are readable."""
    inputs = Inputs(schema)
    values = inputs.graph.side_by_side([it.as_column() for it in inputs.columns])
    infos = [helper.make_tensor_value_info(*it, None) for it in (("v", NUMBER), ("r", TRUTH))]
    model = inputs.graph.model([*zip([values, inputs.readable], infos, strict=True)])
    return serve(model.SerializeToString(), rows).values()


def schema_of(columns, **derive):
    return with_data(
        PlainSchema({k: Column(**it) for k, it in columns.items()}), Data(derive=derive)
    )


def assert_same_columns(folder, schema, cells):
    table, rows = table_of(folder, cells)
    expected = load_rows(table, schema, options=POINT).values
    found, readable = columns_in_onnx(schema, rows)
    assert [row for row, it in zip(rows, readable, strict=True) if not it] == []
    for place, name in enumerate(schema.columns):
        label = getattr(schema, "data", Data()).derive.get(name, name)
        assert_allclose(found[:, place], expected[:, place], rtol=1e-12, err_msg=label)


@pytest.mark.parametrize(
    "task",
    [
        {"class_weights": {"ill": 4}},
        {"classes": [3, 1, 2], "model": "mlp", "hidden": [8, 4], "class_weights": {"1": 2}},
        {"min": -3, "max": 5, "model": "mlp"},
    ],
)
def test_onnx_runtime_gives_the_numbers_of_predict(tmp_path, task):
    data = {"where": "age >= 20 AND ward = 'a'", "derive": {"decades": "FLOOR(age / 10)"}}
    columns = COLUMNS | {"decades": {"categories": [1, 6], "missing": [10]}}
    results = random_results(tmp_path / "results", columns, data, **task)
    table, rows = table_of(tmp_path, CELLS | {"ward": ["A", "b", ""]})
    path, _ = exported(results)
    found, expected = serve(path, rows), predicted(results, table)
    assert found["readable"].all()
    inside = load_model(results).in_cohort(table, form={"decimal": "point"})
    assert found["in_cohort"].tolist() == inside.tolist()
    assert 0 < inside.sum() < len(rows)
    if "min" in task:
        assert_allclose(found["prediction"], expected[:, 0].astype(float), atol=1e-6)
    else:
        assert_allclose(found["probabilities"], expected[:, 1:].astype(float), atol=1e-6)
        assert found["prediction"].tolist() == expected[:, 0].tolist()
    for some in rows[:1], []:
        assert {len(it) for it in serve(path, some).values()} == {len(some)}


@pytest.mark.slow
@pytest.mark.parametrize("expressions", [NUMBERS, TEXTS, DATES, ["seen - born", "a - b"]])
def test_derived_numbers_are_those_of_the_reader(tmp_path, expressions):
    derive = {f"d{place}": text for place, text in enumerate(expressions)}
    columns = dict.fromkeys(derive, ANY) | {name: COLUMNS[name] for name in ("age", "stage")}
    assert_same_columns(tmp_path, schema_of(columns, **derive), SOURCES)


def test_derived_categories_and_long_lists_are_those_of_the_reader(tmp_path):
    columns = {
        "head": {"categories": ["i63", 250, "a b"], "missing": ["v45"]},
        "band": {"categories": {"low": ["low", 0], "high": ["High"]}},
        "many": {"categories": [f"c{it}" for it in range(600)]},
    }
    band = "CASE WHEN head IS NULL THEN 'LOW' WHEN a > 2 THEN 'high' WHEN a < 0 THEN 'x' ELSE a END"
    cells = SOURCES | {"many": [f"C{it}" for it in range(250, 650)]}
    assert_same_columns(tmp_path, schema_of(columns, head="LEFT(icd, 3)", band=band), cells)


@pytest.mark.parametrize(
    ("column", "expression", "cells"),
    [
        (
            COLUMNS["stage"],
            None,
            ["1e0", "$1", "(3)", "'1", '="1"', "\uff11", "1.0000000000000001"],
        ),
        (COLUMNS["place"], None, ["Zu\u0308rich", "\ufeffnone", "\uff41.b"]),
        (ANY, "x > 3 OR x = 'none'", ["<5", "90+", "over 89", "1,200", "12%", "\u22121"]),
        (ANY, "YEAR(x)", ["31/01/2020", "20200131", "31 Jan 2020", "2020-1-31", "May 1st, 2020"]),
        (ANY, "SUBSTR(x, 3, 1) = 'b'", ["a  b", "a\tb", "ßb"]),
    ],
)
def test_a_spelling_that_only_blindsum_reads_gives_no_number(tmp_path, column, expression, cells):
    columns, data = (
        ({"d": column}, {"derive": {"d": expression}}) if expression else ({"x": column}, {})
    )
    path, _ = exported(random_results(tmp_path / "results", columns, data))
    found = serve(path, [{"x": it} for it in ["", *cells]])
    assert found["readable"].tolist() == [True] + [False] * len(cells)
    assert np.isnan(found["probabilities"]).all(axis=1).tolist() == [False] + [True] * len(cells)
    assert {*found["prediction"][1:]} == {""}


def test_a_survival_model_gives_the_risks_of_predict(tmp_path):
    task = {
        "kind": "survival",
        "time": {"column": "days", "max": 100},
        "event": {"column": "died", "values": [1]},
        "columns": {"age": COLUMNS["age"], "sex": {"categories": ["F", "M", "X"]}},
    }
    model = RiskModel(
        task=write_job(results := tmp_path / "results", task).task,
        coefficients={"age": 0.03, "sex=M": 0.4, "sex=X": None},
        centres={"age": 60, "sex=M": 0.5, "sex=X": 0},
        times=[0, 20, 100],
        cumulative_hazards=[0, 0.3, 0.5],
    )
    (results / RISK_FILE).write_text(model.model_dump_json())
    table, rows = table_of(tmp_path, {"age": CELLS["age"], "sex": ["f", "M", "X", "", "q"]})
    path, _ = exported(results, "--horizon", 30, "--horizon", 100)
    cells = predicted(results, table, horizons=[30, 100])
    expected = np.where(cells == "", "nan", cells).astype(float)
    assert 0 < np.isnan(expected).mean() < 0.9
    assert_allclose(serve(path, rows)["risk"], expected, atol=1e-9)
    with pytest.warns(UserWarning):  # noqa: PT030
        assert_allclose(load_model(results).predict(table, [30, 100]), expected, atol=1e-9)


def test_the_contract_is_printed_and_stored(tmp_path):
    columns = {"prediction": COLUMNS["age"], "_constant0": COLUMNS["smokes"]}
    results = random_results(tmp_path / "results", columns)
    output = run("export", results / "model/best.safetensors", "--onnx", tmp_path / "m.onnx")
    stored = {it.key: it.value for it in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert (stored["job"], stored["epsilon"]) == ("n-7", "1.501")
    assert (stored["weights"], json.loads(stored["classes"])) == (
        "best.safetensors",
        ["well", "ill"],
    )
    inputs = [(it["name"], it["type"], it.get("missing")) for it in json.loads(stored["inputs"])]
    assert inputs == [("prediction", "float64", [999, "-1"]), ("_constant0", "string", None)]
    assert all(it in output for it in ("n-7", "epsilon 1.51", "well, ill", "also missing: 999, -1"))
    assert "prediction_" in serve(tmp_path / "m.onnx", [dict.fromkeys(columns, "")])


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    results = random_results(tmp_path / "r", {"d": ANY}, {"derive": {"d": "x < 'é'"}})
    assert "data.derive.d" in run("export", results, "--onnx", tmp_path / "m.onnx", status=2)
    assert not (tmp_path / "m.onnx").exists()
    results = random_results(tmp_path / "s", {"d": ANY})
    assert "overwrite" in run("export", results, "--onnx", results / "summary.json", status=2)
    assert "either" in run("export", results, status=2)
