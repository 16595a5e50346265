"""`predict` with the results of a survival job."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter

import blindsum
from blindsum.models.prediction import predict
from blindsum_common.errors import InputError

JOB = """
name = "risk"
dataset = "stays"
privacy.unit = "none"
data.where = "age >= 40"
data.derive.decades = "age / 10"
[task]
kind = "survival"
time = { column = "days", max = 100 }
event = { column = "died", values = [1] }
columns.decades = { min = 2, max = 9 }
columns.sex = { categories = ["F", "M"] }
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("risk"), np.random.default_rng(0)
    age, male = random.uniform(30, 85, 1500), random.integers(2, size=1500)
    death = np.ceil(150 * random.exponential(size=1500) / np.exp(0.04 * (age - 60) + 0.4 * male))
    frame = pd.DataFrame({"age": age, "sex": np.array(["F", "M"])[male]})
    frame = frame.assign(days=death.clip(max=100), died=1 * (death <= 100))
    (folder / "job.toml").write_text(JOB)
    sites = {name: folder / f"{name}.csv" for name in "abc"}
    for index, path in enumerate(sites.values()):
        frame[index::3].to_csv(path, index=False)
    blindsum.simulate(folder / "job.toml", sites, folder / "results", quiet=True)
    return folder, frame


def test_risks_from_a_raw_table_are_those_of_cox(study, tmp_path):
    folder, frame = study
    numbers = frame.assign(sex=frame.sex == "M")
    fit = CoxPHFitter().fit(numbers[frame.age >= 40], "days", "died")
    new = frame[["sex", "age"]][:40].copy()
    new.loc[3, "sex"] = ""
    new.to_csv(table := tmp_path / "new.csv", index=False)

    warnings = predict(folder / "results", table, tmp_path / "p.csv", horizons=[30, 100])

    found = pd.read_csv(tmp_path / "p.csv")
    expected = 1 - fit.predict_survival_function(numbers[:40], times=[30, 100]).to_numpy().T
    expected[3] = np.nan
    assert [*found] == ["risk_30", "risk_100"]
    assert found.to_numpy() == pytest.approx(expected, abs=0.015, nan_ok=True)
    assert any("no risk for 1 row" in it for it in warnings)
    assert any("outside the cohort" in it for it in warnings)


@pytest.mark.parametrize("horizon", [0, -1, 101, float("nan")])
def test_a_horizon_beyond_the_follow_up_is_refused(study, tmp_path, horizon):
    folder, _ = study
    with pytest.raises(InputError, match="at most 100"):
        predict(folder / "results", folder / "a.csv", tmp_path / "p.csv", horizons=[horizon])
