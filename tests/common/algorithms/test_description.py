import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW

from blindsum.jobs.submission import Submission
from blindsum.simulation import in_memory
from blindsum_common.algorithms.description.moments import Moments
from blindsum_common.algorithms.description.shares import Shares
from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.secagg.aggregate import NoisyTotal
from blindsum_common.settings.columns import PlainSchema
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.reading.rows import Rows, read_rows
from blindsum_common.tabular.settling.settle import settle
from support.in_process import Federation
from support.studies import table_study

ARM = {"arm": {"categories": ["a", "b", "c"]}}
AGE = {"age": {"min": 0, "max": 110}}
COST = {"cost": {"min": 0, "max": 1e9}}
CHANGE = {"change": {"min": -50, "max": 50}}
STAGE = {"stage": {"categories": ["I", "II", "III"]}}
EXACT = {"unit": "none"}


def job_of(columns, by=None, **privacy):
    task = {"kind": "describe", "columns": columns, "by": by}
    raw = {"name": "n", "dataset": "d", "sites": ["x", "y", "z"], "task": task}
    return Job.model_validate(raw | {"privacy": privacy})


def cohort(count, seed=0):
    """Nobody is in arm c."""
    random = np.random.default_rng(seed)
    arm = random.choice(["a", "b", None], count, p=[0.5, 0.45, 0.05])
    stage = random.choice(["I", "II", "III", None], count, p=[0.5, 0.3, 0.1, 0.1])
    age = random.normal(60 + 5 * (arm == "b"), 12).round().clip(0, 110)
    columns = {
        "arm": arm,
        "age": np.where(random.random(count) < 0.1, np.nan, age),
        "cost": random.lognormal(6, 1, count),
        "change": random.normal(-3, 10, count).clip(-50, 50),
        "stage": np.where((arm == "b") & (random.random(count) < 0.2), "III", stage),
    }
    return pd.DataFrame(columns)


def rows_of(table, columns):
    values = np.empty((len(table), len(columns)))
    unknown = np.zeros((len(table), len(columns) + 1), bool)
    for place, (name, column) in enumerate(columns.items()):
        cells = table[name]
        if "categories" in column:
            cells = cells.map({it: n for n, it in enumerate(column["categories"])})
        values[:, place], unknown[:, place] = cells, cells.isna() & table[name].notna()
    persons = pd.factorize(table["who"])[0] if "who" in table else None
    return Rows(values, np.zeros(len(table)), persons, unknown=unknown)


def describe(table, columns, by=None, seed=0, **privacy):
    """The summary, and the lines by group, column and statistic."""
    study = Study.parse("job", Submission.build(job_of(columns, by, **privacy), Path()).package)
    parts = np.array_split(np.arange(len(table)), 3)
    tables = {site: rows_of(table.iloc[it], columns) for site, it in zip("xyz", parts, strict=True)}
    results = in_memory.run_in_memory(study, tables, np.random.default_rng(seed))
    lines = pd.read_csv(io.BytesIO(results.files["description.csv"]))
    assert [*lines] == ["group", "column", "statistic", "value", "low", "high", "note"]
    assert (lines["value"].isna() == lines["note"].notna()).all()
    found = {(it.group, it.column, it.statistic): it for it in lines.fillna("").itertuples()}
    assert len(found) == len(lines)
    return results.summary, found


def yang_dalton(first, second):
    first, second = first[1:], second[1:]
    covariance = (np.diag(first + second) - np.outer(first, first) - np.outer(second, second)) / 2
    return np.sqrt((second - first) @ np.linalg.solve(covariance, second - first))


@pytest.mark.parametrize("count", [23, 700])
def test_without_noise_the_figures_are_those_of_pandas(count):
    table = cohort(count)
    summary, lines = describe(table, ARM | AGE | COST | CHANGE | STAGE, "arm", **EXACT)
    groups = {"all": table, **dict([*table.groupby("arm")])}
    for group, rows in groups.items():
        assert lines[group, "", "count"].value == len(rows)
        for name, tolerance in {"age": 0, "cost": 0.05, "change": 1e-4}.items():
            values, mean = rows[name].dropna(), lines[group, name, "mean"]
            expected = [values.mean(), *DescrStatsW(values).tconfint_mean()]
            assert [mean.value, mean.low, mean.high] == pytest.approx(expected, rel=1e-5)
            assert lines[group, name, "sd"].value == pytest.approx(values.std(), rel=1e-5)
            assert lines[group, name, "missing"].value == pytest.approx(rows[name].isna().mean())
            quartiles = [lines[group, name, it].value for it in ("q1", "median", "q3")]
            assert quartiles == pytest.approx([*values.quantile([0.25, 0.5, 0.75])], abs=tolerance)
        for stage, number in rows["stage"].value_counts().items():
            share, total = lines[group, "stage", stage], rows["stage"].count()
            expected = [number / total, *proportion_confint(number, total, method="wilson")]
            assert [share.value, share.low, share.high] == pytest.approx(expected)

    a, b = groups["a"], groups["b"]
    smd = (b["age"].mean() - a["age"].mean()) / np.sqrt((a["age"].var() + b["age"].var()) / 2)
    assert lines["b", "age", "smd"].value == pytest.approx(smd, rel=1e-5)
    shares = [it["stage"].value_counts(normalize=True).reindex(["I", "II", "III"]) for it in (a, b)]
    expected = yang_dalton(*(it.fillna(0).to_numpy() for it in shares))
    assert lines["b", "stage", "smd"].value == pytest.approx(expected)
    assert lines["c", "age", "mean"].note == "not estimable: there are no values"
    assert summary.figures["ungrouped"]["value"] == table["arm"].isna().sum()
    assert (summary.rounds, summary.warnings) == (3, {})


def test_the_interval_of_a_median_is_between_the_usual_order_statistics():
    table = pd.DataFrame({"age": np.arange(1.0, 101)})
    median = describe(table, AGE, **EXACT)[1]["all", "age", "median"]
    assert (median.value, median.low, median.high) == (50.5, 40, 61)


def test_a_constant_has_no_spread_and_one_value_no_standard_deviation():
    table = pd.DataFrame({"arm": [*"aaabbbc"], "cost": 7.0})
    _, lines = describe(table, ARM | COST, "arm", **EXACT)
    assert [lines["a", "cost", it].value for it in ("sd", "q1", "q3")] == [0, 7, 7]
    assert "no variation" in lines["b", "cost", "smd"].note
    assert "only one value" in lines["c", "cost", "sd"].note


def test_a_site_that_joins_for_the_last_sum_gives_no_wrong_figure(monkeypatch):
    answer = in_memory.RowQuery.answer

    def late(self, units, request, given, persons):
        present = given.site != "z" or request.round == 3
        return answer(self, units, request, given, persons) * present

    monkeypatch.setattr(in_memory.RowQuery, "answer", late)
    table = pd.DataFrame({"cost": np.r_[np.arange(100.0), 1e6 + np.arange(50)]})
    _, lines = describe(table, COST, **EXACT)
    assert lines["all", "", "count"].value == 150
    assert all("sites changed" in lines["all", "cost", it].note for it in ("mean", "q3"))


@pytest.mark.slow
def test_with_noise_the_intervals_cover_the_population_and_are_not_much_too_wide():
    population, columns = cohort(100_000), ARM | CHANGE | STAGE
    _, truth = describe(population, columns, "arm", **EXACT)
    errors = {"mean": [], "sd": [], "q1": [], "II": [], "smd": []}
    for seed in range(60):
        _, lines = describe(population.sample(1500, random_state=seed), columns, "arm", seed)
        for key, it in lines.items():
            if key[0] != "c" and key[2] in errors:
                true = truth[key].value
                end = it.high if true > it.value else it.low
                errors[key[2]].append((true - it.value) / (end - it.value))
    for found in errors.values():  # Each is an error over the interval's reach to that side.
        assert np.mean(np.array(found) <= 1) > 0.89
        assert np.median(found) > 0.22


def test_an_amount_with_wide_bounds_gets_useful_figures_and_the_range_is_stated():
    table = cohort(8000)
    summary, lines = describe(table, COST)
    for statistic, true in {"median": table["cost"].median(), "mean": table["cost"].mean()}.items():
        line = lines["all", "cost", statistic]
        assert 0.85 * true < line.low < true < line.high < 1.15 * true
    assert "cost 0 to" in summary.warnings["narrowed bounds"]


def test_rare_values_among_zeros_are_not_clipped_away():
    table = pd.DataFrame({"age": np.r_[np.zeros(5000), np.full(10, 100)]})
    summary, lines = describe(table, AGE)
    assert lines["all", "age", "mean"].low < table["age"].mean() < lines["all", "age", "mean"].high
    assert lines["all", "age", "q3"].value == 0
    assert not summary.warnings


def test_noise_does_not_inflate_the_difference_of_categories():
    random, counts = np.random.default_rng(0), np.full(10, 200.0)
    tilted = counts * np.linspace(0.6, 1.4, 10)

    def noisy(counts):
        counts = counts + random.normal(0, 25, 10)
        return Shares(counts, counts.sum(), 25**2, 10 * 25**2, 25**2)

    found = [noisy(tilted).difference(noisy(counts)).value for _ in range(300)]
    expected = yang_dalton(counts / 2000, tilted / 2000)
    assert np.sqrt(np.mean(np.square(found))) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(("count", "privacy"), [(0, EXACT), (0, {}), (30, {"epsilon": 0.5})])
def test_an_empty_or_swamped_cohort_gives_counts_and_nothing_else(count, privacy):
    summary, lines = describe(cohort(count), ARM | AGE | STAGE, "arm", **privacy)
    assert all(it.note.startswith("not estimable: ") for it in lines.values() if it.column)
    assert lines["all", "", "count"].low <= count <= lines["all", "", "count"].high
    assert "empty cohort" in summary.warnings


@pytest.mark.parametrize("privacy", [EXACT, {}])
def test_clipped_values_and_unknown_text_are_counted_and_warned_of(privacy):
    table = cohort(2000)
    assert not describe(table, AGE | STAGE, **privacy)[0].warnings
    table.loc[:149, ["age", "stage"]] = [999, "lll"]
    summary, lines = describe(table, AGE | STAGE, **privacy)
    for found in (summary.figures["clipped"]["age"], summary.figures["unknown"]["stage"]):
        assert found["low"] <= 150 <= found["high"] < 200
    assert "age" in summary.warnings["clipped values"]
    assert "stage" in summary.warnings["unknown cells"]
    mean = lines["all", "age", "mean"]
    assert mean.low < table["age"].clip(0, 110).mean() < mean.high


def test_labels_that_are_reserved_words_stay_distinct():
    labels = ["mean", "missing", "kind=mean", "=1+1"]
    table = pd.DataFrame({"arm": ["all", "some"] * 4, "kind": labels * 2})
    columns = {"arm": {"categories": ["all", "some"]}, "kind": {"categories": labels}}
    summary, lines = describe(table, columns, "arm", **EXACT)
    assert (lines["all", "", "count"].value, lines["arm=all", "", "count"].value) == (8, 4)
    names = [key[2] for key in lines if key[:2] == ("all", "kind")]
    assert names == ["kind=kind=mean", "kind=missing", "kind=mean", "'=1+1", "missing"]
    assert "no category in common" in lines["some", "kind", "smd"].note
    assert summary.rounds == 1


def test_by_site_each_site_is_a_group():
    table = cohort(90)
    summary, lines = describe(table, AGE, "site", **EXACT)
    assert lines["y", "age", "median"].value == table["age"][30:60].median()
    assert summary.headlines == ["Rows: 90", "By site: x: 30, y: 30, z: 30"]
    assert job_of(AGE, "site").task.shows_sites
    assert not job_of({"Site": ARM["arm"]}, "site").task.shows_sites


def test_under_person_privacy_each_person_weighs_one():
    who = np.repeat(np.arange(600), [1, 5] * 300)
    table = pd.DataFrame({"who": who, "age": np.where(who % 2, 80.0, 20.0)})
    summary, lines = describe(table, AGE, unit="person", epsilon=100)
    assert lines["all", "", "count"].value == pytest.approx(600, abs=3)
    assert lines["all", "age", "mean"].value == pytest.approx(50, abs=0.5)
    assert summary.headlines[0].startswith("People: ")
    assert "weight of one" in algorithm_of(job_of(AGE, unit="person")).methods(summary)


@pytest.mark.parametrize(
    ("job", "epsilon", "sums"),
    [
        (job_of({}), 0.1, 1),
        (job_of(ARM, "ARM"), 0.1, 1),
        (job_of({}, epsilon=1), 1, 1),
        (job_of({}, **EXACT), None, 1),
        (job_of(ARM), 3, 1),
        (job_of(ARM | AGE, "arm"), 3, 3),
    ],
)
def test_only_a_feasibility_count_has_a_small_epsilon_and_all_of_it_is_used(job, epsilon, sums):
    queries = algorithm_of(job).queries()
    assert (job.privacy.epsilon, len(queries)) == (epsilon, sums)
    assert sum(it.budget_share for it in queries) == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("columns", "by", "message"),
    [
        (ARM, "arn", "Is it 'arm'"),
        (AGE, "age", "needs a column of up to 100 categories"),
        (AGE | {"Age": AGE["age"]}, None, "listed twice"),
        ({" ": AGE["age"]}, None, "has no name"),
        ({f"c{n}": AGE["age"] for n in range(201)}, None, "up to 200 columns"),
        ({k: {"categories": [*range(n)]} for k, n in [("g", 100), ("h", 10_000)]}, "g", "limit"),
    ],
)
def test_a_wrong_job_is_refused_with_its_cause(columns, by, message):
    with pytest.raises(ValidationError, match=message):
        job_of(columns, by)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_table_is_counted_with_no_columns(kind, tmp_path):
    getattr(cohort(50), f"to_{kind}")(path := tmp_path / f"table.{kind}", index=False)
    rows = read_rows(path, open_table(path, settle(path).form), PlainSchema({}))
    assert rows.values.shape == (50, 0)


def test_a_federation_counts_its_rows_for_a_small_charge(tmp_path):
    job, sites = table_study(tmp_path, rows=400)
    job.write_text('name = "count"\ndataset = "clinic"\n[task]\nkind = "describe"')
    federation = Federation(job, sites)
    summary = federation.run()
    assert (summary.state, summary.rounds, summary.rounds_planned) == ("finished", 1, 1)
    [line] = pd.read_csv(io.BytesIO(federation.files["description.csv"])).itertuples()
    assert abs(line.value - 1200) < 1.5 * (line.high - line.low) < 400
    assert 0.09 < summary.epsilon <= 0.1
    assert federation.budget("a").epsilon_spent < 0.1001


def test_noise_never_turns_values_that_vary_into_a_mean_at_a_bound_or_no_deviation():
    ranges, edge = np.array([[0.0, 1e5]]), np.array([[140.0, -6.0, -2.0]])
    second, fourth = NoisyTotal(edge, 4.0), NoisyTotal(np.zeros((1, 5)), 10.0)
    found = Moments.of(second, fourth, ranges, (0.0, 1e5), spread=3e4)
    assert found.mean.withheld
    assert found.sd.withheld


def test_without_noise_no_site_sends_its_own_count_of_a_cohort(tmp_path):
    job, sites = table_study(tmp_path, rows=50)
    job.write_text('name = "n"\ndataset = "d"\ndata.where = "age > 50"\ntask.kind = "describe"')
    federation = Federation(job, sites, {"privacy.unit": "none"})
    count = federation.run().figures["counts"]["all"]["value"]
    assert count == sum((pd.read_csv(path).age > 50).sum() for path in sites.values()) > 20
    frames = "".join(str(frame) for site in sites for frame in federation.received[site])
    assert {*re.findall(r"units: (\d+)", frames)} == {"1"}
