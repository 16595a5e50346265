import csv

import numpy as np
import pytest
from lifelines import KaplanMeierFitter

import blindsum
from support.studies import write_rows

JOB = """
name = "survival"
dataset = "clinic"
[task]
kind = "survival"
time = { column = "days", max = 20 }
event = { column = "died", values = [1] }
by = "arm"
columns.arm = { categories = ["a", "b"] }
"""


def curves(folder, rows, **overrides):
    random = np.random.default_rng(0)
    arms = random.choice(["a", "b"], rows)
    deaths = np.ceil(random.exponential(np.where(arms == "a", 15, 40)))
    ends = random.integers(1, 40, rows)
    table = list(zip(np.minimum(deaths, ends), 1 * (deaths <= ends), arms, strict=True))
    header = ["days", "died", "arm"]
    sites = {
        n: write_rows(folder / f"{n}.csv", [header, *table[i::3]]) for i, n in enumerate("xyz")
    }
    (folder / "job.toml").write_text(JOB)
    summary = blindsum.simulate(
        folder / "job.toml", sites, folder / "out", overrides=overrides, quiet=True
    )
    fits = {
        arm: KaplanMeierFitter().fit(
            np.minimum(deaths, ends)[arms == arm], (deaths <= ends)[arms == arm]
        )
        for arm in "ab"
    }
    with (folder / "out" / "curves.csv").open() as file:
        lines = list(csv.DictReader(file))
    return summary, lines, [fits[it["group"]].predict(float(it["time"])) for it in lines]


def test_without_noise_the_curves_are_those_of_lifelines(tmp_path):
    _, lines, expected = curves(tmp_path, 600, **{"privacy.unit": "none"})
    assert len(lines) == 2 * 21
    assert [float(it["survival"]) for it in lines] == pytest.approx(expected, abs=1e-6)


def test_with_noise_they_are_near_and_the_job_is_charged(tmp_path):
    summary, lines, expected = curves(tmp_path, 12_000)
    assert 1 < summary.epsilon <= 3
    assert len(lines) == 2 * 21
    assert [float(it["survival"]) for it in lines] == pytest.approx(expected, abs=0.02)
