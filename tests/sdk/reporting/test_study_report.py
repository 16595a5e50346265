import base64
import re
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import KaplanMeierFitter
from lifelines.statistics import logrank_test
from typer.testing import CliRunner

from blindsum.cli.main import app
from blindsum.jobs.results import write_results
from blindsum.reporting import JobHistory, write_report
from blindsum.reporting.facts import combined_guarantee
from blindsum.reporting.methods import methods_paragraph
from blindsum.reporting.results import exhibits_of
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import RoundRecord
from support import known_model
from support.in_memory_studies import NO_DP, run_study, study_of

AGE = {"age": {"min": 0, "max": 110}}
ARM = {"arm": {"categories": ["a", "b"]}}
STAGE = {"stage": {"categories": ["I", "mean", "never"]}}
DESCRIBE = {"kind": "describe", "columns": AGE | STAGE | ARM, "by": "arm"}
LOGISTIC = {"kind": "regression", "target": "dead", "classes": [0, 1], "columns": AGE | STAGE}
SURVIVAL = {
    "kind": "survival",
    "time": {"column": "days", "max": 120},
    "event": {"column": "dead", "values": [1]},
}
PRIVATE = {"epsilon": 2}


def cohort(count=600):
    random = np.random.default_rng(0)
    arm, age = random.integers(2, size=count), random.normal(60, 12, count).round().clip(0, 110)
    return pd.DataFrame(
        {
            "arm": arm,
            "age": age,
            "stage": random.choice([0, 1, np.nan], count, p=[0.6, 0.3, 0.1]),
            "days": random.exponential(80 + 40 * arm).round(),
            "dead": 1 * ((age - 60) / 20 + random.logistic(size=count) > 0),
            "person": np.arange(count),
        }
    )


def history_of(study, results, job_id="job", **changes):
    job = study.job.model_dump(mode="json") | changes
    evidence = Evidence(
        job=job, code_hash=None, weights=0, coordinator={}, downloads=[], audit_head={}
    )
    summary = results.summary.model_copy(update={"id": job_id})
    return JobHistory(summary, [], evidence, dict(results.files))


def ran(task, privacy, frame=None, job_id="job", **changes):
    study = study_of(task, privacy)
    results = run_study(study, cohort() if frame is None else frame)
    return history_of(study, results, job_id, **changes)


def evaluated(kind="binary", count=600, privacy=NO_DP, **keys):
    study = known_model.study_of(known_model.task_of(kind, **keys), **privacy)
    random = np.random.default_rng(0)
    tables = {site: known_model.rows_of(kind, count, random) for site in "abc"}
    return history_of(study, known_model.evaluated(study, tables, random)[0])


def with_summary(history, **changes):
    return replace(history, summary=history.summary.model_copy(update=changes))


def cells(table):
    """Each row's cells, by its heading and its label."""
    found, heading = {}, ""
    for row in table.rows:
        heading = heading if row.indented else row.label
        found[(heading, row.label) if row.indented else row.label] = row.cells
    return found


def texts(url):
    svg = ElementTree.fromstring(base64.b64decode(url.partition(",")[2]))
    return ["".join(it.itertext()).strip() for it in svg.iterfind(".//{*}text")]


def written(histories, out):
    return [path.read_text() for path in write_report(histories, out)]


def files_of(history):
    yield "summary.json", history.summary.model_dump_json().encode()
    yield "rounds.jsonl", b""
    yield "evidence.json", history.evidence.model_dump_json().encode()
    yield from history.tables.items()


def test_table_one_has_the_figures_of_pandas():
    frame = cohort()
    (table,) = exhibits_of(ran(DESCRIBE, NO_DP, frame))
    found, groups = cells(table), [frame, *(own for _, own in frame.groupby("arm"))]
    for place, own in enumerate(groups):
        age, stage = own["age"], own["stage"]
        assert table.headings[1 + place].size == f"(n = {len(own)})"
        assert found["age", "Mean (SD)"][place].text == f"{age.mean():.1f} ({age.std():.1f})"
        median, *quartiles = re.findall(r"[\d.]+", found["age", "Median (Q1 to Q3)"][place].text)
        assert [*map(float, [median, *quartiles])] == [*age.quantile([0.5, 0.25, 0.75])]
        count, missing = (stage == 1).sum(), stage.isna().sum()
        share = 100 * count / stage.count()
        assert found["stage, n (%)", "mean"][place].text == f"{count} ({share:.1f})"
        share = 100 * missing / len(own)
        assert found["stage, n (%)", "Missing, n (%)"][place].text == f"{missing} ({share:.1f})"
    first, second = (own["age"] for own in groups[1:])
    difference = (second.mean() - first.mean()) / ((first.var() + second.var()) / 2) ** 0.5
    shown = found["age", "Mean (SD)"][3].text.replace("\N{MINUS SIGN}", "-")
    assert float(shown) == pytest.approx(difference, abs=0.005)


def test_a_doubtful_standard_deviation_shows_its_interval():
    for count, shown in (600, False), (12, True):
        (table,) = exhibits_of(ran(DESCRIBE, NO_DP, cohort(count)))
        assert ("; SD " in cells(table)["age", "Mean (SD)"][1].beneath) == shown


def test_many_groups_continue_the_table_and_an_empty_one_says_why():
    names = [f"group {it}" for it in range(20)]
    task = DESCRIBE | {"columns": AGE | {"arm": {"categories": names}}}
    tables = exhibits_of(ran(task, NO_DP))
    assert [it.text for table in tables for it in table.headings[1:]] == ["All", *names]
    assert [it.continued for it in tables] == [False, True, True, True, True]
    for row in tables[-1].rows[1:]:
        assert {(it.text, it.why) for it in row.cells} == {
            ("Not estimable", "There are no values.")
        }


def test_the_forest_plot_has_the_odds_ratios_of_statsmodels():
    frame = cohort()
    picture, table = exhibits_of(ran(LOGISTIC | {"reference": {"stage": "I"}}, NO_DP, frame))
    known = frame.dropna()
    fit = sm.Logit(known["dead"], sm.add_constant(known[["age", "stage"]]))
    fit = fit.fit(disp=0, cov_type="HC0")
    ratios = np.exp([fit.params["stage"], *fit.conf_int().loc["stage"]])
    expected, drawn = "{:.2f} ({:.2f} to {:.2f})".format(*ratios), texts(picture.url)
    place = drawn.index("I")
    assert drawn[place : place + 7] == [
        *("I", "Reference"),
        *("mean", expected, f"{fit.pvalues['stage']:.2f}"),
        *("never", "Not estimable"),
    ]
    assert "Odds ratio (log scale)" in drawn
    assert "Not estimable: stage=never. It is constant" in picture.notes[-1]
    assert cells(table)["stage", "mean"][0].text == expected
    assert "constant" in cells(table)["stage", "never"][0].why


def test_a_linear_model_has_coefficients_and_no_ratios():
    task = {"kind": "regression", "target": "days", "min": 0, "max": 2000, "columns": ARM}
    frame = cohort()
    picture, table = exhibits_of(ran(task, NO_DP, frame))
    difference = frame.groupby("arm")["days"].mean().diff()[1]
    assert cells(table)["arm", "b"][0].text.startswith(f"{difference:.2f} (")
    assert "ratio" not in " ".join([picture.title, *texts(picture.url), *table.notes]).lower()


def test_curves_have_the_survival_numbers_at_risk_and_test_of_lifelines():
    frame = cohort()
    task = SURVIVAL | {"columns": {"arm": {"categories": ["a", "b", "c"]}}, "by": "arm"}
    picture, table, *_ = exhibits_of(ran(task, NO_DP, frame))
    times = [int(it.text) for it in table.headings[1:]]
    assert times == [0, 20, 40, 60, 80, 100, 120]
    frame = frame.assign(dead=frame.dead * (frame.days <= 120), days=frame.days.clip(upper=120))
    a, b = (own for _, own in frame.groupby("arm"))
    survival = KaplanMeierFitter().fit(b.days, b.dead).predict(times)
    assert [it.text for it in cells(table)["b", "Survival, %"]] == [
        f"{100 * it:.1f}" for it in survival
    ]
    assert texts(picture.url)[-7:] == [str((b.days >= it).sum()) for it in times]
    statistic = logrank_test(a.days, b.days, a.dead, b.dead).test_statistic
    assert f"2 groups that have a curve: chi-squared {statistic:.2f} on 1 df" in picture.notes[0]
    assert picture.notes[-1] == "Not estimable: the curve of c. No usable rows."


def test_nothing_is_estimated_after_the_end_of_follow_up():
    frame = cohort(4000).assign(days=lambda it: it.days.clip(upper=50))
    for privacy, at_risk in (NO_DP, "0"), (PRIVATE, "Not estimable"):
        found = cells(exhibits_of(ran(SURVIVAL, privacy, frame))[1])
        assert "at risk" in found["All", "Survival, %"][-1].why
        assert found["All", "At risk"][-1].text == at_risk


def test_an_evaluation_has_calibration_and_metrics_by_subgroup():
    history = evaluated(by="sex", thresholds=[0.3])
    picture, table, _, at_threshold = exhibits_of(history)
    assert {"All (external)", "sex = F", "sex missing", "Predicted risk"} <= {*texts(picture.url)}
    figures = known_model.figures_in(history.tables["evaluation.csv"].decode())
    auc = figures["M"]["auc"]
    cell = cells(table)["sex = M"][[it.text for it in table.headings].index("AUC") - 1]
    assert cell.text == f"{auc['value']:.3f}"
    assert cell.beneath == f"{auc['low']:.3f} to {auc['high']:.3f}"
    sensitivity = figures["F"]["sensitivity at 0.3"]["value"]
    assert cells(at_threshold)["sex = F"][0].text == f"{sensitivity:.3f}"
    assert [it.kind for it in exhibits_of(evaluated("number"))] == ["Figure", "Table"]
    assert [it.kind for it in exhibits_of(evaluated("multiclass"))] == ["Table"]


@pytest.mark.parametrize("privacy", [NO_DP, {"epsilon": 0.5}])
def test_a_cohort_with_no_usable_rows_gives_reasons_and_no_estimates(tmp_path, privacy):
    frame = cohort(8).assign(age=np.nan, stage=np.nan, days=np.nan)
    tasks = DESCRIBE, LOGISTIC, SURVIVAL | {"columns": AGE | ARM, "by": "arm"}
    histories = [ran(task, privacy, frame, task["kind"]) for task in tasks]
    for history in histories:
        table = exhibits_of(history)[-1]
        first = [row.cells[0] for row in table.rows if row.cells and "Missing" not in row.label]
        assert {it.text for it in first} <= {"Not estimable", "Reference"}
        assert table.reasons
    page, _ = written([*histories, evaluated(count=1, privacy=privacy)], tmp_path)
    assert "No survival curve is estimable" in page
    assert not re.search(r"\b(nan|None|inf)\b", re.sub(r'src="[^"]*"|None: this', "", page))


@pytest.mark.parametrize(
    ("task", "privacy", "changes", "said", "unsaid"),
    [
        (
            DESCRIBE,
            PRIVATE,
            {"data": {"where": "age >= 65\n  AND x = 1", "derive": {"stage": "y + 1"}}},
            ["age >= 65 AND x = 1", "stage as y + 1", "4 sites", "secure aggregation (pairwise"],
            ["No filter", "single site"],
        ),
        (
            SURVIVAL | {"by": "site"},
            PRIVATE | {"unit": "person"},
            {},
            ["each person, with epsilon 2.00 and delta 1e-05", "and privacy noise", "single site"],
            ["independent", "only the total"],
        ),
        (
            LOGISTIC,
            NO_DP,
            {"aggregation": {"protocol": "none"}},
            ["no differential privacy", "aggregation was not used", "cover sampling error, but"],
            ["epsilon", "privacy noise", "differentially private", "noisy"],
        ),
    ],
)
def test_the_methods_say_what_the_job_did_and_no_more(task, privacy, changes, said, unsaid):
    paragraph = methods_paragraph(ran(task, privacy, **changes))
    assert [it for it in said if it not in paragraph] == []
    assert [it for it in unsaid if it in paragraph] == []


def test_the_methods_count_the_sites_that_dropped_out():
    traffic = {"seconds": 1, "bytes_up": 1, "bytes_down": 1, "epsilon": None}
    last = RoundRecord(round=1, sites=3, participants=[*"abc"], dropped={"d": "late"}, **traffic)
    history = replace(ran(SURVIVAL, NO_DP), rounds=[last])
    assert "the last round had 3" in methods_paragraph(history)


@pytest.mark.parametrize(
    ("task", "sent"),
    [
        ({"kind": "describe", "by": "site"}, "parts can be one site's own, exact"),
        (DESCRIBE, "Histograms of numbers"),
        (SURVIVAL, "Counts of events and censored times"),
        (LOGISTIC, "The likelihood's derivatives"),
    ],
)
def test_the_annex_of_a_job_without_a_model_names_none(tmp_path, task, sent):
    page, annex = written([ran(task, NO_DP)], tmp_path)
    assert sent in annex
    assert not re.search("model|train|update|images|epsilon", annex, re.IGNORECASE)
    assert "Model card" not in page


@pytest.mark.parametrize("state", ["waiting", "running", "failed"])
def test_an_unfinished_job_shows_what_it_has_and_says_so(tmp_path, state):
    whole = ran(SURVIVAL | {"columns": ARM, "by": "arm"}, NO_DP)
    tables = {} if state == "waiting" else {"curves.csv": whole.tables["curves.csv"]}
    history = with_summary(replace(whole, tables=tables), state=state, figures={}, headlines=[])
    page, _ = written([history], tmp_path)
    assert "what follows is its plan" in page
    assert ("There are no results yet" in page) == (state == "waiting")
    assert ("There are no hazard ratios" in page) == ("Figure 1." in page) == (state != "waiting")


@pytest.mark.parametrize("damage", [None, b"", b"term,coefficient\nage,1\n", b"\xff"])
def test_a_missing_or_changed_table_is_an_error(damage):
    history = ran(LOGISTIC, NO_DP)
    tables = {} if damage is None else {"estimates.csv": damage}
    with pytest.raises(InputError, match="job fetch"):
        exhibits_of(replace(history, tables=tables))


def sigma_for(epsilon, delta):
    accountant, event = dp_accounting.rdp.RdpAccountant, dp_accounting.GaussianDpEvent
    return dp_accounting.calibrate_dp_mechanism(accountant, event, epsilon, delta)


def test_a_combined_cost_is_the_sum_of_what_was_allowed_or_none():
    first = ran({"kind": "describe"}, {"epsilon": 0.5})
    # What a cancelled job last reported can be behind its sites' ledgers.
    second = with_summary(ran(SURVIVAL, PRIVATE | {"delta": 1e-6}), state="cancelled", epsilon=0.1)
    assert "at most epsilon 2.50 at delta 1.1e-05 for each record" in combined_guarantee(
        [first, second]
    )
    gaussians = [
        dp_accounting.GaussianDpEvent(sigma) for sigma in map(sigma_for, (0.5, 2), (1e-5, 1e-6))
    ]
    exact = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.ComposedDpEvent(gaussians))
    shown = re.search(r"composition gives epsilon ([\d.]+)", combined_guarantee([first, second]))
    assert exact.get_epsilon(1.1e-5) <= float(shown[1]) < 1.03 * exact.get_epsilon(1.1e-5)
    assert "with epsilon at most 2.00 and" in methods_paragraph(second)
    for privacy in NO_DP, PRIVATE | {"unit": "person"}:
        assert not re.search(r"\d", combined_guarantee([first, ran(SURVIVAL, privacy)]))
    with_model = combined_guarantee([first, evaluated(count=50, privacy=PRIVATE)])
    assert "leaves out the training of models that were used: known-1" in with_model


def test_several_folders_make_one_report_in_their_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, task, privacy in ("b", DESCRIBE, NO_DP), ("a", SURVIVAL, PRIVATE):
        history = with_summary(ran(task, privacy, job_id=name), name=f"job {name}")
        write_results(tmp_path / name, files_of(history))

    def report(*words):
        return CliRunner().invoke(app, ["job", "report", *words], catch_exceptions=False).stdout

    assert re.findall('"id": "(.)"', report("b", "a", "--json")) == ["b", "a"]
    page, annex = ((tmp_path / "report" / it).read_text() for it in ("report.html", "dpia.md"))
    order = ["1. job b", "Table 1.", "2. job a", "Figure 1.", "Table 2."]
    assert re.findall(r"(?<=job\">)[^<]+|(?:Table|Figure) \d\.", page) == order
    assert "no guarantee for these jobs together" in page
    assert "before it left. (job 2)" in annex
    assert "can reveal single rows. (job 1)" in annex
    with pytest.raises(InputError, match="named twice"):
        report("a", "a")


def test_a_member_who_may_not_fetch_gets_no_estimates(tmp_path):
    history = ran(LOGISTIC, NO_DP)

    def denied(job_id):
        raise BlindsumError("A viewer may not do this.")

    def asked(fetch):
        remote = SimpleNamespace(
            watch=lambda job_id, persist: [([], history.summary)],
            evidence=lambda job_id: history.evidence,
            fetch=fetch,
        )
        return written([JobHistory.ask(remote, "job")], tmp_path)[0]

    assert "Figure 1." in asked(lambda job_id: files_of(history))
    page = asked(denied)
    assert "A viewer may not do this." in page
    assert "age: odds ratio" not in page
    assert "Figure 1." not in page


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_every_table_and_figure(tmp_path):
    column, labels = "=<i>$\\x$", ["_<b>$a^$", "@病院|&"]
    frame, columns = cohort().rename(columns={"arm": column}), {column: {"categories": labels}}
    described = ran(DESCRIBE | {"columns": AGE | columns, "by": column}, NO_DP, frame, "one")
    timed = ran(SURVIVAL | {"columns": columns, "by": column}, NO_DP, frame, "two")
    page, annex = written([described, timed], tmp_path)
    assert not re.search(r"<[ib]>\$|<script|<a |<link|&#39;[=@]", page)
    assert '<th scope="col">_&lt;b&gt;$a^$ ' in page
    assert not re.search(r"<|(?<!\\)[$@]", annex)
    curves, forest = map(texts, re.findall(r'src="([^"]*)"', page))
    assert [curves.count(it) for it in labels] == [2, 2]  # In the legend, and with those at risk.
    assert {column, *labels} <= {*forest}
