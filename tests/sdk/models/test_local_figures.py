"""Local `evaluate`: an `evaluate` job's figures, exactly, and `--by`."""

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

from blindsum.models.scoring import evaluate
from blindsum_common.errors import InputError
from blindsum_common.results.summary import MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.settings.data import Data
from support.cohorts import write
from support.known_model import PRIOR, TARGETS, expected_of, model_of, rows_of
from support.site_commands import run

DATA = Data(
    where="age >= 65",
    derive={
        "marker": "doubled / 2",
        "sex": "CASE WHEN code = 1 THEN 'F' WHEN code = 2 THEN 'M' END",
        "old": "age >= 80",
        "band": "CASE WHEN age >= 80 THEN 'old' END",
    },
)


def saved(folder, kind, **changes):
    """A model that derives both its features, a raw table, and that table's cohort."""
    model, tensors = model_of(kind)
    (folder / "model").mkdir()
    model = model.model_copy(update={"data": DATA, **changes})
    (folder / PREPROCESSING_FILE).write_text(model.model_dump_json())
    safetensors.numpy.save_file(tensors, folder / MODEL_FILE)
    random = np.random.default_rng(0)
    rows, task = rows_of(kind, 600, random), TARGETS[kind]
    raw = {
        "doubled": rows.values[:, 0] * 2,
        "code": np.nan_to_num(rows.values[:, 1] + 1, nan=9),
        "age": random.integers(50, 95, 600),
        "ward": random.choice(["east", "all", ""], 600),
        "weight": random.normal(80, 9, 600).round(2),
        "note": np.array([f"n{it}" for it in range(600)]),
    }
    target = rows.target if kind == "number" else np.array(task["classes"])[rows.target.astype(int)]
    table = write(folder / "raw.csv", **raw, **{task["target"]: target})
    known = raw | {"marker": rows.values[:, 0], "target": rows.target}
    return table, {name: it[raw["age"] >= 65] for name, it in known.items()}


def by_group(evaluation):
    found = {}
    for row in evaluation.figures:
        name = row["metric"] + (f" at {row['threshold']}" if row["threshold"] else "")
        found.setdefault(row["group"], {})[name] = row["value"]
    return found


@pytest.mark.parametrize("kind", TARGETS)
def test_figures_are_exact_in_each_group_of_a_raw_table(tmp_path, kind):
    table, cohort = saved(tmp_path, kind)
    keys = {"thresholds": [0.2, 0.5]} if kind == "binary" else {}
    found = by_group(evaluate(tmp_path, table, by="SEX", **keys))
    code = cohort["code"]
    groups = {"all": code > 0, "F": code == 1, "M": code == 2, "missing": code == 9}
    assert found.keys() == groups.keys()
    for group, own in groups.items():
        expected = expected_of(kind, cohort["marker"][own], cohort["target"][own], **keys)
        assert found[group] == pytest.approx(expected, abs=1e-6), group


def test_groups_are_of_the_cohort_for_any_kind_of_column(tmp_path):
    table, cohort = saved(tmp_path, "binary")

    def counts(by):
        found = by_group(evaluate(tmp_path, table, by=by))
        assert found.pop("all")["count"] == len(cohort["age"])
        return {group: it["count"] for group, it in found.items()}

    wards = {"ward=all": "all", "east": "east", "missing": ""}
    assert counts("ward") == {name: sum(cohort["ward"] == it) for name, it in wards.items()}
    assert counts("old") == {"0": sum(cohort["age"] < 80), "1": sum(cohort["age"] >= 80)}
    for number in ("weight", "marker"):
        assert [*counts(number).values()] == pytest.approx([len(cohort["age"]) / 4] * 4, abs=2)
    for by, message in {"note": "not numbers", "band": "is derived", "wart": "wart"}.items():
        with pytest.raises(InputError, match=message):
            counts(by)
    printed = run("evaluate", tmp_path, table, "--by", "ward", "--threshold", 0.3)
    assert "east, with 95% intervals" in printed
    assert "sensitivity at 0.3" in printed


@pytest.mark.parametrize("weights", [[0.25, 1.0], [1.0, 0.1, 0.5]])
def test_accuracy_follows_class_weights(tmp_path, weights):
    kind = "binary" if len(weights) == 2 else "multiclass"
    table, cohort = saved(tmp_path, kind, class_weights=weights)
    logits = np.outer(cohort["marker"] + PRIOR, [0, 1] if kind == "binary" else [-1, 0, 1])
    if kind == "multiclass":
        logits = np.outer(cohort["marker"], [-1, 0, 1])
    accuracy = np.mean((softmax(logits, axis=1) * weights).argmax(axis=1) == cohort["target"])
    evaluation = evaluate(tmp_path, table)
    assert by_group(evaluation)["all"]["accuracy"] == evaluation.metrics["accuracy"] == accuracy
