"""A table's statistics under a rule: near the plain sum if all are honest, and hard to ruin."""

import numpy as np
import pytest

from blindsum_common.algorithms.training.combining import table_statistics
from blindsum_common.algorithms.training.queries import STATISTICS
from blindsum_common.algorithms.training.screening import screen
from blindsum_common.job.spec import Job
from blindsum_common.secagg.aggregate import Aggregate, GroupTotal
from blindsum_common.tabular.preprocessing import number_moments
from blindsum_common.tabular.statistics import Faults, row_statistics
from blindsum_common.v1.sum_pb2 import Plan
from support.in_process import Federation
from support.studies import table_study

STEP = 2.0**-24
# The dose fills a hundredth of its bounds, so its variance is a small difference of large sums.
COLUMNS = {"dose": {"min": 0, "max": 1000}, "age": {"min": 0, "max": 100}}


def job_of(rule="median", tolerate=1):
    task = {"target": "y", "classes": ["no", "yes"], "columns": COLUMNS}
    aggregation = {"rule": rule, "tolerate": tolerate}
    return Job.model_validate(
        {"name": "j", "dataset": "d", "task": task, "aggregation": aggregation}
    )


TASK = job_of().task


def group(seed, rows=2000, dose=50.0, spread=5.0, events=0.03, unknown=0.0):
    random = np.random.default_rng(seed)
    values = random.normal([dose, 50], [spread, 12], (rows, 2))
    target, marks = (random.random(rows) < events).astype(float), np.zeros((rows, 3), bool)
    marks[:, -1] = random.random(rows) < unknown
    return row_statistics(TASK, values, np.where(marks[:, -1], np.nan, target), marks).sum(axis=0)


def pooled(groups, noise=0.0, **settings):
    plan = Plan(bits=64, roster=[{"site": "a"}], noise_shares=1)
    plan.segments.add(
        name=STATISTICS,
        length=len(groups[0]),
        step=STEP,
        noise=noise,
        limit=2.0**38,
        l2_sensitivity=np.inf,
    )
    totals = [
        GroupTotal(plan, np.rint(it / STEP).astype("<i8").view("<u8"), ["a"]) for it in groups
    ]
    return table_statistics(job_of(**settings), Aggregate(totals))


def assert_sound(values, rows):
    mean, deviation = number_moments(TASK, values, 0.0)["dose"]
    assert mean == pytest.approx(50, abs=5)
    assert deviation == pytest.approx(5, rel=0.5)
    assert 0.012 < Faults.of(TASK, values, 0.0).classes["yes"].value / values[0] < 0.06
    assert 0.6 * rows < values[0] < 1.8 * rows
    assert not screen(TASK, values, 0.0)


def test_the_mean_takes_the_plain_sum():
    groups = [group(0), group(1), 50 * group(2, dose=900)]
    values, noise = pooled(groups, 2.0, rule="mean")
    np.testing.assert_allclose(values, np.sum(groups, axis=0), atol=1e-6)
    assert noise == pytest.approx(2 * 3**0.5)


def test_honest_groups_that_are_alike_keep_their_counts_and_scaling():
    groups = [group(seed, rows) for seed, rows in enumerate([900, 2000, 3000, 1500, 5000])]
    values, plain = pooled(groups)[0], np.sum(groups, axis=0)
    np.testing.assert_allclose(values[:3], plain[:3])
    for name, moments in number_moments(TASK, plain, 0.0).items():
        assert number_moments(TASK, values, 0.0)[name] == pytest.approx(moments, rel=0.01)


LIES = {
    "a million rows": 500 * group(9, dose=900, events=1),
    "a million likely rows": 500 * group(9),
    "minus the others": -2 * group(9),
    "nothing": 0 * group(9),
    "unknown targets": group(9, unknown=0.01),
    "only unknown targets": 500 * group(9, unknown=1),
}


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize(("honest", "bad"), [(2, 1), (6, 2), (30, 5)])
def test_bad_groups_cannot_ruin_the_total(lie, honest, bad):
    groups = [*map(group, range(honest)), *[LIES[lie]] * bad]
    assert_sound(pooled(groups, tolerate=bad)[0], 2000 * len(groups))


@pytest.mark.parametrize("unusual", [{}, {"dose": 52, "spread": 0}])
def test_no_change_to_one_coordinate_ruins_the_total(unusual):
    honest = [group(0), group(1), group(2), group(3, **unusual)]
    for place in range(len(honest[0])):
        for change in np.outer([-1, 1], [0.1, 0.5, 2, 30, 300, 1e6]).ravel():
            lie = group(9)
            lie[place] += change
            assert_sound(pooled([*honest, lie])[0], 10_000)


def test_a_fault_that_all_groups_have_is_still_counted():
    for share in (0.3, 1.0):
        values, _ = pooled([group(seed, unknown=share) for seed in range(3)])
        assert Faults.of(TASK, values, 0.0).unknown_targets.value == pytest.approx(
            6000 * share, rel=0.05
        )


@pytest.mark.parametrize("noise", [10.0, 1000.0])
def test_the_noise_is_not_understated(noise):
    random, groups = np.random.default_rng(0), np.array([group(0)] * 5)
    draws = [pooled(groups + random.normal(0, noise, groups.shape), noise) for _ in range(100)]
    errors = np.array([(values - groups.sum(axis=0)) / stated for values, stated in draws])
    assert 0.7 < np.sqrt(np.mean(errors**2)) < 1.05


def test_a_site_with_a_huge_false_table_does_not_scale_the_job(tmp_path):
    job, sites = table_study(tmp_path, "abc", 100)
    sites["c"].write_text("age,marker,sex,outcome\n" + "100,5,F,ill\n" * 5000)
    settings = {"privacy.unit": "none", "training.rounds": 1, "aggregation.protocol": "none"}
    federation = Federation(job, sites, settings | {"aggregation.rule": "median"})
    sent = []

    def watch(site, frame):
        if frame.input.name == "statistics":
            sent.append(np.frombuffer(frame.input.data))

    federation.downward = watch
    assert federation.run().state == "finished"
    mean, deviation = number_moments(federation.simulated.submission.job.task, sent[0][1:], 0)[
        "age"
    ]
    assert (mean, deviation) == pytest.approx((55, 20), abs=5)


@pytest.mark.slow
def test_statistics_from_too_few_groups_are_asked_for_again_and_never_used(tmp_path):
    settings = {"privacy.unit": "none", "aggregation.rule": "median"}
    federation = Federation(*table_study(tmp_path, "abcdefghi", 30), settings)

    def spoil(site, frame):
        if site == "a" and frame.contribution.HasField("upload"):
            frame.contribution.failure.rule = "dropout"

    federation.upward = spoil
    summary = federation.run()
    assert (summary.state, summary.rounds) == ("failed", 0)
    assert "3 times, too few groups" in summary.detail
    assert "use 12 sites" in summary.detail
