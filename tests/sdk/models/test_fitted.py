"""`load_model`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import base, inspection, metrics

from blindsum.models.fitted import load_model
from blindsum.models.prediction import predict
from blindsum_common.errors import InputError
from support.serving import random_results

COLUMNS = {"age": {"min": 16, "max": 100}, "sex": {"categories": ["F", "M"]}}


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame({"sex": random.choice(["F", "M"], 60), "age": random.uniform(20, 90, 60)})


def by_command(results, frame):
    frame.to_csv(table := results / "table.csv", index=False)
    predict(results, table, results / "out.csv")
    return pd.read_csv(results / "out.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [["well", "ill"], [True, False], [10, 2, 1]])
def test_a_classifier_agrees_with_the_command_and_with_scorers(tmp_path, frame, classes):
    model = load_model(random_results(tmp_path, COLUMNS, classes=classes))
    written, ordered = by_command(tmp_path, frame), sorted(classes)
    expected = written[[f"p_{it}" for it in ordered]].to_numpy()
    assert model.classes_.tolist() == ordered
    assert base.is_classifier(model)
    for table in frame, pl.DataFrame(frame), pa.table(frame), str(tmp_path / "table.csv"):
        assert_allclose(model.predict_proba(table), expected, atol=1e-9)
    assert model.predict(frame).tolist() == written["prediction"].tolist()
    assert_allclose(model.predict_log_proba(frame), np.log(expected), atol=1e-8)

    places = np.arange(len(frame)) % len(classes)
    y = np.array(ordered)[places]
    loss = -np.log(expected[np.arange(len(y)), places]).mean()
    assert metrics.get_scorer("neg_log_loss")(model, frame, y) == pytest.approx(-loss)
    assert model.score(frame, y) == (written["prediction"] == y).mean()
    if len(classes) == 2:
        auc = metrics.roc_auc_score(places, expected[:, 1])
        assert metrics.get_scorer("roc_auc")(model, frame, y) == pytest.approx(auc)
    with pytest.raises(InputError, match="y holds 'home'"):
        model.score(frame, ["home"] * len(frame))


def test_a_regressor_works_with_scikit_learns_tools(tmp_path, frame):
    model = load_model(random_results(tmp_path, COLUMNS, min=0, max=50))
    y = by_command(tmp_path, frame)["prediction"]
    assert metrics.get_scorer("r2")(model, frame, y) == pytest.approx(1)
    found = inspection.permutation_importance(model, frame.assign(unused=y), y, n_repeats=1)
    assert (found.importances_mean > 1e-6).tolist() == [True, True, False]
    assert not np.allclose(load_model(tmp_path / "model/best.safetensors").predict(frame), y)


def test_every_row_keeps_its_place_and_doubts_are_warnings(tmp_path):
    data = {"where": "years >= 50", "derive": {"age": "years"}}
    model = load_model(random_results(tmp_path, COLUMNS, data))
    rows = [[None, None], [70, "F"], [None, None], [30, "M"], [70, "?!"], [None, None]]
    frame = pd.DataFrame(rows, columns=["years", "sex"])
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        shares, chosen, alone = (
            model.predict_proba(frame),
            model.predict(frame),
            model.predict_proba(frame.dropna()),
        )
    is_empty = [True, False, True, False, False, True]
    assert np.isnan(shares[:, 0]).tolist() == [it is None for it in chosen] == is_empty
    assert_allclose(shares[[1, 3, 4]], alone)
    assert model.in_cohort(frame).tolist() == [False, True, False, False, True, False]
    said = " ".join(str(it.message) for it in caught)
    assert all(it in said for it in ("'?!'", "outside the cohort", "no prediction for 3 rows"))
    assert {it.filename for it in caught} == {__file__}
    assert sorted(model.feature_names_in_) == ["sex", "years"]
    with pytest.warns(UserWarning):  # noqa: PT030
        assert [model.predict_proba(frame[:count]).shape for count in (0, 1)] == [(0, 2), (1, 2)]


def test_errors_name_the_cause(tmp_path, frame):
    model = load_model(random_results(tmp_path, COLUMNS))
    with pytest.raises(InputError, match=r"^the table has no column 'age'"):
        model.predict(frame[["sex"]])
    with pytest.raises(InputError, match="form has no 'comma'"):
        model.predict(frame, form={"comma": True})
    (tmp_path / "model/preprocessing.json").unlink()
    with pytest.raises(InputError, match="For a python task"):
        load_model(tmp_path)
    (tmp_path / "estimates.csv").touch()
    with pytest.raises(InputError, match="no model to predict with"):
        load_model(tmp_path)
