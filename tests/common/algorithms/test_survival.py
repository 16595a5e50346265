import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from pydantic import ValidationError

from blindsum_common.algorithms.survival.risk import RISK_FILE, RiskModel
from support.in_memory_studies import NO_DP, run_study, study_of, table_of

ARM = {"arm": {"categories": ["x", "y", "z"]}}
TASK = {
    "kind": "survival",
    "time": {"column": "days", "max": 200},
    "event": {"column": "died", "values": [1]},
    "by": "arm",
    "columns": {"age": {"min": 20, "max": 90}} | ARM,
}
TRUTH = {"age": 0.04, "arm=y": -0.5, "arm=z": 0.3}


def cohort(rows, seed=0, effect=1.0):
    """Weibull times in whole days. A 2 is another cause, which counts as censored."""
    random = np.random.default_rng(seed)
    age, arm = random.uniform(30, 85, rows), random.integers(3, size=rows)
    risk = np.exp(0.04 * (age - 60) + effect * np.array([0, -0.5, 0.3])[arm])
    death = np.ceil(400 * (random.exponential(size=rows) / risk) ** 1.3)
    end = random.integers(1, 500, rows)
    died = np.where(death <= end, 1, random.choice([0, 2], rows))
    return pd.DataFrame({"age": age, "arm": arm, "days": np.minimum(death, end), "died": died})


def censored(frame):
    return frame.assign(
        days=frame.days.clip(upper=200), died=(frame.died == 1) & (frame.days <= 200)
    )


@pytest.fixture(scope="module")
def exact():
    frame = cohort(2500)
    return censored(frame), run_study(study_of(TASK, NO_DP), frame)


def test_without_noise_curves_and_their_bands_are_those_of_lifelines(exact):
    frame, results = exact
    curves = table_of(results, "curves.csv", "group")
    for index, label in enumerate("xyz"):
        own, found = frame[frame.arm == index], curves.loc[label]
        assert found.time.tolist() == [*range(201)]
        fit = KaplanMeierFitter().fit(own.days, own.died, timeline=found.time)
        assert found.survival.tolist() == pytest.approx(fit.survival_function_.iloc[:, 0].tolist())
        bands = found[["low", "high"]].to_numpy()
        assert bands[1:] == pytest.approx(fit.confidence_interval_.to_numpy()[1:], abs=1e-6)


def test_without_noise_the_log_rank_test_is_that_of_lifelines(exact):
    frame, results = exact
    test = multivariate_logrank_test(frame.days, frame.arm, frame.died)
    expected = {"chi2": test.test_statistic, "df": 2, "p": test.p_value}
    assert results.summary.figures["log_rank"] == pytest.approx(expected, rel=1e-5)


def test_without_noise_hazard_ratios_and_risks_are_near_those_of_cox(exact):
    frame, results = exact
    terms = frame.assign(y=frame.arm == 1, z=frame.arm == 2).drop(columns="arm")
    fit, found = CoxPHFitter().fit(terms, "days", "died"), table_of(results)
    errors = fit.standard_errors_.to_numpy()
    assert (abs(found.coefficient - fit.params_.to_numpy()) < 0.1 * errors).all()
    assert found.std_error.tolist() == pytest.approx(errors.tolist(), rel=0.06)
    model = RiskModel.model_validate_json(results.files[RISK_FILE])
    expected = 1 - fit.predict_survival_function(terms[:50], times=[90]).to_numpy()[0]
    assert model.risk(frame[["age", "arm"]][:50].to_numpy(), 90) == pytest.approx(
        expected, abs=0.01
    )


def test_censoring_between_the_points_of_a_coarse_grid_leaves_no_bias():
    frame = cohort(20_000)
    task = TASK | {"columns": {}, "by": None, "time": TASK["time"] | {"intervals": 8}}
    found = table_of(run_study(study_of(task, NO_DP), frame), "curves.csv", "time")
    fit = KaplanMeierFitter().fit(censored(frame).days, censored(frame).died, timeline=found.index)
    expected = fit.survival_function_.iloc[:, 0].tolist()
    assert found.survival.tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.slow
def test_intervals_under_noise_are_as_wide_as_the_errors():
    study, scores, covered = study_of(TASK, {}), [], []
    large = censored(cohort(200_000, 99))
    truth = KaplanMeierFitter().fit(large.days[large.arm == 1], large.died[large.arm == 1])
    for seed in range(30):
        results = run_study(study, cohort(3000, seed), seed)
        found, curve = table_of(results), table_of(results, "curves.csv", "group").loc["y"]
        scores += ((found.coefficient - [*TRUTH.values()]) / found.std_error).tolist()
        covered += (
            truth.predict(curve.time.to_numpy())
            .between(curve.low.values, curve.high.values)
            .tolist()
        )
        assert (np.diff(curve.survival) <= 0).all()
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.2
    assert 0.9 < np.mean(covered) < 0.995


def test_noise_alone_does_not_make_groups_differ():
    study = study_of(TASK | {"columns": {}, "by": "site"}, {"epsilon": 0.5})
    runs = (run_study(study, cohort(2000, seed), seed) for seed in range(40))
    statistics = [it.summary.figures["log_rank"]["chi2"] for it in runs]
    assert 2 < np.mean(statistics) < 4.2  # Three degrees of freedom.


@pytest.mark.parametrize("privacy", [NO_DP, {}], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("change", "lost", "curves"),
    [
        (lambda it: it[it.age > 100], set(TRUTH), ""),
        (lambda it: it.assign(died=0), set(TRUTH), "xyz"),
        (lambda it: it.assign(died=it.died.where(it.arm != 2, 0)), {"arm=z"}, "xyz"),
        (lambda it: it[it.arm != 1], {"arm=y"}, "xz"),
    ],
)
def test_what_the_data_cannot_say_is_not_estimable(privacy, change, lost, curves):
    results = run_study(study_of(TASK, privacy), change(cohort(8000)))
    found = table_of(results)
    assert set(found.index[found.coefficient.isna()]) == lost
    assert found.note[[*lost]].str.startswith("not estimable: ").all()
    assert set(table_of(results, "curves.csv", "group").index) == set(curves)
    assert (RISK_FILE in results.files) == ("age" not in lost)


@pytest.mark.slow
def test_a_category_without_a_hazard_ratio_gets_no_risk_and_leaves_the_others_right():
    frame = cohort(8000)
    frame = frame.assign(died=frame.died.where(frame.arm != 2, 0))
    model = RiskModel.model_validate_json(run_study(study_of(TASK, NO_DP), frame).files[RISK_FILE])
    others = censored(frame[frame.arm != 2])
    fit, rows = CoxPHFitter().fit(others, "days", "died"), frame[["age", "arm"]][:60]
    expected = 1 - fit.predict_survival_function(rows, times=[150]).to_numpy()[0]
    expected[rows.arm == 2] = np.nan
    assert model.risk(rows.to_numpy(), 150) == pytest.approx(expected, abs=0.01, nan_ok=True)


def test_an_event_in_words_needs_its_opposite():
    with pytest.raises(ValidationError, match="censored = "):
        study_of(TASK | {"event": {"column": "died", "values": ["dead"]}}, {})
    usual = study_of(TASK | {"event": {"column": "died", "values": ["Y"]}}, {})
    assert usual.job.task.event.described().groups == {"censored": ["n"], "event": ["Y"]}


@pytest.mark.slow
def test_a_strong_hazard_ratio_that_fades_still_covers_that_of_cox():
    """Most of a small group die at once, and the rest of it are then like everyone else."""
    frame, random = cohort(15_000, effect=0), np.random.default_rng(1)
    frame["arm"] = np.where(random.random(len(frame)) < 0.03, 2, frame.arm % 2)
    early = (frame.arm == 2) & (random.random(len(frame)) < 0.8)
    frame.loc[early, ["days", "died"]] = np.c_[random.integers(1, 9, early.sum()), early[early]]
    terms = censored(frame).assign(y=frame.arm == 1, z=frame.arm == 2).drop(columns="arm")
    cox = CoxPHFitter().fit(terms, "days", "died").params_["z"]
    found = [table_of(run_study(study_of(TASK, {}), frame, seed)).loc["arm=z"] for seed in range(3)]
    assert all(it.low < cox < it.high for it in found)
