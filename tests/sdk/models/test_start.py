"""Training further from an earlier table model."""

import json

import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import blindsum
from blindsum.drafting import sample_rows
from blindsum.jobs.submission import Submission, preview
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.results.summary import MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.settings.toml_writing import to_toml
from support.clinic import COLUMNS, TARGETS, save

pytestmark = pytest.mark.slow

START = {"task.start": "private-folder"}
SHORT = {"training.rounds": 2, "assess": "never"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A job file, beside the results of a run that had no privacy and held nothing out."""
    folder = tmp_path_factory.mktemp("start")
    task = {"target": "outcome", **TARGETS["binary"], "columns": COLUMNS}
    path = save(folder, to_toml({"name": "n", "dataset": "d", "task": task}), "job.toml")
    table = save(folder, [*sample_rows(load_job(path), 90)])
    settings = SHORT | {"privacy.unit": "none", "training.validation": 0}
    out = folder / START["task.start"]
    blindsum.simulate(path, table, out, split="even:3", overrides=settings, quiet=True)
    return path


def test_a_job_keeps_the_weights_and_scaling_and_still_screens_its_data(job, tmp_path):
    header, *rows = sample_rows(load_job(job, {"seed": 1}), 900)
    table = save(tmp_path, [header, *([*row[:3], "", *row[4:]] for row in rows)])
    settings = SHORT | START | {"training.server_learning_rate": 1e-6, "privacy.epsilon": 8}
    settings["task.class_weights"] = {"poor": 4}
    out = tmp_path / "out"
    summary = blindsum.simulate(job, table, out, split="even:3", overrides=settings, quiet=True)

    folders = job.parent / START["task.start"], out
    before, after = (json.loads((it / PREPROCESSING_FILE).read_text()) for it in folders)
    assert after == before | {"class_weights": [0.25, 1]}
    before, after = (safetensors.numpy.load_file(it / MODEL_FILE)["0.weight"] for it in folders)
    assert abs(before).max() > 0.01
    assert_allclose(after, before, atol=1e-4)
    assert "'sex' is blank" in summary.warnings["data"]
    assert "epsilon does not include" in summary.warnings["start"]

    # What the first job lacked still holds for a third that starts from the second.
    third = Submission.build(load_job(job, {"task.start": str(out)}), job.parent)
    (warning,) = preview(third)[1]
    assert "without differential privacy" in warning
    assert "It held out 0%" in warning


def test_sites_get_no_path_and_refuse_one(job):
    loaded = load_job(job, START)
    package = Submission.build(loaded, job.parent).package
    assert START["task.start"] not in package.job
    package.job = loaded.model_dump_json()
    with pytest.raises(InputError, match="lacks a scaling"):
        Study.parse("job", package)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task.model": "mlp"}, "model is mlp here and linear there"),
        ({"task.columns.age.max": 90}, "max of 'age' is 90.0 here and 100.0 there"),
        ({"task.columns.income.scale": "log"}, "scale of 'income'"),
        ({"task.columns.sex.categories": ["M", "F"]}, "'sex' has the categories"),
        ({"task.columns.bmi": {"min": 9, "max": 70}}, "that model lacks 'bmi'"),
        ({"task.columns": dict(reversed(COLUMNS.items()))}, "another order"),
        ({"task.classes": dict(reversed(TARGETS["binary"]["classes"].items()))}, "the classes"),
        ({"data.derive.age": "years + 1"}, "data.derive.age is 'years . 1' here and not used"),
        ({"task.start": "../nowhere"}, "There is no folder"),
    ],
)
def test_the_error_says_what_differs(job, change, message):
    with pytest.raises(InputError, match=message):
        Submission.build(load_job(job, START | change), job.parent)
