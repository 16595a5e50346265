"""A database query as a dataset, and the same job on the same rows in other formats."""

import asyncio
import contextlib
import csv
import sqlite3

import numpy as np
import polars as pl
import psycopg
import pyreadstat
import pytest

from blindsum_client.daemon import site_job
from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration, require_columns
from blindsum_client.executors.holdout import coins_by_content
from blindsum_client.policy.rules import RefusalError
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.settling.settle import settle
from support.in_process import Federation
from support.site_commands import run, write_model
from support.studies import python_job, table_study

PLAIN = {"privacy.unit": "none", "training.rounds": 3}
LABELS = {"sex": {1: "F", 2: "M"}, "outcome": {0: "well", 1: "ill"}}


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def load(url, name, path):
    """Copy a CSV file into a table, in reverse order."""
    kinds = "patient text, age int, marker numeric, sex char(1), outcome text"
    execute(url, f"CREATE TABLE {name} ({kinds})")
    with (
        psycopg.connect(url) as connection,
        connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy,
    ):
        copy.write("\n".join(path.read_text().splitlines()[:0:-1]))
    return query_file(path.with_suffix(".sql"), url, name)


def query_file(path, url, query):
    path.write_text(f"-- database: {url}\n{query}", encoding="utf-8")
    return path


def coded(path, suffix, labels=LABELS):
    """Save a CSV file's rows as Stata or SPSS, with codes and labels in place of some words."""
    frame = pl.read_csv(path).with_columns(
        pl.col(name).replace_strict({word: code for code, word in it.items()})
        for name, it in labels.items()
    )
    write = pyreadstat.write_dta if suffix == ".dta" else pyreadstat.write_sav
    write(frame, str(path.with_suffix(suffix)), variable_value_labels=labels)
    return path.with_suffix(suffix)


def rows(table):
    return [row for it in table.read(range(len(table.header))) for row in zip(*it, strict=True)]


@pytest.fixture
def url(new_database):
    return new_database()


@pytest.fixture
def study(tmp_path):
    return table_study(tmp_path, rows=60)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [0, 0.25])
def test_stata_spss_and_postgres_give_the_same_model_as_csv(study, url, validation):
    job, sites = study
    labels = {} if validation else LABELS  # Rows are held out by their cells, which are the codes.
    others = {"a": coded(sites["a"], ".dta", labels), "b": coded(sites["b"], ".sav", labels)}
    others["c"] = load(url, "c", sites["c"])
    settings = PLAIN | {"training.validation": validation}
    plain, mixed = Federation(job, sites, settings), Federation(job, others, settings)
    assert plain.run().state == mixed.run().state == "finished"
    for name, tensor in plain.model.items():
        assert tensor.any()
        np.testing.assert_allclose(mixed.model[name], tensor, atol=1e-5)


def test_every_format_holds_out_the_same_rows(study, url):
    job, sites = study
    schema, path, key = load_job(job).schema_at(""), sites["a"], bytes(32)

    def coins(source):
        form = Registration(form=settle(source).form)
        read = read_registered(source, form, schema, person=None, content_key=key)
        return sorted(zip(coins_by_content(key, read.contents), read.values.tolist(), strict=True))

    for source in coded(path, ".dta", {}), coded(path, ".sav", {}), load(url, "a", path):
        assert coins(source) == coins(path)


@pytest.mark.slow
def test_a_job_waits_for_the_database_and_then_needs_it_no_more(
    study, url, new_database, monkeypatch
):
    monkeypatch.setattr(site_job, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(site_job, "_RETRY_SECONDS", 0.1)
    job, sites = study
    federation = Federation(job, sites | {"c": load(url, "c", sites["c"])}, PLAIN)
    reached = asyncio.Event()

    def hold(site, frame):
        if site == "c" and "round 1 | sent training" in federation.log("c"):
            reached.set()
            return asyncio.Event().wait()
        return None

    async def scenario():
        async with federation.running():
            new_database.stop()
            try:
                job_id = await federation.submit()
                await federation.until(job_id, lambda it: "its dataset is missing" in it.detail)
            finally:
                new_database.start()
            await reached.wait()
            await federation.stop_site("c")
            execute(url, "DROP TABLE c")
            federation.downward = lambda site, frame: None
            federation.start_site("c")
            return await federation.until_ended(job_id)

    federation.downward = hold
    assert asyncio.run(scenario()).state == "finished"
    assert f"paused: Cannot open the dataset: Cannot query {url}" in federation.log("c")
    assert "postgresql" not in federation.log("coordinator")


def test_values_of_any_type_are_read_and_signs_stay_text(tmp_path, url):
    execute(url, "CREATE TYPE mood AS ENUM ('low'); CREATE DOMAIN flag AS boolean")
    query = """SELECT 1.250::numeric a, true::flag b, 'infinity'::date c, NULL::int d,
        '2020-01-31 10:00'::timestamp e, 'low'::mood f, '5% :x %s ü' g, 0.1::real h,
        ARRAY[true] i; -- The end."""
    table = settle(query_file(tmp_path / "q.sql", url, query))
    assert rows(table) == [
        ("1.250", "true", "infinity", "", "2020-01-31 10:00:00", "low", "5% :x %s ü", "0.1", "{t}")
    ]
    with pytest.raises(InputError, match="changed from number to text"):
        open_table(tmp_path, table.form.model_copy(update={"query": "SELECT 'one' a"}))


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
def test_a_query_changes_nothing_and_has_limits(tmp_path, request, monkeypatch, kind):
    setup = "CREATE TABLE t (x int); INSERT INTO t VALUES (2), (1), (3)"
    writes = ["DELETE FROM t", "DELETE FROM t RETURNING x", "SELECT 1; COMMIT; DELETE FROM t"]
    if kind == "postgres":
        execute(url := request.getfixturevalue("url"), setup)
        execute(url, "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'DELETE FROM t RETURNING 1'")
        writes += ["SELECT f()", "WITH d AS (DELETE FROM t RETURNING x) SELECT * FROM d"]
    else:
        url = "sqlite:///my data.db"
        with contextlib.closing(sqlite3.connect(tmp_path / "my data.db")) as connection:
            connection.executescript(setup)
        writes.append(f"VACUUM INTO '{tmp_path}/copy.db'")

    def result(query):
        return settle(query_file(tmp_path / "q.sql", url, query))

    for query in writes:
        with pytest.raises(InputError, match="one SELECT that changes nothing"):
            result(query)
    assert rows(result("t")) == [("1",), ("2",), ("3",)]
    assert result("SELECT x FROM t ORDER BY x DESC").digest == result("t").digest
    assert result("SELECT x + 1 AS x FROM t").digest != result("t").digest
    assert rows(result("SELECT x FROM t WHERE x > 5")) == []
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    monkeypatch.setattr(limits, "MAX_ROWS", 5000)
    with pytest.raises(InputError, match="limit of 5,000 rows"):
        result(endless.format("x"))
    monkeypatch.setattr(limits, "MAX_QUERY_SECONDS", 0.1)
    with pytest.raises(InputError, match=r"limit of 0\.1 seconds"):
        result(endless.format("max(x)"))


def test_a_query_is_registered_checked_and_updated(site, study, url, tmp_path):
    job, sites = study
    load(url, "stays", sites["a"])
    assert f"{url} is a database. Give --query" in site.add(url, status=2)
    assert f"{url} has no such column" in site.add(url, "--query=stays", "--person=x", status=2)
    (tmp_path / "stays.sql").write_text("SELECT * FROM stays;\n")
    shown = site.add(url, "--query", tmp_path / "stays.sql", "--person=patient")
    assert "60 rows of 30 persons. Form: database query" in shown
    assert site.dataset.path == url
    assert f'"clinic" is now {url}' in site.update(url, "--keep-back=sex")
    site.update(url, "--offer=sex")
    assert "60 rows of 30 persons" in run("client", "check", site.path, "--job", job, status=1)
    assert f"is a query of {url}" in run("client", "check", site.path)
    with pytest.raises(RefusalError, match="only jobs on tables"):
        require_columns(load_job(python_job(tmp_path, "")), "", site.dataset.registration)
    assert "not a database" in site.update(sites["a"], "--query=stays", status=2)


def test_no_other_source_of_the_same_rows_gets_a_budget_of_its_own(site, study, url):
    path = study[1]["a"]
    load(url, "stays", path)
    site.add(path, "--person=patient")
    sources = {
        "stata": [coded(path, ".dta")],
        "query": [url, "--query=stays"],
        "narrow": [url, "--query=SELECT 'x' || patient AS patient FROM stays WHERE age > 50"],
    }
    for name, source in sources.items():
        assert "share one budget" in site.add(*source, "--person=patient", name=name)


def test_a_database_has_one_budget_under_any_spelling_and_after_removal(site, study, url):
    load(url, "stays", study[1]["a"])
    site.add(url, "--query=SELECT age FROM stays", "--one-row-each")
    run("client", "remove", site.path, "clinic")
    if url.startswith("sqlite"):
        folder, _, name = url.rpartition("/")
        respelt = f"{folder}/../{folder.rpartition('/')[2]}/{name}"
    else:
        respelt = f"{url}{'&' if '?' in url else '?'}sslmode=prefer"
    shown = site.add(respelt, "--query=SELECT marker FROM stays", "--one-row-each", name="other")
    assert "share one budget" in shown


@pytest.mark.parametrize("rest", [":hunter2@127.0.0.1:1/d", "@127.0.0.1:1/d?password=hunter2"])
def test_a_password_in_a_url_is_neither_stored_nor_shown(site, rest):
    shown = site.add(f"postgresql://me{rest}", "--query=t", status=2)
    assert "PGPASSWORD" in shown
    assert "hunter2" not in shown
    assert site.dataset is None


def test_local_commands_take_a_url_and_a_statistics_file(study, url, tmp_path):
    job, sites = study
    load(url, "stays", path := sites["a"])
    model, out = write_model(tmp_path / "model", load_job(job).task), tmp_path / "out.csv"

    def outputs(*source):
        run("predict", model, *source, "--out", out, "--id=patient")
        draft = run("job", "draft", *source, "--target=outcome", "--dataset=d")
        return sorted(csv.reader(out.read_text().splitlines())), draft

    assert outputs(url, "--query=stays") == outputs(coded(path, ".sav")) == outputs(path)
    assert "Give --id" in run("predict", model, url, "--query=stays", "--out", out, status=2)
    assert run("evaluate", model, url, "--query=stays") == run("evaluate", model, path)
