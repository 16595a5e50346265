"""Files as people save them, through `client add`, `client check`, `job draft` and `predict`."""

import tomllib
from typing import NamedTuple

import pytest
from numpy.testing import assert_allclose

from support.clinic import as_text, as_workbook, save
from support.site_commands import attempt, run, write_job, write_model

DOSES = [1.234, 0.5, 2.345, 17.25, 8.125, 3.75, 12.0, 0.875, 6.5, 9.171, 4.25, 15.5]
HEADER = ["dose", "town", "outcome"]
ROWS = [[dose, ["Zürich", "Genève"][at % 2], at // 2 % 2] for at, dose in enumerate(DOSES)]
CLEAN = as_text([HEADER, *ROWS])
COLUMNS = {"dose": (0, 20), "town": ["Zürich", "Genève"]}


def with_columns(names, cells):
    """More columns after the first. `cells` gives them for each row, as they are written."""
    rows = [[row[0], *cells(at), *row[1:]] for at, row in enumerate(ROWS)]
    lines = [[HEADER[0], *names, *HEADER[1:]], *rows]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def as_r(separator, quote='"', decimal="."):
    lines = [[quote + name + quote for name in HEADER]] + [
        [f"{quote}{at}{quote}", str(dose).replace(".", decimal), quote + town + quote, str(outcome)]
        for at, (dose, town, outcome) in enumerate(ROWS, 1)
    ]
    return "".join(separator.join(line) + "\n" for line in lines)


class Saved(NamedTuple):
    content: str | bytes
    warning: str = ""  # What the owner is told of a file that is read.
    error: str = ""  # What the owner is told of one that is not, until `flags` settle it.
    flags: tuple[str, ...] = ()


LEFT_OUT = "of units, totals or notes, first on line"
SAVED = {
    "a cell that names an encoding": Saved(
        with_columns(["note"], lambda at: ["coding=cp932" * (at == 0)])
    ),
    "points between semicolons": Saved(as_text([HEADER, *ROWS], delimiter=";")),
    "R": Saved(as_r(" ")),
    "R with tabs and no quotes": Saved(as_r("\t", quote="")),
    "R with decimal commas": Saved(as_r(" ", decimal=",")),
    "comments": Saved("# Export, ward 3, March\n# by: us\n" + CLEAN),
    "a title with commas": Saved("Export, third ward, spring\n" + CLEAN),
    "settings above": Saved("Study,ABC\nDate,2024-01-01\nRows,12\n\n" + CLEAN),
    "pipes in a name and its cells": Saved(with_columns(["codes (a|b)"], lambda at: ["a|b"])),
    "a ditto mark": Saved(with_columns(["ward"], lambda at: ['"']), "lone quote in 12 rows"),
    "two ditto marks": Saved(with_columns(["a", "b"], lambda at: '""'), "lone quote in 12 rows"),
    "three ditto marks": Saved(with_columns("abc", lambda at: '"""'), "lone quote in 12 rows"),
    "units": Saved(as_text([HEADER, ["mg/kg", "", ""], *ROWS]), f"1 row {LEFT_OUT} 2"),
    "totals and a footnote": Saved(
        CLEAN + "Total,,6\n\nSource: our pharmacy\n", f"2 rows {LEFT_OUT} 14"
    ),
    "totals on a sheet": Saved(
        as_workbook(data=[HEADER, *ROWS, ["Total", None, 6]]), f"1 row {LEFT_OUT} 14"
    ),
    "psql": Saved(
        CLEAN.replace(",", " | ").replace("\n", "\n-----+----+---\n", 1) + "(12 rows)\n",
        f"2 rows {LEFT_OUT} 2",
    ),
    "one line in another encoding": Saved(
        with_columns(["note"], lambda at: ["K?ln" * (at == 4)]).encode().replace(b"?", b"\xf6"),
        error="Line 6 of FILE is not UTF-8",
        flags=("--encoding", "utf-8"),
    ),
    "two stray quotes": Saved(
        with_columns(["note"], lambda at: [{2: '"a', 5: 'b"'}.get(at, "")]),
        error="Line 4 of FILE opens a quote",
        flags=("--no-multiline",),
    ),
    "both decimal marks in a column": Saved(
        as_text([HEADER, *ROWS], delimiter=";").replace("0.5", "0,5").replace("17.25", "17,25"),
        error="'1.234' in the column 'dose', on line 2 of FILE",
        flags=("--decimal", "point"),
    ),
    "row names under an ID": Saved(
        as_text([["id", *HEADER], *([at + 1, f"p{at}", *row] for at, row in enumerate(ROWS))]),
        error="Line 2 of FILE",
        flags=("--row-names",),
    ),
    "two sheets": Saved(
        as_workbook(old=[HEADER, *ROWS[:3]], new=[HEADER, *ROWS]),
        error="each of the sheets 'old', 'new'",
        flags=("--sheet", "new"),
    ),
}


def commands(site, path, model):
    return [
        ["client", "add", site.path, "clinic", path, "--epsilon=10"],
        ["job", "draft", path, "--target=outcome", "--dataset=clinic", "--features=dose,town"],
        ["predict", model, path, "--out", path.with_suffix(".out")],
    ]


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_result_or_names_the_flag_that_will(site, tmp_path, name):
    saved = SAVED[name]
    job, task = write_job(tmp_path, "outcome", [0, 1], **COLUMNS)
    model, path = write_model(tmp_path / "model", task), save(tmp_path, saved.content, "saved.csv")
    for words in commands(site, path, model) if saved.error else ():
        error = run(*words, status=2).replace(str(path), "FILE")
        assert saved.error in error
        assert saved.flags[0] in error
        assert site.dataset is None

    add, draft, predict = (attempt(*it, *saved.flags) for it in commands(site, path, model))
    assert (add.status, draft.status, predict.status) == (0, 0, 0), (add, draft, predict)
    checked = site.check(job)
    for said in (add.err, checked, predict.err) if not saved.error else ():
        assert saved.warning in said
        assert ("Warning" in said) == bool(saved.warning)
    rows = site.rows(task)
    assert rows.values.tolist() == [[dose, at % 2] for at, dose in enumerate(DOSES)]
    assert rows.target.tolist() == [row[2] for row in ROWS]

    clean = save(tmp_path, CLEAN, "clean.csv")
    clean_draft, _ = (attempt(*words) for words in commands(site, clean, model)[1:])
    assert tomllib.loads(draft.out) == tomllib.loads(clean_draft.out)
    scores = [line for line in path.with_suffix(".out").read_text().splitlines() if line != ",,"]
    assert scores == clean.with_suffix(".out").read_text().splitlines()


def read(site, content, bounds, *flags):
    """The column x as a job reads it, and what `client check` says."""
    site.add(save(site.root, content, "values.csv"), *flags)
    job, task = write_job(site.root, "y", [0, 1], x=bounds)
    return site.rows(task).values[:, 0], site.check(job)


@pytest.mark.parametrize(
    ("content", "bounds", "values"),
    [
        ("x,y\n0.5%,0\n1%,1\n2.1%,0\n", (0, 1), [0.005, 0.01, 0.021]),
        ("x,y\n0.5%,0\n1%,1\n2.1%,0\n", (0, 100), [0.5, 1, 2.1]),
        ('c,x,y\n"7,63",9.171,0\n"9,72",52.902,1\n"5,7",800,0\n', (0, 1e5), [9171, 52902, 800]),
        ("x;y\n0.987;0\n1.234;1\n2.345;0\n", (0, 1000), [0.987, 1.234, 2.345]),
        ("x;y\n0.987;0\n1.234;1\n2.345;0\n", (0, 10_000), [0.987, 1.234, 2.345]),
    ],
)
def test_a_whole_column_is_read_one_way(site, content, bounds, values):
    assert_allclose(read(site, content, bounds)[0], values)


def test_a_decimal_mark_that_is_given_spares_a_column_that_proves_the_other(site):
    content = "w;v;x;y\n" + "1,5;1.250;0.25;0\n" * 3 + "2,5;2.250;1.234;1\n"
    assert read(site, content, (0, 5000), "--decimal=comma")[0][-1] == 1.234


def test_even_one_censored_value_is_its_limit_and_is_shown(site):
    values, checked = read(site, "x,y\n<0.5,0\n" + "3,1\n" * 40, (0, 20))
    assert values[0] == 0.5
    assert "'x' is censored in 1 of 41 rows, such as '<0.5'" in checked


@pytest.mark.parametrize(
    "header", ["Given Name,Home Town,Test Result", "Q1,Q2,Q3"], ids=["spaces", "numbered"]
)
def test_a_job_that_guesses_a_row_is_not_told_its_values(site, tmp_path, header):
    rows = "Ann,Bern,positive\nBo,Lyon,negative\nCy,Bern,negative\nDi,Lyon,positive\n"
    assert "4 rows" in site.add(save(tmp_path, f"{header}\n{rows}", "words.csv"))
    job, _ = write_job(tmp_path, "positive", [0, 1], Bern=(0, 1), Oslo=(0, 1))
    assert "the table has no 'Bern', 'Oslo', 'positive'" in site.check(job, status=1)


def test_totals_are_left_out_for_their_text_and_not_their_place(site, tmp_path):
    site.add(path := save(tmp_path, CLEAN + "Total,,6\n", "totals.csv"))
    _, task = write_job(tmp_path, "outcome", [0, 1], **COLUMNS)
    path.write_text(CLEAN + "Total,,6\n7,Zürich,1\n", encoding="utf-8")
    assert site.rows(task).values[:, 0].tolist() == [*DOSES, 7]


def test_a_legacy_encoding_is_shown_by_one_of_its_texts(site, tmp_path):
    path = save(tmp_path, "town,y\nŁódź,1\nPoznań,0\n".encode("cp1250"), "polish.csv")
    said = site.add(path)
    assert "Łódź" not in said
    assert "If that is garbled, give --encoding" in said
    assert "One text reads 'Łódź'" in site.update(path, "--encoding=cp1250")
