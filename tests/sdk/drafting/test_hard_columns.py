"""Drafting heavy tails and columns of many codes, and choosing the model."""

import tomllib

import numpy as np
import pytest

from blindsum.drafting import draft_job
from blindsum_common.settings.columns import Column
from blindsum_common.tabular.reading.column import ColumnReader
from support.clinic import save


def drafted(folder, columns, **options):
    rows = [[*columns], *zip(*columns.values(), strict=True)]
    text = draft_job(save(folder, rows), target="y", dataset="study", **options)
    return text, tomllib.loads(text)["task"]


def test_only_a_heavy_tailed_feature_gets_a_log_scale(tmp_path):
    random = np.random.default_rng(0)
    bill = random.lognormal(7, 2, 500).round() * random.choice([-1, 0, 1, 1, 1], 500)
    columns = {"bill": bill, "height": random.normal(170, 9, 500).round(1), "y": np.abs(bill[::-1])}
    columns["height"][0] = 17_000
    text, task = drafted(tmp_path, columns)
    found = task["columns"]["bill"]
    assert found["scale"] == "log"
    assert found["min"] < bill.min() < bill.max() < found["max"]
    assert "scale" not in task | task["columns"]["height"]
    assert "model" not in task
    assert "run both and use `blindsum job compare`" in text


def test_rare_and_unseen_codes_land_in_groups_and_none_is_published(tmp_path):
    random = np.random.default_rng(0)
    codes = [f"{letter}{number:02}" for letter in "EIJK" for number in range(70)]
    cells = [*random.choice(codes, 890), "Q87", "Q87", "Z11", "Z12", *["Y55"] * 6]
    people = [*range(894), *[894] * 6]
    columns = {"who": people, "diagnosis": cells, "y": random.integers(2, size=900)}
    text, task = drafted(tmp_path, columns, person="who")
    column = Column(**task["columns"]["diagnosis"])
    reader = ColumnReader(column, ".")
    values = reader.read([*cells, "E05.1", "K31X"])[0]
    assert np.isfinite(values[:890]).mean() > 0.98
    assert np.isfinite(values[-2:]).all()
    assert np.bincount(values[:900][np.isfinite(values[:900])].astype(int)).min() >= 5
    assert not any(f'"{letter}' in text for letter in "QZY")


def test_ids_are_not_grouped_by_prefix(tmp_path):
    random = np.random.default_rng(0)
    ids = [f"A{number}" for number in random.permutation(400)]
    columns = {"ref": ids, "x": random.normal(size=400), "y": random.integers(2, size=400)}
    assert [*drafted(tmp_path, columns, features=["ref", "x"])[1]["columns"]] == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_the_mlp_is_chosen_only_where_it_is_clearly_better(tmp_path, classes, model):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 1200)).round(1)
    y = (a * b if model == "mlp" else a + b) + noise / 2
    if classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    text, task = drafted(tmp_path, {"a": a, "b": b, "y": y.round(1)})
    assert task.get("model", "linear") == model
    assert "Cross-validated on 1,200 rows" in text
    assert ("job compare" in text) == (model == "linear")
