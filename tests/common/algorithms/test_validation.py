"""The `evaluate` job, on rows in memory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, softmax
from sklearn import metrics

from blindsum_client.executors.tabular.table import SiteTable
from blindsum_client.policy.rules import Policy
from blindsum_common.algorithms.validation.algorithm import Validation
from blindsum_common.algorithms.validation.histogram import Histogram
from blindsum_common.algorithms.validation.task import without_weights
from blindsum_common.job.kinds import queries_of
from blindsum_common.model.manifest import NO_MODEL
from blindsum_common.privacy.query import Batch
from support.in_memory_studies import table_of
from support.known_model import (
    PRIOR,
    evaluated,
    expected_of,
    job_of,
    model_of,
    rows_of,
    study_of,
    task_of,
)


def sites_of(kind, count, each=0):
    *own, random = np.random.default_rng(0).spawn(4)
    return {
        site: rows_of(kind, count, it, each) for site, it in zip("abc", own, strict=True)
    }, random


def pooled(tables):
    frames = [
        pd.DataFrame(it.values, columns=["marker", "sex"]).assign(target=it.target, site=site)
        for site, it in tables.items()
    ]
    return pd.concat(frames)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "number"])
@pytest.mark.parametrize("by", ["sex", "site"])
def test_without_noise_figures_are_those_of_scikit_learn_and_statsmodels(kind, by):
    tables, random = sites_of(kind, 400)
    keys = {"thresholds": [0.2, 0.5]} if kind == "binary" else {}
    _, found = evaluated(study_of(task_of(kind, by=by, **keys), unit="none"), tables, random)
    frame = pooled(tables)
    groups = {"all": frame, "external": frame}
    if by == "site":
        groups |= {site: frame[frame.site == site] for site in tables}
    else:
        groups |= {"F": frame[frame.sex == 0], "M": frame[frame.sex == 1]}
        groups["missing"] = frame[frame.sex.isna()]
    assert found.keys() == groups.keys()
    for group, own in groups.items():
        expected = expected_of(kind, own.marker.to_numpy(), own.target.to_numpy(), **keys)
        values = {name: it["value"] for name, it in found[group].items()}
        assert values == pytest.approx(expected, abs=2e-3), group


def test_without_noise_the_curve_and_the_intervals_are_the_usual_ones():
    tables, random = sites_of("binary", 700)
    results, found = evaluated(study_of(task_of("binary"), unit="none"), tables, random)
    frame = pooled(tables)
    score = frame.marker + PRIOR
    tenths = frame.assign(risk=expit(score)).groupby(pd.qcut(score, 10), observed=True)
    curve = table_of(results, "calibration.csv", "group").loc["all"]
    assert [*curve.predicted] == pytest.approx([*tenths.risk.mean()], abs=0.003)
    assert [*curve.observed] == pytest.approx([*tenths.target.mean()], abs=0.01)

    fit = sm.Logit(frame.target.to_numpy(), sm.add_constant(score.to_numpy())).fit(disp=0)
    slope, sensitivity = found["all"]["calibration_slope"], found["all"]["sensitivity at 0.5"]
    assert [slope["low"], slope["high"]] == pytest.approx(fit.conf_int()[1], abs=0.005)
    flagged = score[frame.target == 1] >= 0
    wilson = sm.stats.proportion_confint(flagged.sum(), len(flagged), method="wilson")
    assert (sensitivity["low"], sensitivity["high"]) == pytest.approx(wilson, abs=1e-4)


@pytest.mark.parametrize("privacy", [{"unit": "none"}, {"epsilon": 50}])
@pytest.mark.parametrize("weights", [[0.25, 1.0], [1.0, 0.1, 0.5]])
def test_accuracy_and_the_default_threshold_follow_class_weights(weights, privacy):
    kind = "binary" if len(weights) == 2 else "multiclass"
    tables, random = sites_of(kind, 400)
    task = task_of(kind)
    task["trained"]["preprocessing"]["class_weights"] = weights
    found = evaluated(study_of(task, **privacy), tables, random)[1]["all"]
    frame = pooled(tables)
    logits = np.outer(frame.marker + PRIOR, [0, 1])
    if kind == "multiclass":
        logits = np.outer(frame.marker, [-1, 0, 1])
    chosen = (softmax(logits, axis=1) * weights).argmax(axis=1)
    assert found["accuracy"]["value"] == pytest.approx((chosen == frame.target).mean(), abs=0.005)
    if kind == "binary":
        recall = metrics.recall_score(frame.target, chosen)
        assert found["sensitivity at 0.2"]["value"] == pytest.approx(recall, abs=0.005)


def test_sites_that_trained_score_only_held_out_units_and_are_reported_apart():
    tables, random = sites_of("binary", 500)
    study = study_of(task_of("binary", trained_at="ab", by="sex"), unit="none")
    results, found = evaluated(study, tables, random)
    key = sites_of("binary", 500)[1].bytes(32)  # The first thing that the run draws.
    held = [SiteTable(tables[it], study.job, key).parts.validation.examples for it in "ab"]
    frame = pd.concat(pooled({it: tables[it]}).iloc[at] for it, at in zip("ab", held, strict=True))
    assert found["held-out"]["count"]["value"] == pytest.approx(len(frame), abs=0.01)
    auc = metrics.roc_auc_score(frame.target, frame.marker)
    assert found["held-out"]["auc"]["value"] == pytest.approx(auc, abs=1e-3)
    assert found["external"]["count"]["value"] == pytest.approx(500, abs=0.01)
    women = (tables["c"].values[:, 1] == 0).sum()
    assert found["external: F"]["count"]["value"] == pytest.approx(women, abs=0.01)
    assert found["all"]["count"]["note"] == found["F"]["count"]["note"] == "external and held-out"
    figures = results.summary.figures
    assert (figures["external_sites"], figures["held_out_sites"]) == (["c"], ["a", "b"])
    assert "pool two kinds" in results.summary.headlines[0]
    methods = Validation(study.job, study.manifest, study.digest).methods(results.summary)
    assert "had not trained it (c)" in methods
    assert "the 20% of units" in methods


def test_sites_that_held_nothing_out_score_nothing():
    tables, random = sites_of("binary", 300)
    task = task_of("binary", trained_at="ab", validation=0.0, by="site")
    results, found = evaluated(study_of(task, epsilon=3), tables, random)
    assert found["all"] == found["external"] == found["c"]
    assert "validation = 0" in found["a"]["auc"]["note"]
    assert results.summary.figures["unscored_sites"] == ["a", "b"]


def test_another_dataset_at_a_site_that_trained_is_said_to_be_so():
    tables, random = sites_of("binary", 100)
    task = task_of("binary", trained_at="a")
    task["trained"]["dataset"] = "earlier"
    study = study_of(task, unit="none")
    results, found = evaluated(study, tables, random)
    assert found["all"]["count"]["value"] == pytest.approx(300, abs=0.01)
    assert 'a trained the model on the dataset "earlier"' in results.summary.warnings["dataset"]
    methods = Validation(study.job, study.manifest, study.digest).methods(results.summary)
    assert "sites that had not trained" not in methods


def test_both_parts_are_charged_whoever_is_said_to_have_trained():
    for trainers in ("", "a", "abc"):
        job = job_of(task_of("binary", trained_at=trainers), epsilon=1)
        (query,) = queries_of(job, NO_MODEL).values()
        assert query.parts_charged(job.privacy) == ("training", "validation")


def test_without_privacy_a_site_must_consent_to_a_sum_that_may_be_its_own():
    policy = Policy(allow_no_privacy=True)
    for trainers, rules in {"": [], "abc": [], "ab": ["allow_unmasked"]}.items():
        job = job_of(task_of("binary", trained_at=trainers), unit="none")
        assert [it.rule for it in policy.refusals(job, "record", 0.0, "")] == rules


def test_published_settings_have_no_weights():
    job = job_of(task_of("binary")).model_dump(mode="json")
    assert job["task"]["trained"]["weights"] not in str(without_weights(job))


@pytest.mark.parametrize("privacy", [{"unit": "person", "epsilon": 50}, {"unit": "none"}])
def test_a_persons_repeated_rows_do_not_narrow_an_interval(privacy):
    study = study_of(task_of("binary"), **privacy)
    once, often = (evaluated(study, *sites_of("binary", 300, each=n))[1]["all"] for n in (1, 4))
    for end in ("value", "low", "high"):
        assert often["auc"][end] == pytest.approx(once["auc"][end], abs=0.005)


def test_what_the_noise_swamps_is_withheld_with_the_reason():
    tables, random = sites_of("binary", 20)
    results, found = evaluated(study_of(task_of("binary"), epsilon=0.5), tables, random)
    for name in ("auc", "calibration_slope", "sensitivity at 0.5"):
        assert found["all"][name]["value"] is None
        assert "privacy noise" in found["all"][name]["note"]
    assert "privacy noise" in results.summary.metrics_withheld["auc"]


def test_one_class_and_an_empty_cohort_give_reasons():
    tables, random = sites_of("binary", 50)
    study = study_of(task_of("binary"), unit="none")
    for value, why in {0.0: "no units of the second class", np.nan: "no units"}.items():
        same = {site: replace(it, target=np.full(50, value)) for site, it in tables.items()}
        auc = evaluated(study, same, random)[1]["all"]["auc"]
        assert (auc["value"], auc["note"]) == (None, f"there are {why}")


def figures_of(model, tensors, rows, noise, random, repeats=1):
    histogram = Histogram(model, None, private=True)
    left, right = histogram.vectors(tensors, Batch(rows.values, rows.target, rows.unknown))
    totals = (left.T @ right + random.normal(0, noise, histogram.shape) for _ in range(repeats))
    return [{it.metric: it.estimate for it in histogram.figures(t, noise).figures} for t in totals]


def test_risks_far_from_those_of_training_keep_their_slope_and_auc():
    model, tensors = model_of("binary")
    model = model.model_copy(update={"output_centre": [PRIOR - 3]})
    random = np.random.default_rng(0)
    rows = rows_of("binary", 5000, random, spread=0.4)
    expected = expected_of("binary", rows.values[:, 0], rows.target)
    shifted = replace(rows, values=rows.values + np.array([3, 0]))
    (found,) = figures_of(model, tensors, shifted, 1e-3, random)
    assert found["calibration_slope"].value == pytest.approx(
        expected["calibration_slope"], abs=0.015
    )
    assert found["auc"].value == pytest.approx(expected["auc"], abs=0.001)


@pytest.mark.slow
def test_the_stated_noise_is_the_real_one_and_withholding_favours_no_value():
    random = np.random.default_rng(0)
    runs = figures_of(*model_of("binary"), rows_of("binary", 1500, random), 4.0, random, 80)
    for name in ("auc", "brier", "sensitivity", "precision", "calibration_intercept"):
        stated = np.mean([it[name].noise for it in runs])
        assert np.std([it[name].value for it in runs]) == pytest.approx(stated, rel=0.25), name

    # The precision of so few units is at the limit of what is given.
    given = []
    for _ in range(60):
        (run,) = figures_of(*model_of("binary"), rows_of("binary", 170, random), 2.0, random)
        given += [] if run["precision"].withheld else [run["precision"]]
    many = rows_of("binary", 100_000, random)
    truth = many.target[many.values[:, 0] + PRIOR >= 0].mean()
    assert len(given) > 10
    assert np.mean([it.low <= truth <= it.high for it in given]) > 0.85


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("binary", {"by": "outcome"}, "is the model's target"),
        ("binary", {"by": "marker"}, "Cut a number"),
        ("binary", {"by": "sexx"}, "Is it 'sex'"),
        ("binary", {"by": "sex", "columns": {"sex": {"categories": ["F"]}}}, "already describes"),
        ("binary", {"by": "x", "columns": {"x": {"categories": [1], "missing": [9]}}}, "`missing`"),
        ("binary", {"thresholds": [20.0]}, "a probability"),
        ("number", {"thresholds": [0.2]}, "two classes"),
        ("binary", {"trained_at": "abc", "validation": 0.0}, "Add a site that did not train"),
    ],
)
def test_a_wrong_job_is_refused_with_the_remedy(kind, keys, message):
    with pytest.raises(ValueError, match=message):
        job_of(task_of(kind, **keys))
