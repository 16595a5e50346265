import re
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import blindsum
from blindsum.cli.main import app
from blindsum_common.errors import InputError
from blindsum_common.results.summary import Summary
from support.in_process import Federation
from support.studies import classifier_study, read_rows, table_study, vertical_study, write_rows

HOSTILE = "<script>x</script>\n# [a](http://b) |\x1b[2J =cmd() $\\x$"


def job(*words):
    return CliRunner().invoke(app, ["job", *map(str, words)], catch_exceptions=False).stdout


def trades(text):
    rows = [line.split() for line in text.splitlines() if re.match(r"\d+\.\d+ +\d+ ", line)]
    return {(float(row[0]), int(row[1])): (float(row[2]), float(row[3])) for row in rows}


@pytest.mark.slow
def test_the_plan_gives_the_noise_that_the_job_then_has(tmp_path):
    path, sites = table_study(tmp_path)
    text = job("plan", path, "--sizes", "2x1000, 500", "--set", "training.rounds=9")
    table, summary = trades(text), Federation(path, sites, {"training.rounds": 9}).run()
    sigma, noise = table[3, 9]
    assert sigma == pytest.approx(summary.noise_multiplier, rel=0.01)
    # Three sites each add sigma / sqrt(2) to a sum over a tenth of 2,000 training rows.
    assert noise == pytest.approx(sigma * 1.5**0.5 / 200, rel=0.05)
    assert table[1, 9] > table[3, 9] > table[8, 9]
    assert table[3, 27] > table[3, 9] > table[3, 3]


def test_a_slower_link_or_site_takes_longer(tmp_path):
    path, _ = classifier_study(tmp_path)

    def seconds(*options):
        text = job("plan", path, "--set=privacy.unit=none", "--latency=0", *options)
        return int(re.search(r"Time, roughly: (\d+) s", text)[1])

    # 300 rounds, each of 2,691 weights both ways at 1 Mbit/s, or of 800 rows.
    assert seconds("--bandwidth=1") - seconds() == pytest.approx(300 * 64 * 2691 / 1e6, rel=0.25)
    assert seconds("--speed=4000") - seconds() == pytest.approx(60, abs=1)


@pytest.mark.parametrize(
    "option", ["--sizes=5,5", "--sizes=a", "--sizes=0,5,5", "--bandwidth=0", "--speed=nan"]
)
def test_a_plan_refuses_impossible_conditions(tmp_path, option):
    with pytest.raises(InputError, match=option.partition("=")[0]):
        job("plan", table_study(tmp_path)[0], option)


@pytest.mark.parametrize(
    ("study", "settings", "said", "unsaid"),
    [
        pytest.param(
            table_study,
            {},
            "at delta 1e-05 for each record",
            "can reveal single rows",
            marks=pytest.mark.slow,
        ),
        (table_study, {"privacy.unit": "site"}, "counts as epsilon 6.64", "for each row"),
        pytest.param(
            table_study,
            {"privacy.noise_mode": "full"},
            "over all that",
            "joined by at most",
            marks=pytest.mark.slow,
        ),
        (table_study, {"assess": "only"}, "No model was trained", "Model updates"),
        pytest.param(
            table_study,
            {"aggregation.protocol": "none"},
            "saw each site's own",
            "was masked",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            classifier_study,
            {"privacy.unit": "none"},
            "None: this job ran without",
            "was clipped",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            vertical_study,
            {},
            "could read each shared person's label",
            "at delta",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            vertical_study,
            {"privacy.label_epsilon": 2},
            "with epsilon 2.00",
            "could read each",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_annex_says_what_the_job_did_and_no_more(tmp_path, study, settings, said, unsaid):
    path, sites = study(tmp_path)
    overrides = settings | {"training.rounds": 2}
    blindsum.simulate(path, sites, out := tmp_path / "out", overrides=overrides, quiet=True)
    job("report", out)
    annex = (out / "dpia.md").read_text()
    assert said in annex
    assert unsaid not in annex
    assert "complian" not in annex.lower()
    for needed in "5(1)(c)", "25(1)", "Article 26", "35(7)", "Chapter V", "4/2019", "a simulation":
        assert needed in annex
    assert ("Model card" in (out / "report.html").read_text()) == ("assess" not in settings)
    assert "Time, roughly" in job("plan", path)


@pytest.mark.slow
def test_hostile_names_stay_text_and_the_page_stands_alone(tmp_path):
    path, sites = table_study(tmp_path)
    for table in sites.values():
        header, *rows = read_rows(table)
        write_rows(table, [[*header, "<i>=x"], *([*row, "F"] for row in rows)])
    settings = {"name": "<img src=x> *a*", "task.columns.<i>=x": {"categories": ["F", HOSTILE]}}
    blindsum.simulate(path, sites, out := tmp_path / "out", overrides=settings, quiet=True)
    summary = Summary.model_validate_json((out / "summary.json").read_text())
    summary.refusals["d"] = summary.warnings["stall"] = HOSTILE
    (out / "summary.json").write_text(summary.model_dump_json())
    job("report", out)

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(page := (out / "report.html").read_text())
    assert not {"script", "i", "a", "link"} & {tag for tag, _ in tags}
    pictures = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(pictures) >= 7
    assert all(source.startswith("data:") for source in pictures)
    assert sum("<script>x</script>\\n" in text for text in texts) == 3
    annex = (out / "dpia.md").read_text()
    assert "\x1b" not in page + annex
    assert not re.search(r"<|(?<!\\)\]\(|^# .a|\*a\*", annex, re.MULTILINE)
    with pytest.raises(InputError, match="--as DIR"):
        job("report", tmp_path / "absent")
