"""The examples' scripts split the public data into tables that fit the examples' jobs."""

import gzip
import runpy

import numpy as np
import pytest

from blindsum_common.job.load import idle_settings, load_job
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import DATA, ROOT, needs_data, save


def prepare(example, source, out):
    runpy.run_path(str(ROOT / "examples" / example / "prepare.py"))["prepare"](source, out)
    job = load_job(ROOT / "examples" / example / "job.toml")
    paths = [out / "test.csv", *out.glob("sites/*.csv")]
    return [load_rows(path, job.task, person=job.privacy.person) for path in paths]


def usable(*tables):
    return sum(int(np.isfinite(table.target).sum()) for table in tables)


@pytest.mark.parametrize("example", ["stroke", "heart", "diabetes"])
def test_example_jobs_keep_the_default_privacy(example):
    job = load_job(ROOT / "examples" / example / "job.toml")
    assert (job.privacy.epsilon, job.aggregation.protocol, idle_settings(job)) == (3, "masking", [])


@needs_data
def test_heart(tmp_path):
    test, *sites = prepare("heart", DATA / "heart-disease", tmp_path)
    assert (len(sites), usable(test), usable(*sites)) == (4, 182, 738)
    assert not any(fit.unknown for table in sites for fit in table.fits.values())


@pytest.mark.slow
@needs_data
def test_stroke_from_a_file_that_is_not_utf_8(tmp_path):
    data = gzip.decompress((DATA / "stroke-trial/ist.csv.gz").read_bytes())
    save(tmp_path, data.replace(b"pa?", b"pa\x9f"), "IST_corrected.csv")
    test, *sites = prepare("stroke", tmp_path, tmp_path)
    assert (len(sites), usable(test), usable(*sites)) == (8, 3853, 11_619)


@needs_data
def test_diabetes_keeps_each_patient_in_one_table(tmp_path):
    with gzip.open(DATA / "diabetes-130/diabetic_data.csv.gz") as file:
        lines = [next(file) for _ in range(3001)]
    save(tmp_path, b"".join(lines), "diabetic_data.csv")
    tables = prepare("diabetes", tmp_path, tmp_path)
    assert (len(tables), usable(*tables)) == (11, 3000)
    patients = {line.split(b",")[1] for line in lines[1:]}
    assert sum(table.persons.max() + 1 for table in tables) == len(patients) < 3000
