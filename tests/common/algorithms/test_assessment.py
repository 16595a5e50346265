import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blindsum_client.privacy.gate import Gate
from blindsum_common.algorithms.training.skew import advice
from blindsum_common.errors import InputError
from blindsum_common.results.summary import Summary
from blindsum_common.tabular.histograms import Histograms
from support.in_memory_sum import make_job
from support.in_process import Federation
from support.real import blindsum as command
from support.studies import CLASSIFIER_TASK, classifier_study, read_rows, table_study, write_rows
from support.sweeps import slow_except

ROOT = Path(__file__).parents[3]
STROKE = ROOT.parent / "shared" / "data" / "stroke-trial"


def assessed(job, sites, **settings):
    overrides = {"training.rounds": 1} | {k.replace("__", "."): v for k, v in settings.items()}
    summary = Federation(job, sites, overrides).run()
    assert summary.state == "finished", summary.detail
    return summary.assessment


def dealt(sites, key):
    """The same rows, sorted by `key` and cut into as many sites."""
    tables = [read_rows(path) for path in sites.values()]
    rows = sorted((row for table in tables for row in table[1:]), key=key)
    for path, part in zip(sites.values(), np.array_split(rows, len(sites)), strict=True):
        write_rows(path, [tables[0][0], *part])
    return sites


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.floats(), min_size=12, max_size=12),
    st.lists(st.tuples(st.integers(-1, 3), st.integers(-1, 9)), min_size=2, max_size=30),
    st.integers(1, 3),
)
def test_no_histogram_from_a_coordinator_lets_one_person_move_a_distance_by_more_than_1(
    claimed, bins, rows
):
    layout = Histograms(make_job().task)
    shares, examples = layout.shares(np.array(claimed)), layout.rows(np.array(bins))
    others, person = examples[rows:].sum(axis=0), examples[:rows].mean(axis=0)
    moved = layout.distances(others + person, shares) - layout.distances(others, shares)
    assert abs(moved).max() <= 1 + 1e-9


@pytest.mark.parametrize(
    ("unit", "training", "mu", "expected"),
    [
        ("record", {}, 0.1, "Keep fedsgd:"),
        ("none", {}, 0.1, "Keep fedsgd:"),
        ("record", {"algorithm": "fedavg"}, 0.1, "Use fedsgd in place of fedavg: under record DP"),
        ("site", {"algorithm": "fedavg"}, None, "Keep fedavg:"),
        ("none", {"algorithm": "fedavg"}, 0.1, "Use fedprox with mu 0.1: the sites' features"),
        ("none", {"algorithm": "fedprox"}, 0.01, "Keep fedprox with mu 0.01: the sites' labels"),
        (
            "none",
            {"algorithm": "fedprox", "participation": 0.5},
            0.1,
            "Use fedprox with mu 0.1, and raise training.participation:",
        ),
    ],
)
def test_the_advice_fits_the_jobs_privacy_and_algorithm(unit, training, mu, expected):
    assert advice(make_job(privacy={"unit": unit}, training=training), mu).startswith(expected)


def test_the_skew_is_the_mean_total_variation_distance(tmp_path):
    job, sites = table_study(tmp_path, rows=4000)
    dealt(sites, lambda row: row[4])
    ill = [np.mean([row[4] == "ill" for row in read_rows(path)[1:]]) for path in sites.values()]
    found = assessed(job, sites, privacy__unit="none")
    assert found.label_skew == pytest.approx(np.mean(abs(ill - np.mean(ill))), abs=0.01)
    assert (found.recommended, found.mu) == ("fedprox", 0.1)  # The marker follows the outcome.


@pytest.mark.parametrize(
    "unit", slow_except(["record", "person", "site", "none"], "record", "site")
)
def test_small_alike_sites_show_no_skew_whatever_the_unit(tmp_path, unit):
    loose = {"privacy__epsilon": 5000} if unit == "site" else {}
    study = table_study(tmp_path, "abcdef", rows=60)
    found = assessed(*study, privacy__unit=unit, privacy__person="patient", **loose)
    assert found.label_skew < 0.05 + 4 * found.label_noise
    assert found.feature_skew < 0.03 + 4 * found.feature_noise


def test_label_skew_alone_gets_a_weak_pull(tmp_path):
    job, sites = table_study(tmp_path, rows=3000)
    header, *rows = read_rows(sites["a"])
    write_rows(sites["a"], [header, *([*row[:4], "ill"] for row in rows)])
    found = assessed(job, sites)
    assert (found.recommended, found.mu) == ("fedprox", 0.01)
    assert "fedsgd" in found.lines()[1]


@pytest.mark.slow
@pytest.mark.skipif(not STROKE.exists(), reason="needs the stroke trial")
def test_the_stroke_trials_countries_differ_and_the_same_rows_dealt_evenly_do_not(tmp_path):
    runpy.run_path(str(ROOT / "examples/stroke/prepare.py"))["prepare"](STROKE, tmp_path)
    (job := tmp_path / "job.toml").write_bytes((ROOT / "examples/stroke/job.toml").read_bytes())
    sites = {path.stem: path for path in (tmp_path / "sites").iterdir()}
    assert assessed(job, sites).recommended == "fedprox"
    random = np.random.default_rng(0)
    assert assessed(job, dealt(sites, lambda _: random.random())).recommended == "fedavg"


@pytest.mark.slow
def test_an_assessment_alone_summarises_each_column_within_its_own_epsilon(tmp_path):
    job, sites = table_study(tmp_path, rows=3000)
    options = [f"--site={name}={path}" for name, path in sites.items()]
    summary = Summary.model_validate_json(command("job", "assess", job, *options, "--json").stdout)
    columns = summary.assessment.columns
    assert (summary.rounds, summary.rounds_planned) == (0, 0)
    assert 0.5 < summary.epsilon <= 1
    assert columns["age"].mean == pytest.approx(54.5, abs=2)
    assert columns["age"].deviation == pytest.approx(20.2, abs=2)
    assert columns["sex"].shares["F"] == pytest.approx(0.5, abs=0.04)
    for column in columns.values():
        assert column.missing_interval[0] <= column.missing <= column.missing_interval[1] < 0.06
    assert sum(column.missing > 0 for column in columns.values()) <= 1
    low, high = columns["age"].mean_interval
    assert 0.8 < high - low < 4
    assert "missing 0% (0.0% to " in "".join(summary.lines())
    assert "either --as" in command("job", "assess", job, status=2).stderr


def test_a_python_task_supplies_histograms_by_its_hook(tmp_path):
    hook = """
    def histograms(self, batch):
        return {"label": batch[1], "first": batch[0][:, 0] > 0}
"""
    listed = {"task__histograms": {"label": 3, "first": 2}, "privacy__unit": "none"}
    with pytest.raises(InputError, match="no histograms method"):
        assessed(*classifier_study(tmp_path), **listed)
    assert assessed(*classifier_study(tmp_path), privacy__unit="none") is None
    study = classifier_study(tmp_path, code=CLASSIFIER_TASK + hook)
    found = assessed(*study, assess="only", **listed)
    assert sum(found.columns["label"].shares.values()) == pytest.approx(1)
    assert found.label_skew < 0.05


@pytest.mark.slow
def test_the_floor_of_declared_sizes_does_not_hide_the_skew_of_small_sites(tmp_path):
    job, sites = table_study(tmp_path, [f"s{n}" for n in range(12)], rows=2)
    header = read_rows(sites["s0"])[0]
    for n, path in enumerate(sites.values()):
        write_rows(path, [header, *[["p", 50, 0, "F", ("ill", "well")[n % 2]]] * 20])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gate, "declare", lambda *_: 100)
        found = assessed(job, sites, privacy__epsilon=200, assess="only")
    assert found.label_skew == pytest.approx(0.5 - 0.085, abs=0.05)  # Less what chance gives.
