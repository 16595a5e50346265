"""`job draft --kind`, and `job sample` for the jobs that it writes."""

import io
import tomllib

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from typer.testing import CliRunner

import blindsum
from blindsum.cli.main import app
from blindsum.drafting import sample_rows
from blindsum.jobs.loading import load_with_model
from blindsum.jobs.submission import Submission
from blindsum.simulation.in_memory import run_in_memory
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import save

ROWS = 600
REGRESSION = "--kind regression --target died"
SURVIVAL = "--kind survival --time days --event died"


def patients(count=ROWS, seed=0):
    random = np.random.default_rng(seed)
    age, arm = random.integers(40, 90, count), random.choice(["drug", "placebo"], count)
    times = random.exponential(500 * np.exp((65 - age) / 25)).round()
    ward = random.choice(["east", "west", "rare"], count, p=[0.3, 0.6, 0.1]).astype(object)
    ward[ward == "rare"] = [f"annex {n // 2}" for n in range(np.sum(ward == "rare"))]
    return pd.DataFrame(
        {
            "patient_id": np.arange(count) + 1000,
            "age": age,
            "arm": arm,
            "ward": ward,
            "cost": random.lognormal(6, 1.4, count).round(),
            "days": np.minimum(times, 365),
            "died": 1 * (times <= 365),
        }
    )


@pytest.fixture
def draft(tmp_path):
    def run(frame, options):
        frame.to_csv(path := tmp_path / "sample.csv", index=False)
        words = ["job", "draft", str(path), "--dataset", "d", *options.split()]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


def task_of(text):
    return tomllib.loads(text)["task"]


def exact_results(text, path, name, index):
    job = Job.model_validate(tomllib.loads(text) | {"privacy": {"unit": "none"}})
    study = Study.parse("job", Submission.build(job, path).package)
    rows = load_rows(path, job.schema_at(""))
    files = run_in_memory(study, dict.fromkeys("abc", rows), np.random.default_rng(0)).files
    return pd.read_csv(io.BytesIO(files[name]), index_col=index)


def test_a_drafted_description_keeps_tails_and_rare_categories(draft, tmp_path):
    frame = patients()
    frame.loc[0, "age"], frame.loc[1, "cost"] = 2, None
    text = draft(frame, "--kind describe --by arm")
    assert "annex" not in text
    assert [*task_of(text)["columns"]] == ["arm", "age", "ward", "cost", "days", "died"]
    assert task_of(text)["columns"]["cost"]["max"] > 1.9 * frame.cost.max()
    found = exact_results(text, tmp_path / "sample.csv", "description.csv", [0, 1, 2]).value
    found = found.to_dict()
    for column in "age", "cost":
        assert found["all", column, "mean"] == pytest.approx(frame[column].mean(), rel=1e-6)
    assert found["all", "ward", "west"] == pytest.approx((frame.ward == "west").mean())
    assert found["all", "ward", "other"] == pytest.approx(frame.ward.str.contains("annex").mean())


def test_a_drafted_regression_gives_the_odds_ratios_of_statsmodels(draft, tmp_path):
    frame = patients().drop(columns="days")
    frame.loc[:9, "cost"] = -99
    text = draft(frame.assign(died=frame.died.map({0: "no", 1: "Dead"})), REGRESSION)
    assert task_of(text)["classes"] == ["no", "Dead"]
    found = exact_results(text, tmp_path / "sample.csv", "estimates.csv", 0).coefficient
    frame["ward"] = frame.ward.where(~frame.ward.str.contains("annex"), "other")
    formula = "died ~ age + arm + C(ward, Treatment('west')) + np.log1p(cost)"
    fit = smf.logit(formula, frame[10:]).fit(disp=0).params
    assert found["age"] == pytest.approx(fit["age"], rel=1e-4)
    assert found["log_cost"] == pytest.approx(fit["np.log1p(cost)"], rel=1e-4)
    assert found["ward=east"] == pytest.approx(fit.filter(like="east").item(), rel=1e-4)


def test_the_family_follows_the_target(draft):
    frame = patients().assign(falls=np.arange(ROWS) % 4)
    text = draft(frame, "--kind regression --target age --features arm")
    assert (task_of(text)["family"], '"poisson"' in text) == ("linear", True)
    options = "--kind regression --target falls --features arm"
    with pytest.raises(InputError, match=r"4 classes .* --event-values"):
        draft(frame, options)
    merged = task_of(draft(frame, f"{options} --event-values 0,3"))
    assert merged["classes"] == {"no": [1, 2], "yes": [0, 3]}
    counts = task_of(draft(frame, f"{options} --family poisson"))
    assert (counts["family"], counts["min"], counts["max"]) == ("poisson", 0, 3)


@pytest.mark.parametrize(
    ("name", "values", "events", "censored"),
    [
        ("status", [0, 1], [1], [0]),
        ("status", ["Y", "N", "U"], ["Y"], ["N"]),
        ("alive", ["dead", "alive"], ["dead"], ["alive"]),
        (
            "status",
            ["dead", "alive", "lost to follow-up"],
            ["dead"],
            ["alive", "lost to follow-up"],
        ),
        ("status", [1, 2], None, None),
        ("status", [0, 1, 2], None, None),
        ("status", ["A", "B"], None, None),
        ("CNSR", [0, 1], None, None),
        ("alive", ["yes", "no"], None, None),
    ],
)
def test_an_event_is_named_only_where_its_coding_is_clear(draft, name, values, events, censored):
    frame = patients(120)[["days", "age"]].assign(**{name: np.resize(values, 120)})
    options = f"--kind survival --time days --event {name}"
    if events is None:
        with pytest.raises(InputError, match=r"not clear .* --event-values"):
            draft(frame, options)
        options, events, censored = f"{options} --event-values {values[0]}", values[:1], values[1:]
    task = task_of(draft(frame, options))
    assert (task["event"]["values"], task["event"]["censored"]) == (events, censored)
    assert task["time"] == {"column": "days", "max": 365}


def test_the_horizon_is_a_time_that_enough_rows_reach(draft):
    frame = patients(200).assign(days=[*range(1, 200), 5000], died=np.arange(200) % 2)
    text = draft(frame, f"{SURVIVAL} --features arm")
    assert task_of(text)["time"]["max"] == 190
    assert "5% of the events come later" in text.replace("\n# ", " ")


def test_covariates_that_would_spoil_a_model_are_used_only_if_asked_for(draft):
    frame, random = patients(), np.random.default_rng(1)
    frame = frame.assign(
        months=(frame.days / 30.4).round(1),
        cause=np.where(frame.died & (random.random(ROWS) < 0.2), "cardiac", "none"),
        vital=frame.died.map({0: "a", 1: "b"}),
        relapse=random.integers(2, size=ROWS),
        weight=np.where(random.random(ROWS) < 0.4, np.nan, random.normal(80, 9, ROWS).round()),
        treated=frame.arm == "drug",
    )
    task = task_of(draft(frame, f"{SURVIVAL} --by arm"))
    assert [*task["columns"]] == ["arm", "age", "ward", "log_cost"]
    assert (task["by"], task["reference"]["ward"]) == ("arm", "west")
    text = draft(frame, f"{SURVIVAL} --features vital,weight")
    assert [*task_of(text)["columns"]] == ["vital", "weight"]
    assert "'vital': gives the outcome away" in text
    assert f"leave out {frame.weight.isna().mean():.0%}" in text


def test_a_draft_keeps_to_the_limits_on_terms(draft):
    random = np.random.default_rng(0)
    wide = pd.DataFrame({f"c{n}": random.choice([*"abcdef"], ROWS) for n in range(21)})
    frame = wide.assign(died=patients().died)
    assert [*task_of(draft(frame, REGRESSION))["columns"]] == ["c0", "c1", "c2", "c3"]
    with pytest.raises(InputError, match="105 terms, over the limit of 100"):
        draft(frame, f"{REGRESSION} --features {','.join(wide)}")


def test_a_survival_job_is_drafted_from_a_dictionary(draft):
    lines = [
        ["name", "type", "min", "max", "categories"],
        ["days", "integer", 0, 730, ""],
        ["died", "category", "", "", "1=Dead; 2=Alive; 3=Lost to follow-up; 9=Unknown"],
        ["cause_of_death", "category", "", "", "1, 2, 3"],
        ["sex", "category", "", "", "F, M"],
    ]
    task = task_of(
        draft(pd.DataFrame(lines[1:], columns=lines[0]), f"{SURVIVAL} --dictionary --by site")
    )
    assert task["event"] == {"column": "died", "values": [1], "censored": [2, 3], "missing": [9]}
    assert (task["time"]["max"], task["by"], [*task["columns"]]) == (730, "site", ["sex"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs --target"),
        ("--kind survival --time days", "needs --event"),
        ("--kind describe --target died", "--target is for --kind table or regression"),
        ("--target died --by arm", "--by is for --kind describe"),
        ("--kind describe --by age", "a number"),
        ("--kind describe --by amr", "is it 'arm'"),
        ("--kind survival --time days --event days", "both --time and --event"),
        ("--kind survival --time seen --event died", "dates"),
        ("--kind survival --time died --event days", "Check --time and --event"),
        (f"{SURVIVAL} --features age,days", "remove it from --features"),
        (f"{SURVIVAL} --event-values 2", "no common value"),
        (f"{SURVIVAL} --event-values 0,1", "every value"),
        ("--kind regression --target arm --family linear", "needs a number"),
        ("--kind evaluate", "no folder"),
    ],
)
def test_options_that_do_not_fit_are_explained(draft, options, message):
    frame = patients(60).assign(seen=pd.date_range("2020-01-01", periods=60))
    with pytest.raises(InputError, match=message):
        draft(frame, options)


@pytest.mark.parametrize(
    "options",
    [
        "--kind describe --by arm",
        "--kind describe --by arm --features arm",
        "--kind regression --target age --family poisson --features arm,cost",
        f"{SURVIVAL} --person patient_id",
    ],
)
@pytest.mark.parametrize("where", [None, "seen >= '2021-03-01' AND age > 50"])
def test_made_up_rows_fit_a_drafted_study(draft, tmp_path, options, where):
    raw = tomllib.loads(draft(patients(), options))
    job = Job.model_validate(raw | {"data": raw.get("data", {}) | {"where": where}})
    path = save(tmp_path, [*sample_rows(job, 200)])
    rows = load_rows(path, job.schema_at(""), person=job.privacy.person)
    assert len(rows) == 200
    assert {(fit.usable, fit.below, fit.above) for fit in rows.fits.values()} == {(200, 0, 0)}


@pytest.mark.slow
def test_a_model_is_evaluated_on_made_up_rows_by_a_drafted_job(draft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = save(tmp_path, draft(patients(), "--target died --features age,arm"), "table.toml")
    exact = {"privacy.unit": "none"}
    settings = exact | {"training.rounds": 20, "assess": "never"}
    blindsum.simulate(table, "sample.csv", "model", split="even:3", overrides=settings, quiet=True)
    words = ["job", "draft", "model", "--kind", "evaluate", "--by", "ARM"]
    path = save(tmp_path, CliRunner().invoke(app, words).stdout, "evaluate.toml")
    job = load_with_model(path, simulated=None)
    assert (job.dataset, job.task.by) == ("d", "arm")
    sites = dict.fromkeys("xyz", save(tmp_path, [*sample_rows(job, 3000)], "made-up.csv"))
    summary = blindsum.simulate(path, sites, "scores", overrides=exact, quiet=True)
    assert summary.metrics["calibration_slope"] == pytest.approx(1, abs=0.15)
