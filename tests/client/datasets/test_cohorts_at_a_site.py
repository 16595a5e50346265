"""What a site accepts of a job with `[data]`, and which units it then has."""

import numpy as np
import pytest

from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration, require_columns
from blindsum_client.executors.tabular.table import SiteTable
from blindsum_client.policy.rules import RefusalError
from blindsum_common.job.spec import Job
from support.cohorts import JOB, in_cohort, job_with, write, write_stays

KEY = bytes(32)


def test_dates_are_settled_when_a_table_is_added_and_the_check_counts_the_cohort(site, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB)
    columns = write_stays(path := tmp_path / "t.csv", 200, spelling="%d/%m/%y")
    assert "does not show how the dates in 'admitted', 'discharged'" in site.add(path)
    assert "`blindsum client update` with --dates day-first" in site.check(job, status=1)
    assert "Dates: 'admitted' (day-first)" in site.update(path, "--dates", "day-first")
    assert "Settled with --dates day-first" in site.update(path)
    assert f"{in_cohort(columns).sum()} of 200 rows pass data.where" in site.check(job)


def test_a_registration_from_before_dates_refuses_only_jobs_that_may_need_them(site, tmp_path):
    write(path := tmp_path / "t.csv", x=[1], y=[0], a=["2020-01-31"], b=["2020-02-05"], n=[7])
    site.add(path)
    stored = site.dataset.registration.model_dump(mode="json")
    del stored["form"]["dates"], stored["form"]["last_year"], stored["options"]["dates"]
    old = Registration.model_validate(stored)
    require_columns(job_with("n + 1 > 3 AND n < x AND a IS NOT NULL"), "north", old)
    for where in ("YEAR(a) = 2020", "b - a > 3", "a + 1 < b", "COALESCE(a, b) > '2020-01-01'"):
        with pytest.raises(RefusalError, match="registered before") as refusal:
            require_columns(job_with(where), "north", old)
        assert "client update" in refusal.value.remedy


def test_an_expression_reaches_only_offered_columns(site, tmp_path):
    write(path := tmp_path / "t.csv", who=["p", "q"], x=[1, 0], y=[0, 1], hiv=[0, 1], z=[1, 2])
    site.add(path, "--person", "who", "--keep-back", "hiv")
    registration = site.dataset.registration
    path.unlink()
    refused = [
        (job_with("HIV = 1"), "keeps back 'HIV'"),
        (job_with(x="LEFT(who, 1) = 'p'"), "keeps back 'who'"),
        (job_with(unused="CASE WHEN FALSE THEN hiv END"), "keeps back 'hiv'"),
        (job_with("w > 1"), "has no 'w'"),
    ]
    for job, message in refused:
        with pytest.raises(RefusalError, match=message):
            require_columns(job, "north", registration)
    narrow = registration.model_copy(update={"max_columns": 2})
    require_columns(job_with(x="z"), "north", narrow)
    with pytest.raises(RefusalError, match="at most 2 columns"):
        require_columns(job_with("z > 1"), "north", narrow)


def test_a_derivation_named_like_a_kept_back_column_does_not_read_it(site, tmp_path):
    write(path := tmp_path / "t.csv", x=[1, 1], y=[0, 1], z=[0.25, 0.5])
    site.add(path, "--keep-back", "x")
    assert site.rows(job_with(x="z").schema_at("north")).values.tolist() == [[0.25], [0.5]]


@pytest.mark.parametrize("person", [None, "who"])
def test_a_filter_leaves_each_unit_in_the_part_where_it_was(site, tmp_path, person):
    random = np.random.default_rng(0)
    x = random.integers(0, 40, 300)  # Many rows are equal.
    write(path := tmp_path / "t.csv", x=x, y=x % 2, who=x % 25)
    site.add(path, *(["--person", person] if person else ["--one-row-each"]))

    def held_out(where):
        raw = job_with(where).model_dump(include={"name", "dataset", "task", "data"})
        job = Job.model_validate(
            raw | {"privacy": {"person": person}, "training": {"validation": 0.4}}
        )
        rows = read_registered(
            path, site.dataset.registration, job.schema_at(""), person=person, content_key=KEY
        )
        parts = SiteTable(rows, job, KEY).parts
        places = np.arange(300) if rows.cohort is None else np.flatnonzero(rows.cohort)
        assert len(parts.whole.examples) == len(places)
        return {*places[parts.validation.examples].tolist()}

    assert held_out("x >= 15") == {row for row in held_out(None) if x[row] >= 15} != set()
    assert held_out("x > 99") == set()
