import csv

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pydantic import ValidationError

import blindsum
from support.in_memory_studies import NO_DP, run_study, study_of, table_of
from support.studies import table_study

COLUMNS = {"age": {"min": 20, "max": 90}, "arm": {"categories": ["x", "y", "z"]}}
TARGETS = {
    "logistic": {"classes": [0, 1]},
    "linear": {"min": -8.0, "max": 10.0},
    "poisson": {"min": 0, "max": 12, "family": "poisson"},
}
TRUTH = {"age": 0.03, "arm=y": -0.5, "arm=z": 0.4}
FITS = {"logistic": smf.logit, "linear": smf.ols, "poisson": smf.poisson}


def task(family, **more):
    return {"kind": "regression", "target": "y", "columns": COLUMNS, **TARGETS[family], **more}


def cohort(family, rows, seed=0, shift=0.0):
    random = np.random.default_rng(seed)
    age, arm = random.uniform(30, 85, rows), random.choice(3, rows, p=[0.5, 0.35, 0.15])
    predictor = -1.6 + 0.03 * age + np.array([0, -0.5, 0.4])[arm] + shift
    outcomes = {
        "logistic": random.random(rows) < 1 / (1 + np.exp(-predictor)),
        "linear": predictor + random.normal(size=rows) * (1 + (arm == 2)),
        "poisson": random.poisson(np.exp(predictor)),
    }
    return pd.DataFrame({"age": age, "arm": arm, "y": outcomes[family].astype(float)})


@pytest.mark.parametrize("family", TARGETS)
def test_without_noise_it_is_statsmodels(family):
    frame = cohort(family, 2000)
    frame.loc[::9, "age"] = frame.loc[::11, "y"] = np.nan
    results = run_study(study_of(task(family), NO_DP), frame)
    found = table_of(results).loc[["(intercept)", "arm=y", "arm=z", "age"]]
    quiet = {} if family == "linear" else {"disp": 0}
    fit = FITS[family]("y ~ C(arm) + age", frame).fit(cov_type="HC0", **quiet)
    assert found.coefficient.tolist() == pytest.approx(fit.params.tolist(), abs=1e-6)
    assert found.std_error.tolist() == pytest.approx(fit.bse.tolist(), rel=1e-4)
    assert found.p.tolist() == pytest.approx(fit.pvalues.tolist(), rel=0.02, abs=1e-9)
    assert found.low.tolist() == pytest.approx(fit.conf_int()[0].tolist(), abs=1e-4)
    assert found.ratio.isna().all() == (family == "linear")
    assert results.summary.figures["rows"] == fit.nobs
    assert "'age'" in results.summary.warnings["data"]
    assert results.summary.rounds <= 30


def test_a_reference_level_and_an_intercept_for_each_site():
    sites = np.arange(3000) % 4
    frame = cohort("logistic", 3000, shift=sites / 2 - 0.7).assign(site=sites)
    settings = task("logistic", reference={"ARM": "Y"}, site_intercepts=True)
    found = table_of(run_study(study_of(settings, NO_DP), frame))
    fit = smf.logit("y ~ 0 + C(site) + C(arm, Treatment(1)) + age", frame).fit(disp=0)
    order = [*(f"(intercept at {site})" for site in "abcd"), "arm=x", "arm=z", "age"]
    assert found.coefficient[order].tolist() == pytest.approx(fit.params.tolist(), abs=1e-6)
    private = table_of(run_study(study_of(settings, {}), frame))
    assert (abs(private.coefficient - found.coefficient) < 2 * private.std_error).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", TARGETS)
def test_intervals_under_noise_are_as_wide_as_the_errors(family):
    study, scores = study_of(task(family), {"epsilon": 2.0}), []
    for seed in range(30):
        results = run_study(study, cohort(family, 3000, seed), seed)
        found = table_of(results).loc[[*TRUTH]]
        scores += ((found.coefficient - [*TRUTH.values()]) / found.std_error).tolist()
    assert results.summary.rounds <= 30
    assert np.isfinite(scores).mean() > 0.9
    assert 0.7 < np.sqrt(np.nanmean(np.square(scores))) < 1.2


def test_a_persons_many_rows_count_as_one():
    once = cohort("logistic", 2000).assign(person=np.arange(2000), site=np.arange(2000) % 4)
    study = study_of(task("logistic"), {"unit": "person", "epsilon": 100.0})
    single, repeated = (table_of(run_study(study, pd.concat([once] * k))) for k in (1, 3))
    assert repeated.std_error.tolist() == pytest.approx(single.std_error.tolist(), rel=0.03)


def separated(frame):
    return frame.assign(y=frame.y.where(frame.arm != 2, 1.0))


@pytest.mark.parametrize("privacy", [NO_DP, {}], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("change", "lost", "reason"),
    [
        (separated, {"arm=z"}, "separat"),
        (lambda it: it.assign(twin=it.age), {"age", "twin"}, "collinear"),
        (lambda it: it.assign(twin=50.0), {"twin"}, "collinear"),
        (lambda it: it[it.arm != 2], {"arm=z"}, "collinear"),
        (lambda it: it[it.age > 100], {"age", "twin", "arm=y", "arm=z"}, "complete rows"),
        (lambda it: it.assign(y=1.0), {"age", "twin", "arm=y", "arm=z"}, "outcome"),
    ],
)
def test_what_the_data_cannot_say_is_not_estimable(privacy, change, lost, reason):
    frame = cohort("logistic", 6000).assign(twin=np.random.default_rng(1).uniform(20, 90, 6000))
    settings = task("logistic", columns=COLUMNS | {"twin": COLUMNS["age"]})
    results = run_study(study_of(settings, privacy), change(frame))
    found = table_of(results).drop("(intercept)")
    assert set(found.index[found.coefficient.isna()]) == lost
    assert found.loc[[*lost]].drop(columns="note").isna().all(axis=None)
    assert found.note[[*lost]].str.contains(f"not estimable: .*{reason}").all()
    assert lost <= results.summary.figures["not_estimable"].keys()
    for term in TRUTH.keys() - lost:
        assert abs(found.coefficient[term] - TRUTH[term]) < 3 * found.std_error[term]


def test_a_few_rows_under_much_noise_give_no_number():
    study = study_of(task("logistic"), {"epsilon": 0.3})
    for seed in range(5):
        assert table_of(run_study(study, cohort("logistic", 200, seed), seed)).low.isna().all()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"classes": [0, 1, 2]}, "two classes"),
        ({"family": "poisson"}, "needs min and max"),
        ({"columns": {}}, "needs covariates"),
        ({"columns": {"Y ": {"min": 0, "max": 1}}}, "is an outcome"),
        ({"reference": {"arms": "x"}}, "Is it 'arm'"),
        ({"reference": {"arm": "w"}}, "Use one of 'x'"),
        ({"columns": {"code": {"categories": [*range(200)]}}}, "over the limit of 100"),
    ],
)
def test_a_wrong_task_is_told_how_to_be_right(more, words):
    with pytest.raises(ValidationError, match=words):
        study_of(task("logistic") | more, {})


def test_a_federation_runs_it_within_its_epsilon(tmp_path):
    job, sites = table_study(tmp_path, rows=1500)
    settings = {"task.kind": "regression", "task.columns": {"age": {"min": 0, "max": 100}}}
    summary = blindsum.simulate(job, sites, tmp_path / "out", overrides=settings, quiet=True)
    assert 2.9 < summary.epsilon <= 3
    assert summary.rounds == summary.rounds_planned
    with (tmp_path / "out" / "estimates.csv").open() as file:
        _, age = csv.DictReader(file)
    assert abs(float(age["coefficient"])) < 4 * float(age["std_error"]) < 0.01
    assert any("age: odds ratio" in line for line in summary.lines())
