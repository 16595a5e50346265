"""`job plan` for the jobs that train nothing."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

import blindsum
from blindsum.cli.main import app
from blindsum.drafting import sample_rows
from blindsum.planning.figures import widths
from blindsum.planning.rows import Assumed, stand_ins
from blindsum.planning.widths import forecast
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from support import known_model
from support.clinic import save

HEAD = 'name = "n"\ndataset = "d"\n[task]\n'
COLUMNS = 'columns = { age = { min = 20, max = 80 }, arm = { categories = ["a", "b"] } }\n'
DESCRIBE = f'{HEAD}kind = "describe"\n{COLUMNS}'
REGRESSION = f'{HEAD}kind = "regression"\ntarget = "y"\nclasses = [0, 1]\n{COLUMNS}'
SURVIVAL = f"""{HEAD}kind = "survival"
time = {{ column = "days", max = 100 }}
event = {{ column = "status", values = [0] }}
by = "site"
"""


def job(*words):
    return CliRunner().invoke(app, ["job", *map(str, words)], catch_exceptions=False)


def table_of(result):
    """Each figure's cells, by the column's heading."""
    block = result.stdout.partition("in the cohort:\n")[2].partition("\n\n")[0]
    header, *lines = (re.split(r"  +", line) for line in block.splitlines())
    return {line[0]: dict(zip(header[1:], line[1:], strict=True)) for line in lines}


@pytest.mark.slow
def test_a_million_rows_give_the_widths_of_the_textbook(tmp_path):
    path = save(tmp_path, DESCRIBE, "job.toml")
    found = table_of(job("plan", path, "--sizes", "4x250000", "--set", "privacy.epsilon=0.2"))
    assert [*found["count"]] == ["0.2*", "0.5", "1", "3", "8", "no noise"]
    assert float(found["mean age"]["no noise"]) == pytest.approx(3.92 * 10 / 1000, rel=0.05)
    counts = [float(cell) for cell in found["count"].values()]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == 0


def test_the_plan_names_the_curves_that_a_small_site_would_not_get(tmp_path):
    path = save(tmp_path, SURVIVAL, "job.toml")
    result = job("plan", path, "--sizes", "2x40000,30", "--event-rate", "0.1")
    found = table_of(result)
    expected = 3.92 * np.sqrt(0.1 * 0.9 / 40000)
    assert float(found["survival at 100 in site 1"]["no noise"]) == pytest.approx(expected, rel=0.1)
    assert found["survival at 100 in site 3"]["3*"] == "withheld"
    assert "withhold survival at 50 in site 3" in result.stderr


@pytest.mark.slow
def test_the_plan_of_a_regression_agrees_with_its_simulation(tmp_path):
    path = save(tmp_path, REGRESSION + "[privacy]\nepsilon = 1", "job.toml")
    rows = save(tmp_path, [*sample_rows(load_job(path), 9000)])
    summary = blindsum.simulate(path, rows, tmp_path / "out", split="even:3", quiet=True)
    real = widths({"estimates.csv": (tmp_path / "out/estimates.csv").read_bytes()})
    for options in [], ["--sample", rows]:
        result = job("plan", path, "--sizes", "3x3000", *options)
        assert f"{summary.rounds} sums" in result.stdout
        for term, cells in table_of(result).items():
            assert float(cells["1*"]) == pytest.approx(real["estimates.csv", term], rel=0.15)


@pytest.mark.slow
def test_sites_that_trained_a_model_count_only_with_their_held_out_rows():
    def width(trained_at):
        job = known_model.job_of(known_model.task_of("binary", trained_at))
        rows = stand_ins(job, dict.fromkeys("abc", 100_000), Assumed())
        return forecast(job, None, rows).widths[0]["evaluation.csv", "all", "accuracy", ""]

    assert width("abc") / width("") == pytest.approx(5**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (REGRESSION, "plan --event-rate 30", "as a share"),
        (REGRESSION, "plan --event-rate 0.1 --sample x.csv", "its own event rate"),
        (DESCRIBE, "plan --event-rate 0.1", "logistic regression and survival"),
        (REGRESSION.replace("regression", "table"), "plan --event-rate 0.1", "trains nothing"),
        (SURVIVAL, "plan --sizes 2x100", "needs 3 sites"),
        (DESCRIBE, "assess --site a=x.csv", "trains nothing"),
    ],
)
def test_options_that_do_not_fit_are_explained(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        job(*options.split(), save(tmp_path, text, "job.toml"))
