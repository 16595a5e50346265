"""Jobs and commands that name a finished model: `evaluate`, `start` and `job compare`."""

import json
import shutil

import pytest

import blindsum
from blindsum.jobs.loading import load_with_model
from blindsum.jobs.submission import Submission, preview
from blindsum.models.comparison import compare
from blindsum.models.scoring import evaluate
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import EVIDENCE_FILE, SUMMARY_FILE
from support.cohorts import JOB, write_stays
from support.known_model import figures_in

pytestmark = pytest.mark.slow

EVALUATE = 'name = "v"\n[task]\nkind = "evaluate"\nmodel = "first"\n'
EXACT = {"privacy.unit": "none"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a filter and derived columns, trained at a, b and c."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "job.toml").write_text(JOB)
    (folder / "evaluate.toml").write_text(EVALUATE)
    for seed, site in enumerate("abcd"):
        write_stays(folder / f"{site}.csv", 400, seed, spelling="%Y-%m-%d")
    settings = {"training.rounds": 3, "assess": "never", "task.class_weights": {"true": 3}}
    simulated(folder, "job.toml", "abc", "first", settings)
    return folder


def simulated(folder, job, sites, out, settings):
    paths = {site: folder / f"{site}.csv" for site in sites}
    return blindsum.simulate(
        folder / job, paths, folder / out, overrides=EXACT | settings, quiet=True
    )


def altered(folder, name, job=None, **summary):
    """A copy of the first job's results, as if it had had these settings and this summary."""
    copy = shutil.copytree(folder / "first", folder / name, dirs_exist_ok=True)
    evidence, known = (json.loads((copy / it).read_text()) for it in (EVIDENCE_FILE, SUMMARY_FILE))
    if job is not None:
        loaded = load_job(folder / "job.toml", EXACT | {"training.rounds": 3} | job)
        evidence["job"] = json.loads(Submission.build(loaded, folder).package.job)
    (copy / EVIDENCE_FILE).write_text(json.dumps(evidence))
    (copy / SUMMARY_FILE).write_text(json.dumps(known | {"id": name} | summary))
    return str(copy)


def trained(folder, model, **options):
    return load_with_model(folder / "evaluate.toml", {"task.model": model}, **options).task.trained


def test_held_out_units_are_those_of_training_whatever_the_filter_and_columns(folder):
    settings = {
        "data.derive.oldest": "age >= 80",
        "task.by": "oldest",
        "task.columns.oldest.categories": {"younger": [False], "older": [True]},
    }
    simulated(folder, "evaluate.toml", "abcd", "whole", settings)
    whole = figures_in((folder / "whole" / "evaluation.csv").read_text())
    training = json.loads((folder / "first" / SUMMARY_FILE).read_text())["metrics"]
    local = evaluate(folder / "first", folder / "d.csv").metrics
    for name in ("loss", "accuracy"):
        assert whole["held-out"][name]["value"] == pytest.approx(training[name], abs=1e-4)
        assert whole["external"][name]["value"] == pytest.approx(local[name], abs=1e-4)

    # A filter narrows the model's own cohort, and moves no unit to the other part.
    simulated(folder, "evaluate.toml", "abcd", "older", {"data.where": "age >= 80"})
    older = figures_in((folder / "older" / "evaluation.csv").read_text())
    for role in ("held-out", "external"):
        for name in ("count", "loss"):
            assert older[role][name]["value"] == pytest.approx(
                whole[f"{role}: older"][name]["value"]
            )


def test_the_preview_says_that_both_filters_apply(folder):
    job = load_with_model(folder / "evaluate.toml", {"data.where": "age < 65"}, simulated=True)
    assert "model's own filter: age >= 65" in " ".join(preview(Submission.build(job, folder))[0])
    with pytest.raises(InputError, match="derives 'stay' in another way"):
        load_with_model(folder / "evaluate.toml", {"data.derive.stay": "1"}, simulated=True)


def test_a_site_that_trained_a_starting_model_is_not_external(folder):
    settings = {"task.start": "first", "training.validation": 0.4}
    altered(folder, "second", settings, sites=["c", "d", "e"])
    found = trained(folder, "second", simulated=True)
    assert (found.sites, found.validation, found.split_lost) == ([*"abcde"], 0.2, "")

    altered(folder, "elsewhere", settings | {"dataset": "other"}, sites=["c", "d", "e"])
    found = trained(folder, "elsewhere", simulated=True)
    assert (found.sites, found.validation) == ([*"cde"], 0.4)

    # A simulation before real training matters only if its sites stand for real ones.
    altered(folder, "real", settings, sites=["d", "e", "f"], submitter="lead")
    found = trained(folder, "real")
    assert (found.sites, found.validation, found.split_lost) == ([*"def"], 0.4, "")
    altered(folder, "real", settings, sites=["c", "e", "f"], submitter="lead")
    assert trained(folder, "real", simulated=None).split_lost == "simulated"


def test_real_sites_cannot_find_what_a_simulation_held_out(folder):
    with pytest.raises(InputError, match="trained in a simulation"):
        trained(folder, "first")
    altered(folder, "old", site_protocol=2)
    assert trained(folder, "old", simulated=None).split_lost == "earlier release"


def test_a_start_needs_the_same_derivations_and_may_have_another_cohort(folder):
    def built(**data):
        settings = {"task.start": "first"} | {f"data.{key}": it for key, it in data.items()}
        return Submission.build(load_job(folder / "job.toml", settings), folder)

    assert built(where="age > 70", **{"derive.log_stay": "LN( Stay+1 )"}).job.task.start.job
    for name in ("stay", "poor"):
        with pytest.raises(InputError, match=f"data.derive.{name} is 'age - 1' here and '"):
            built(**{f"derive.{name}": "age - 1"})


def scored(folder, name, auc, job=None, noise=0.005, **summary):
    summary |= {"metrics": {"auc": auc}, "metrics_noise": {"auc": noise}}
    return altered(folder, name, job, metrics_interval={"auc": [auc - 0.03, auc + 0.03]}, **summary)


def test_compare_says_which_leads_are_clear(folder):
    aucs = {"best": 0.8, "close": 0.795, "behind": 0.77, "far": 0.7}
    layout = {"data.derive.poor": "RANKIN  between 3 and 6", "data.derive.log_stay": "stay"}
    jobs = [scored(folder, name, auc, layout if auc < 0.8 else {}) for name, auc in aucs.items()]
    found = compare(jobs[::-1])
    assert found.best == jobs[0]
    verdicts = [(it.clear_of_noise, it.clear) for it in found.leads]
    assert verdicts == [(False, False), (True, False), (True, True)]
    assert "flatters the winner" in "\n".join(found.lines())


@pytest.mark.parametrize(
    ("job", "summary", "message"),
    [
        ({"data.where": "age >= 70"}, {}, "differ in row filter"),
        ({"data.derive.poor": "rankin > 3"}, {}, "derived target"),
        ({"task.columns.age.missing": []}, {}, "differ in missing codes"),
        ({"training.validation": 0.3}, {}, "differ in validation share"),
        ({}, {"sites": ["a", "b", "d"]}, "differ in sites"),
        ({}, {"submitter": "lead"}, "differ in split"),
        ({}, {"metrics_round": 1}, "ended before its last model was scored"),
        ({"task.start": "nothing-held"}, {}, "trained on some of its held-out units"),
    ],
)
def test_compare_ranks_no_job_that_was_scored_on_other_units(folder, job, summary, message):
    altered(folder, "nothing-held", {"training.validation": 0})
    found = compare([scored(folder, "one", 0.7), scored(folder, "two", 0.8, job, **summary)])
    assert found.best is None
    assert message in "\n".join(found.lines())
