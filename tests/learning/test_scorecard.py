"""Metrics read from a sum, against scikit-learn's."""

import math

import numpy as np
import pytest
from sklearn import metrics

from blindsum.job.spec import Job
from blindsum.metrics import Scorecard, higher_is_better
from tables.clinic import TARGETS, job_of

NO_DP = {"unit": "none"}
PYTHON_JOB = Job.model_validate(
    {
        "name": "images",
        "dataset": "images",
        "task": {
            "kind": "python",
            "entry": "task.py:Task",
            "metrics": {"dice": {}, "error": {"min": -5, "max": 5, "better": "lower"}},
        },
    }
)


def classified(count=4000, prevalence=0.3, separation=1.2):
    """Each example's values, as a calibrated binary classifier gives them, and its probability."""
    random = np.random.default_rng(0)
    positive = random.random(count) < prevalence
    score = separation * random.normal((positive - 0.5) * separation)
    chance = 1 / (1 + np.exp(-score) * (1 - prevalence) / prevalence)
    loss = -np.log(np.where(positive, chance, 1 - chance))
    correct = (chance > 0.5) == positive
    values = {"loss": loss, "log_loss": loss, "correct": correct}
    return values | {"score": score, "positive": positive}, chance


def regressed():
    squared = np.random.default_rng(0).normal(0, 0.15, 4000) ** 2
    return {"loss": squared, "squared_error": squared}


def read(card, values):
    return card.read(card.rows(values).sum(axis=0), 0.0)


@pytest.mark.parametrize("prevalence", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("separation", [0.2, 1.2, 3.0])
def test_exact_metrics_match_scikit_learn(prevalence, separation):
    values, chance = classified(prevalence=prevalence, separation=separation)
    found, truth = read(Scorecard(job_of(privacy=NO_DP), math.inf), values), values["positive"]
    assert found["loss"].value == pytest.approx(metrics.log_loss(truth, chance))
    assert found["accuracy"].value == pytest.approx(metrics.accuracy_score(truth, chance > 0.5))
    assert found["auc"].value == pytest.approx(metrics.roc_auc_score(truth, chance), abs=0.005)


@pytest.mark.parametrize(("resolution", "bias"), [(2000, 0.005), (200, 0.02)])
def test_the_fewer_bins_under_privacy_bias_the_auc_little(resolution, bias):
    values, chance = classified()
    found = read(Scorecard(job_of(), resolution), values)["auc"].value
    assert found == pytest.approx(metrics.roc_auc_score(values["positive"], chance), abs=bias)


@pytest.mark.parametrize("privacy", [NO_DP, {}])
def test_rmse_is_in_the_targets_units(privacy):
    values = regressed()
    errors = 50 * np.sqrt(values["squared_error"])
    found = read(Scorecard(job_of("number", privacy=privacy), 500), values)["rmse"].value
    assert found == pytest.approx(metrics.root_mean_squared_error(errors * 0, errors))


@pytest.mark.parametrize("privacy", [NO_DP, {}])
def test_one_class_has_no_auc_and_no_rows_have_no_metrics(privacy):
    card, values = Scorecard(job_of(privacy=privacy), 500), classified()[0]
    found = read(card, {name: column[values["positive"]] for name, column in values.items()})
    assert found["auc"].value is None
    assert found["accuracy"].value is not None
    found = read(card, {name: column[:0] for name, column in values.items()})
    assert [estimate.value for estimate in found.values()] == [None] * 3


@pytest.mark.parametrize("kind", TARGETS)
def test_the_reported_noise_is_the_measured_spread(kind):
    job, noise, random = job_of(kind), 12.0, np.random.default_rng(1)
    card = Scorecard(job, 4000 / noise)
    total = card.rows(regressed() if kind == "number" else classified()[0]).sum(axis=0)
    draws = [card.read(random.normal(total, noise), noise) for _ in range(1000)]
    assert list(draws[0]) == job.metric_names
    for name, exact in card.read(total, 0.0).items():
        values, reported = np.array([(draw[name].value, draw[name].noise) for draw in draws]).T
        assert reported.mean() == pytest.approx(values.std(), rel=0.1)
        assert values.mean() == pytest.approx(exact.value, abs=values.std() / 5)


@pytest.mark.parametrize("job", [*map(job_of, TARGETS), PYTHON_JOB], ids=[*TARGETS, "python"])
@pytest.mark.parametrize("resolution", [0, 30, 1e9])
def test_hostile_values_stay_within_the_bound(job, resolution):
    random, card = np.random.default_rng(0), Scorecard(job, resolution)
    names = ["loss", "log_loss", "squared_error", "correct", "score", "positive", "dice", "error"]
    hostile = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, -1, 0, 0.5, 1, 7]
    rows = card.rows({name: random.choice(hostile, 3000) for name in names})
    assert rows.shape == (3000, card.length)
    assert np.linalg.norm(rows, axis=1).max() == pytest.approx(card.bound)
    for total in random.choice(hostile[3:], (200, card.length)):
        for estimate in card.read(total, 1.0).values():
            assert math.isfinite(estimate.noise + (estimate.value or 0))


def test_a_python_tasks_metrics_are_clipped_means():
    values = {"loss": [1, 99, np.nan], "dice": [0.2, 0.6, 1], "error": [-9, 1, 0]}
    found = {name: e.value for name, e in read(Scorecard(PYTHON_JOB, 100), values).items()}
    assert found == pytest.approx({"loss": 5.5, "dice": 0.4, "error": -2})
    assert [higher_is_better(PYTHON_JOB, name) for name in found] == [False, True, False]
