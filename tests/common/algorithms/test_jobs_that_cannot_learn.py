"""A job that would learn nothing, or something wrong, stops before it has spent much."""

import numpy as np
import pytest

from blindsum.jobs.planning import Conditions, plan_lines
from blindsum_common.algorithms.training.screening import screen
from blindsum_common.job.load import load_job
from blindsum_common.tabular.statistics import row_statistics, statistics_shape
from support.in_process import Federation
from support.studies import read_rows, table_study, write_rows

NO_DP = {"privacy.unit": "none"}
AGE, MARKER, SEX, OUTCOME = 1, 2, 3, 4


def change(path, column, new):
    header, *rows = read_rows(path)
    for row in rows:
        row[column] = new(row[column])
    write_rows(path, [header, *rows])


def assert_stopped_cheaply(federation, *words):
    summary = federation.run()
    assert (summary.state, summary.rounds) == ("failed", 0)
    assert all(word in summary.detail for word in words), summary.detail
    if summary.epsilon is not None:
        (account,) = federation.budget("a").accounts
        assert account.committed < 0.15 * account.reserved


@pytest.mark.parametrize("settings", [{}, NO_DP, {"privacy.person": "patient"}])
def test_classes_that_match_no_row_stop_the_job(tmp_path, settings):
    federation = Federation(*table_study(tmp_path), settings | {"task.classes": ["no", "yes"]})
    words = "has the values that" if settings == NO_DP else "is none of the job's classes in"
    assert_stopped_cheaply(federation, f"'outcome' {words}")


@pytest.mark.slow
def test_one_site_that_spells_a_class_otherwise_stops_the_job_until_that_is_settled(tmp_path):
    job, sites = table_study(tmp_path, rows=600)
    change(sites["c"], OUTCOME, lambda cell: cell.replace("well", "healthy"))
    assert_stopped_cheaply(Federation(job, sites), "'outcome'", "task.missing")

    both = {"task.classes": {"well": ["well", "healthy"], "ill": ["ill"]}}
    for settings in both, {"task.missing": ["healthy"]}:
        summary = Federation(job, sites, settings).run()
        assert (summary.state, summary.warnings.get("data")) == ("finished", None)
    summary = Federation(job, sites, {"task.max_unknown": 0.5}).run()
    assert summary.state == "finished"
    assert "none of the job's classes" in summary.warnings["data"]


def test_a_column_that_matches_nothing_is_named(tmp_path):
    study = table_study(tmp_path, rows=600)
    federation = Federation(*study, {"task.columns.sex.categories": [1, 2]})
    assert_stopped_cheaply(federation, "no value of 'sex'")


@pytest.mark.slow
def test_features_that_are_blank_beside_every_target_are_named(tmp_path):
    job, sites = table_study(tmp_path, rows=600)
    for path in sites.values():
        change(path, AGE, lambda cell: "")
    assert "'age' is blank" in Federation(job, sites).run().warnings["data"]
    for path in sites.values():
        for column in MARKER, SEX:
            change(path, column, lambda cell: "")
    assert_stopped_cheaply(Federation(job, sites), "'age', 'marker'", "join those first")


def test_one_class_in_all_rows_stops_a_job_without_noise(tmp_path):
    job, sites = table_study(tmp_path)
    for path in sites.values():
        change(path, OUTCOME, lambda cell: "well")
    assert_stopped_cheaply(Federation(job, sites, NO_DP), "one class in all rows")


def findings(task, values, target, unknown, random):
    noise = 6 * statistics_shape(task)[1]  # About the default's, with three sites.
    total = row_statistics(task, values, target, unknown).sum(axis=0)
    return screen(task, random.normal(total, noise), noise)


@pytest.mark.parametrize("rows", [0, 20, 300, 20_000])
def test_noise_alone_stops_next_to_no_job(tmp_path, rows):
    task, random = load_job(table_study(tmp_path)[0]).task, np.random.default_rng(rows)
    values, target = random.integers(2, size=(rows, 3)) * 1.0, random.random(rows) < 0.1
    found = [findings(task, values, target * 1.0, None, random) for _ in range(300)]
    assert sum(any(it.ruins for it in each) for each in found) == 0


def test_a_rare_class_that_one_site_spells_otherwise_is_found(tmp_path):
    task, random = load_job(table_study(tmp_path)[0]).task, np.random.default_rng(0)
    target, unknown = np.zeros(9000), np.zeros((9000, 4), bool)
    target[:120], target[120:190], unknown[120:190, -1] = 1, np.nan, True
    assert all(
        findings(task, np.zeros((9000, 3)), target, unknown, random)[0].ruins for _ in range(20)
    )


def test_a_clipped_target_is_reported(tmp_path):
    job, sites = table_study(tmp_path, rows=1000)
    text = job.read_text().replace('classes = ["well", "ill"]', "min = 20\nmax = 75")
    job.write_text(text.replace('"outcome"\nmin', '"age"\nmin').replace("age = {", "# {"))
    summary = Federation(job, sites).run()
    assert summary.state == "finished"
    assert "'age' is outside its min and max in about" in summary.warnings["data"]


@pytest.mark.parametrize("fewer_will_do", [False, True])
def test_a_named_sites_refusal_ends_the_job_unless_fewer_will_do(tmp_path, fewer_will_do):
    settings = {"sites": [*"abcd"]} | ({"aggregation.min_sites": 3} if fewer_will_do else {})
    federation = Federation(*table_study(tmp_path, "abcd"), settings)
    federation.folders["d"].policy.write_text("max_job_epsilon = 1")
    summary = federation.run()
    if fewer_will_do:
        assert (summary.state, summary.sites) == ("finished", [*"abc"])
    else:
        assert (summary.state, summary.epsilon) == ("failed", 0)
        assert "d refused (max_job_epsilon" in summary.detail
        assert [federation.budget(site).accounts for site in "abc"] == [[]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "warned"),
    [
        ({"task.rarest_share": 0.02}, True),
        ({"task.rarest_share": 0.2}, False),
        ({"task.rarest_share": 0.2, "privacy.epsilon": 0.3}, True),
    ],
)
def test_the_plan_warns_of_an_outcome_too_rare_for_its_epsilon(tmp_path, settings, warned):
    job = load_job(table_study(tmp_path)[0], settings)
    lines, warnings = plan_lines(job, tmp_path, Conditions([2000] * 3, 100, 30, None))
    assert any("each class needs about" in line for line in lines)
    assert any("too rare" in warning for warning in warnings) == warned


@pytest.mark.parametrize("noise", [0, 15])
def test_few_labelled_rows_or_a_rarely_listed_category_stop_no_job(tmp_path, noise):
    task = load_job(table_study(tmp_path)[0]).task
    target, unknown = np.full(100_000, np.nan), np.zeros((100_000, 4), bool)
    target[:4000], unknown[200:4000, 2] = np.arange(4000) % 2, True
    total = row_statistics(task, np.zeros((100_000, 3)), target, unknown).sum(axis=0)
    (finding,) = screen(task, total, noise)
    assert not finding.ruins
    assert "'sex'" in finding.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"task.kind": "regression"}, {"training.rounds": 1, "task.max_unknown": 1}]
)
def test_rows_without_a_target_can_far_outnumber_the_declared_ones(tmp_path, settings):
    job, sites = table_study(tmp_path, rows=1500)
    for path in sites.values():
        header, *rows = read_rows(path)
        write_rows(path, [header, *rows[:40], *([*row[:OUTCOME], ""] for row in rows[40:])])
    summary = Federation(job, sites, settings | {"privacy.epsilon": 9}).run()
    assert summary.state == "finished", summary.detail
