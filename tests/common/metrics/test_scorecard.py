"""Metrics read from a sum, against scikit-learn's."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from blindsum_common.job.spec import Job
from blindsum_common.metrics import Scorecard, higher_is_better, scores_of
from support.clinic import TARGETS, job_of
from support.sweeps import slow_except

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


def classified(count=4000, prevalence=0.3, separation=1.2, seed=0):
    """Each example's values, as a calibrated binary classifier gives them, and its probability."""
    random = np.random.default_rng(seed)
    positive = random.random(count) < prevalence
    score = separation * random.normal((positive - 0.5) * separation)
    chance = 1 / (1 + np.exp(-score) * (1 - prevalence) / prevalence)
    loss = -np.log(np.where(positive, chance, 1 - chance))
    correct = (chance > 0.5) == positive
    values = {"loss": loss, "log_loss": loss, "correct": correct}
    return values | {"score": score, "positive": positive}, chance


def regressed(count=4000, seed=0):
    squared = np.random.default_rng(seed).normal(0, 0.15, count) ** 2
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
    assert (found["auc"].value, found["auc"].withheld[-9:]) == (None, "one class")
    assert found["accuracy"].value is not None
    found = read(card, {name: column[:0] for name, column in values.items()})
    assert [estimate.value for estimate in found.values()] == [None] * 3


@pytest.mark.parametrize("kind", slow_except(TARGETS, "multiclass", "number"))
def test_the_reported_noise_is_the_measured_spread(kind):
    job, noise, random = job_of(kind), 6.0, np.random.default_rng(1)
    card = Scorecard(job, 4000 / noise)
    total = card.rows(regressed() if kind == "number" else classified()[0]).sum(axis=0)
    draws = [card.read(random.normal(total, noise), noise) for _ in range(1000)]
    assert list(draws[0]) == job.task.metric_names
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
    assert np.linalg.norm(rows, axis=1).max() <= card.bound + 1e-12
    for total in random.choice(hostile[3:], (200, card.length)):
        for estimate in card.read(total, 1.0).values():
            assert math.isfinite(estimate.noise + (estimate.value or 0))


def test_a_python_tasks_metrics_are_clipped_means():
    values = {"loss": [1, 99, np.nan], "dice": [0.2, 0.6, 1], "error": [-9, 1, 0]}
    values = {name: column * 50 for name, column in values.items()}
    found = {name: e.value for name, e in read(Scorecard(PYTHON_JOB, 100), values).items()}
    assert found == pytest.approx({"loss": 5.5, "dice": 0.4, "error": -2})
    assert [higher_is_better(PYTHON_JOB, name) for name in found] == [False, True, False]


@pytest.mark.parametrize(
    ("losses", "withheld"), [([50, 1, 1], True), ([-2, -1, 0.5], True), ([8.5, 9, 10], False)]
)
def test_a_loss_beyond_its_bounds_is_withheld_with_the_remedy(losses, withheld):
    values = {"loss": losses * 33, "dice": [1] * 99, "error": [0] * 99}
    scores = scores_of(read(Scorecard(PYTHON_JOB, 100), values))
    assert (scores.metrics["loss"] is None, scores.metrics["dice"]) == (withheld, pytest.approx(1))
    assert ("Widen task.metrics.loss" in "".join(scores.withheld_lines())) == withheld


def test_a_huge_loss_without_privacy_has_an_interval_and_leaves_the_other_slots_small():
    job = PYTHON_JOB.model_copy(update={"privacy": job_of(privacy=NO_DP).privacy})
    loss, card = np.random.default_rng(0).normal(1e12, 1e11, 400), Scorecard(job, math.inf)
    values = {"loss": loss, "dice": np.ones(400), "error": np.zeros(400)}
    found = read(card, values)
    assert found["loss"].high - found["loss"].low == pytest.approx(2 * 1.96 * 1e11 / 20, rel=0.1)
    assert 0.98 < found["dice"].low < found["dice"].high == 1
    assert np.sort(card.rows(values).max(axis=0))[-2] <= 1


@pytest.mark.parametrize("noise", [2.2, 0], ids=["epsilon 3", "no DP"])
@pytest.mark.parametrize(
    ("prevalence", "count"), slow_except([(0.3, 300), (0.02, 3000), (None, 1000)], (None, 1000))
)
def test_intervals_cover_the_truth_nineteen_times_in_twenty(prevalence, count, noise):
    def draw(count, seed):
        return classified(count, prevalence, seed=seed)[0] if prevalence else regressed(count, seed)

    truth = {"rmse": 50 * 0.15}
    if prevalence:  # Scores are normal in each class, 1.2 deviations apart.
        truth = {"auc": stats.norm.cdf(1.2 / 2**0.5), "accuracy": draw(10**6, 0)["correct"].mean()}
    job = job_of(*[] if prevalence else ["number"], privacy={} if noise else NO_DP)
    card, random = Scorecard(job, count / noise if noise else 1e3), np.random.default_rng(0)
    totals = (card.rows(draw(count, seed)).sum(axis=0) for seed in range(1, 601))
    studies = [card.read(random.normal(total, noise), noise) for total in totals]
    for name, true in truth.items():
        assert 0.92 <= np.mean([it[name].low <= true <= it[name].high for it in studies]) <= 0.98


def test_a_rare_outcomes_auc_has_little_noise_and_is_withheld_when_it_has_much():
    values, random = classified(2000, 0.02)[0], np.random.default_rng(0)

    def aucs(noise):
        card = Scorecard(job_of(), 2000 / noise)
        total = card.rows(values).sum(axis=0)
        return [card.read(random.normal(total, noise), noise)["auc"] for _ in range(200)]

    events = values["positive"].sum()
    assert np.std([it.value for it in aucs(2.2)]) < 1.25 * 2.2 / events
    assert sum("one class" in it.withheld for it in aucs(20)) > 180


def test_sites_that_say_how_large_they_are_get_a_narrower_interval():
    card = Scorecard(job_of(privacy={"unit": "site"}), 1000)
    mean = card.rows(classified()[0]).mean(axis=0)

    def width(examples):
        card.note_persons(mean, np.ones(examples, int))
        accuracy = card.read(30 * mean, 0.0)["accuracy"]
        return accuracy.high - accuracy.low

    assert width(4) == pytest.approx(10 * width(400), rel=0.05)


def test_without_privacy_a_persons_rows_are_worth_one_example():
    card = Scorecard(job_of(privacy=NO_DP), 1000)
    total = card.rows(classified(300)[0]).sum(axis=0)
    card.note_persons(repeated := 20 * total, np.full(300, 20))
    for name, once in card.read(total, 0.0).items():
        assert card.read(repeated, 0.0)[name].low == pytest.approx(once.low)


def test_the_auc_of_scores_that_crowd_into_few_bins_is_still_covered():
    values, chance = classified()
    card = Scorecard(job_of(), 400)
    total = card.rows(values | {"score": 0.05 * values["score"]}).sum(axis=0)
    found = card.read(total, 1.0)["auc"]
    assert found.value + 0.02 < metrics.roc_auc_score(values["positive"], chance) < found.high
