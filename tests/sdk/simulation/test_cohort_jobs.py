"""A job with `[data]`, from made-up rows through training to predictions on a raw table."""

import csv
import json

import numpy as np
import pytest

import blindsum
from blindsum.drafting import sample_rows
from blindsum.models import prediction, scoring
from blindsum.simulation.split import Split
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import PREPROCESSING_FILE
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.reading.rows import read_rows
from blindsum_common.tabular.settling.settle import load_rows
from support.cohorts import JOB, in_cohort, job_with, write, write_stays


@pytest.fixture
def job_file(tmp_path):
    (path := tmp_path / "job.toml").write_text(JOB)
    return path


@pytest.mark.slow
def test_a_model_is_trained_on_the_cohort_and_applied_to_a_raw_table(tmp_path, job_file):
    sites = {name: tmp_path / f"{name}.csv" for name in "abc"}
    write_stays(sites["a"], 400, 1)
    write_stays(sites["b"], 400, 2, spelling="%b %d, %Y")
    write_stays(sites["c"], 50, 3, oldest=60)  # It has nobody in the cohort.
    plain = {"privacy.unit": "none", "training.rounds": 15}
    summary = blindsum.simulate(
        job_file, sites, out := tmp_path / "out", overrides=plain, quiet=True
    )
    assert summary.sites == ["a", "b", "c"]
    assert "stay" in json.loads((out / PREPROCESSING_FILE).read_text())["data"]["derive"]

    with pytest.raises(blindsum.BlindsumError, match="no site that was asked has a row"):
        blindsum.simulate(
            job_file,
            sites,
            tmp_path / "none",
            overrides=plain | {"data.where": "age > 200"},
            quiet=True,
        )

    columns = write_stays(new := tmp_path / "new.csv", 300, 4, spelling="%Y-%m-%d")
    inside = int(in_cohort(columns).sum())
    evaluation = scoring.evaluate(out, new)
    assert evaluation.rows == inside
    assert evaluation.metrics["auc"] > 0.8

    def predicted(*without):
        write(new, **{name: it for name, it in columns.items() if name not in without})
        warnings = prediction.predict(out, new, tmp_path / "p.csv")
        return " ".join(warnings), (tmp_path / "p.csv").read_text().splitlines()

    warnings, lines = predicted("rankin")
    assert f"{300 - inside} of 300 rows are outside the cohort" in warnings
    assert len(lines) == 301
    assert all(line[0] in "TF" for line in lines[1:])
    warnings, same = predicted("rankin", "code")
    assert ("no 'code', so it is not known" in warnings, same) == (True, lines)


def test_the_sites_of_a_split_read_dates_as_the_whole_table_does(tmp_path, job_file):
    columns = write_stays(whole := tmp_path / "all.csv", 60, spelling="%m/%d/%y")
    job = load_job(job_file)
    with pytest.raises(InputError, match="--dates"):
        Split("even:20", whole, job, FormOptions(), tmp_path)
    split = Split("dirichlet:20", whole, job, FormOptions(dates="month-first"), tmp_path)
    parts = [read_rows(it, open_table(it, split.form), job.schema_at("")) for it in split.values()]
    stays = (columns["discharged"] - columns["admitted"]).astype(int)[in_cohort(columns)]
    found = np.concatenate([part.values[:, 1] for part in parts])
    np.testing.assert_allclose(np.sort(found), np.sort(np.log1p(stays)))


@pytest.mark.slow
def test_made_up_rows_are_in_the_cohort_and_fit_the_job(tmp_path, job_file):
    job = load_job(job_file, {"privacy.person": "patient"})
    made_up = [*sample_rows(job, 200)]
    assert [*sample_rows(job, 20)] == made_up[:21]
    with (path := tmp_path / "sample.csv").open("w", newline="") as file:
        csv.writer(file).writerows(made_up)
    rows = load_rows(path, job.schema_at(""), person="patient")
    assert len(rows) == 200
    for fit in rows.fits.values():
        assert (fit.usable, fit.below, fit.above, fit.unseen) == (200, 0, 0, ())
    with pytest.raises(InputError, match=r"Cannot make up rows that fit data\.where"):
        sample_rows(job_with("x > 5"), 10)
