"""What the expressions of `[data]` compute, and which are refused."""

import math
import random
import sqlite3
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Column, PlainSchema
from blindsum_common.settings.data import Data, with_data
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.settling.settle import load_rows
from support.cohorts import NUMBER, derived, job_with, write

CODES = ["i63.9", "i630", "i61", "e11.9", "j18", "i6"]


class RandomSql:
    """Writes expressions that mean the same to SQLite, with as few brackets as it can."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def number(self, depth):
        if depth <= 0:
            return self.pick(["a", "b", '"c d"', "a", "b", "0.0", "2.0", "1.5", "(-1.0)"])
        n, c = lambda: self.number(depth - 1), lambda: self.condition(depth - 1)
        return self.pick(
            [
                lambda: f"{n()} {self.pick('+-*/')} {n()}",
                lambda: f"({n()} {self.pick('+-*/')} {n()})",
                lambda: f"{self.pick(['abs', 'ln', 'log10', 'sqrt', '-'])}({n()})",
                lambda: f"COALESCE({n()}, NULL, {n()})",
                lambda: f"NULLIF({n()}, {n()})",
                lambda: f"CASE WHEN {c()} THEN {n()} WHEN {c()} THEN {n()} END",
                lambda: f"CASE {n()} WHEN {n()} THEN {n()} ELSE {n()} END",
            ]
        )()

    def condition(self, depth):
        n, c = lambda: self.number(depth - 1), lambda: self.condition(depth - 1)
        no, sign = self.pick(["", "NOT "]), self.pick(["=", "<>", "<", "<=", ">", ">="])
        simple = [
            lambda: f"{n()} {sign} {n()}",
            lambda: f"{n()} {no}BETWEEN {n()} AND {n()}",
            lambda: f"{n()} {no}IN ({self.pick(['1, 2', '0, NULL', 'a, 2', '-1'])})",
            lambda: f"({n()}) IS {no}NULL",
            lambda: f"code {no}LIKE '{self.pick(['I63%', 'i6_', '_1%', 'J18'])}'",
            lambda: f"SUBSTR(code, {self.pick('12')}, {self.pick('123')}) {no}IN ('i63', '6', 'e')",
            lambda: f"COALESCE(code, 'x') {sign} '{self.pick(CODES)}'",
        ]
        joined = [
            lambda: f"{c()} {self.pick(['AND', 'OR'])} {no}{c()}",
            lambda: f"{no}({c()} {self.pick(['AND', 'OR'])} {c()})",
            lambda: f"({c()}) IS {no}{self.pick(['TRUE', 'FALSE', 'NULL'])}",
        ]
        return self.pick(simple + joined * 2 * (depth > 0))()


def _or_null(function):
    def guarded(x):
        try:
            return function(x)
        except (TypeError, ValueError):
            return None

    return guarded


@pytest.mark.parametrize("seed", range(10))
def test_random_expressions_agree_with_sqlite(tmp_path, seed):
    sql = RandomSql(seed)
    numbers = [None, 0.0, 1.0, 2.0, -1.0, 1.5, 40.0]
    rows = [(*(sql.pick(numbers) for _ in "abc"), sql.pick([*CODES, None])) for _ in range(60)]
    database = sqlite3.connect(":memory:")
    for name, function in {"ln": math.log, "log10": math.log10, "sqrt": math.sqrt}.items():
        database.create_function(name, 1, _or_null(function))
    database.execute('CREATE TABLE t (a REAL, b REAL, "c d" REAL, code TEXT)')
    database.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
    columns = dict(zip(["a", "b", "c d", "code"], zip(*rows, strict=True), strict=True))
    path = write(tmp_path / "t.csv", row=range(60), **columns)

    expressions = [make(3) for make in (sql.number, sql.condition) for _ in range(15)]
    for text, ours in zip(expressions, derived(path, *expressions), strict=True):
        theirs = [value for (value,) in database.execute(f"SELECT {text} FROM t")]
        np.testing.assert_allclose(*np.array([ours, theirs], float), atol=1e-12, err_msg=text)

    where = expressions[-1]
    kept = load_rows(path, with_data(PlainSchema({"row": NUMBER}), Data(where=where)))
    expected = [row for (row,) in database.execute(f"SELECT rowid - 1 FROM t WHERE {where}")]
    assert kept.values[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("expression", "cells", "expected"),
    [
        ("x = 1", ["1", "1.0", " 01 ", "true", "2", "one", "NA"], [1, 1, 1, 1, 0, None, None]),
        ("x = '1'", ["1", "1.0", "TRUE", "one", "1+", "?"], [1, 1, 1, 0, 0, None]),
        ("x = ' Partial  anterior'", ["PARTIAL ANTERIOR ", "partial"], [1, 0]),
        ("x = 'None'", ["none", "NA", ">8"], [1, None, 0]),
        ("x NOT IN (250, 'V45')", ["250.0", "v45", "E11"], [0, 0, 1]),
        ("x > '65'", ["100", "7", "unknown"], [1, 0, None]),
        ("x + 0", ["1,500.5", "<0.5", "$3", "abc"], [1500.5, 0.5, 3, None]),
        ("x LIKE '01%'", ["0123", "123", "1"], [1, 0, 0]),
        ("LEFT(x, 3) BETWEEN 390 AND 459", ["428.0", "42", "V45", "460"], [1, 0, None, 0]),
        ("SUBSTRING(x FROM 2 FOR 4) + 0", ["I63.91", "I", "I1.2."], [63.9, None, None]),
        ("x = 900000000000207008", ["900000000000207008", "900000000000207009"], [1, 0]),
        (f"x = '{'a' * 60}b'", ["A" * 60 + "B", "a" * 60 + "c"], [1, 0]),
        ("5 / x", ["2", "0", "1e-320"], [2.5, None, None]),
        ("x % 3", ["7", "-7"], [1, -1]),
        ("x * x * x", ["1e99", "-2"], [None, -8]),
        ("POWER(x, 0) + EXP(x)", ["0", "1e9", "-"], [2, None, None]),
        ("ROUND(x) + FLOOR(x)", ["2.5", "-2.5"], [5, -6]),
        ("LEAST(x, 180)", ["10", "200", "-"], [10, 180, 180]),
    ],
)
def test_cells_are_read_as_jobs_read_them(tmp_path, expression, cells, expected):
    path = write(tmp_path / "t.csv", x=cells, y=["a"] * len(cells))
    with warnings.catch_warnings(action="error"):
        assert derived(path, expression, header_line=1) == [expected]


def test_the_decimal_mark_and_the_jobs_missing_codes_hold_in_expressions(tmp_path):
    path = write(tmp_path / "t.csv", ";", x=["1,5", "1.234", "999"], a1c=["None", "U", "NA"])
    described = {
        "x": Column(min=0, max=10, missing=[999]),
        "a1c": Column(categories=["None"], missing=["U"]),
    }
    found = derived(path, "x * 2", "a1c IS NULL", described=described, decimal="comma")
    assert found == [[3, 2468, None], [0, 1, 1]]


def test_columns_may_be_named_like_sql_keywords(tmp_path):
    names = ["time", "date", "year", "order", "interval", "left", "current_date", "größe", "if"]
    path = write(tmp_path / "t.csv", **{name: [1, 2] for name in names})
    assert derived(path, " + ".join(names).upper()) == [[9, 18]]


def test_derivations_build_on_each_other_and_become_categories(tmp_path):
    path = write(tmp_path / "t.csv", age=[40, 70, 95, "", 150], band=["x"] * 5)
    derive = {
        "decade": "FLOOR(age / 10)",
        "band": "CASE WHEN decade < 6 THEN 'Young' WHEN decade < 9 THEN 2 ELSE 'other' END",
    }
    columns = {
        "decade": Column(min=0, max=12, missing=[15]),
        "BAND": Column(categories={"old": ["2.0"], "young": ["young"]}),
    }
    data = Data(where="decade IS NULL OR decade <> 9", derive=derive)
    rows = load_rows(path, with_data(PlainSchema(columns), data))
    nan = np.nan
    np.testing.assert_array_equal(rows.values, [[4, 1], [7, 0], [nan, nan], [nan, nan]])
    assert rows.fits["BAND"].unknown_examples == ("other",)
    assert rows.cohort.tolist() == [True, True, False, True, True]


def test_a_rows_values_do_not_depend_on_a_hostile_neighbour(tmp_path):
    expressions = ["ln(x) / x", "LEFT(x, 2) = '12'", "x LIKE '1%'", "x < 'm'", "POWER(x, x) % 7"]
    usual = [str(number) for number in range(5000)]
    path = tmp_path / "t.csv"
    alone = derived(write(path, x=usual, y=usual), *expressions)
    odd = ["\ufdfa" * 10_000, "1e999", "\0", "-0", "9" * 399, "2020-02-30", "\U0001f600"]
    with warnings.catch_warnings(action="error"):
        beside = derived(write(path, x=odd + usual, y=odd + usual), *expressions, header_line=1)
    assert [column[-5000:] for column in beside] == alone


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("age > 1 AND lg(x) > 2", r"data.where, near character 13 \('lg\(x\) > 2'\).*Use LOG2"),
        ("age >", "near character 5.*missing value"),
        ("age at entry > 1", "double quotes"),
        ("blood.pressure > 1", "with a dot in double quotes"),
        ("(age > 1", "never closed. Add \\)"),
        ("CASE WHEN a THEN 1", "Add END"),
        ("code = 'I63", "never closed"),
        ("code = \u2018I63\u2019", "single quotes"),
        ("code = N'x'", "letter before the quote"),
        ("a > 1 && b > 1", "Use AND"),
        ("a; DROP TABLE t", "one expression"),
        ("a IN (SELECT b)", "one row"),
        ("a > AVG(a)", "not an allowed function"),
        ("random() < 0.5", "not an allowed function"),
        ("code REGEXP 'a+'", "not SQL"),
        ("code LIKE '%a%a%'", "takes a prefix"),
        ("code LIKE other", "fixed text"),
        ("LEFT(code, n) = 'a'", "whole number"),
        ("LOG(a) > 1", "Use LN, LOG10"),
        ("ABS(a, b) > 1", r"ABS\(x\)"),
        ("1 < a < 3", "BETWEEN"),
        ("a = NULL", "IS NULL"),
        ("a = 'x' OR 'y'", "not a condition"),
        ("a = 1 OR 2", "not a condition"),
        ("'age' >= 65", "double quotes"),
        ("a > '31/01/2020'", "2020-01-31"),
        ("a > '2021-02-29'", "2020-01-31"),
        ("YEAR(a) > '2020-01-01'", "where a date is needed"),
        ("DATE_DIFF('hour', a, b) > 1", "not one of year"),
        ("a > 1e999", "at most"),
        (" ", "empty"),
        pytest.param("(" * 500 + "a" + ")" * 500, "nested too deeply", id="brackets"),
        pytest.param("NOT " * 5000 + "a", "nested too deeply", id="nots"),
        pytest.param("a + " * 500 + "a", "nested too deeply", id="sum"),
        pytest.param("NULLIF(" * 19 + "a" + ", 1)" * 19, "2,000 operations", id="doubling"),
        pytest.param("a OR " * 20_000 + "a", "50,000 characters", id="long"),
    ],
)
def test_a_wrong_expression_is_refused_quickly_with_its_place_and_fix(expression, message):
    job_with("a")  # The first job imports the parser.
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        job_with(expression)
    assert time.process_time() - start < 1


def test_wrong_derivations_are_refused():
    with pytest.raises(InputError, match=r"data.derive.x: 'z' is not derived yet"):
        job_with(x="z + 1", z="a")
    with pytest.raises(InputError, match="needs a new name"):
        job_with(x="x / 10")
    with pytest.raises(InputError, match="used twice"):
        job_with(x="a", X="b")
    with pytest.raises(InputError, match="Give it categories"):
        job_with(x="CASE WHEN a THEN 'yes' END")
    with pytest.raises(InputError, match="limit of 200"):
        job_with(**{f"d{at}": "a" for at in range(201)})
    raw = job_with("LEFT(Patient, 1) = 'a'").model_dump()
    with pytest.raises(InputError, match=r"remove that column from \[data\]"):
        validate(Job, raw | {"privacy": {"person": "patient"}}, "job")
    with pytest.raises(InputError, match=r'not for task.kind = "python"'):
        validate(Job, raw | {"task": {"kind": "python", "entry": "task.py:Task"}}, "job")


def test_a_label_that_the_task_does_not_list_and_an_unused_derivation_get_warnings():
    job = job_with(y="CASE WHEN a > 1 THEN 1 WHEN a > 0 THEN 2 ELSE 0 END", z="a")
    unused, unlisted = Program.of(job.schema_at("")).warnings()
    assert "data.derive.z has no effect" in unused
    assert "data.derive.y can be 2," in unlisted


def test_a_jobs_data_follows_a_models():
    model = with_data(PlainSchema({"x": NUMBER}), Data(where="a > 1 -- why", derive={"x": "a"}))
    both = Program.of(with_data(model, Data(where="g", derive={"g": "b > x"})))
    assert ([*both.derived], {*both.where.names}) == (["x", "g"], {"a", "g"})
    with pytest.raises(ValueError, match="in another way"):
        with_data(model, Data(derive={"x": "b"}))


def test_a_job_without_expressions_is_stored_as_before_and_needs_no_parser():
    code = (
        "import sys; from blindsum_common.job.spec import default_job\n"
        "assert 'data' not in default_job().model_dump() and 'sqlglot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wildcards_on_a_derived_column_are_refused_since_they_would_match_nothing():
    task = {"target": "y", "classes": ["a", "b"]}
    task["columns"] = {"group": {"categories": ["E11*", "I10"], "wildcards": True}}
    job = {"name": "n", "dataset": "d", "task": task, "data": {"derive": {"group": "code"}}}
    with pytest.raises(InputError, match="cannot have wildcards"):
        validate(Job, job, "job.toml")
