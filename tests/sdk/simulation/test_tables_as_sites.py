"""`simulate` from Python: tables in place of files, a dict in place of a job file."""

import asyncio
import contextlib
import copy
import signal
import threading
import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import blindsum
from blindsum.jobs.progress import ProgressDisplay
from support.studies import TABLE_JOB, table_study

JOB = {
    "name": "mixed",
    "dataset": "clinic",
    "assess": "never",
    "privacy": {"unit": "none"},
    "training": {"rounds": np.int64(2)},
    "data": {"where": "admitted >= DATE '2020-02-01'"},
    "task": {
        "target": "died",
        "classes": ("False", "True"),
        "columns": {
            "age": {"min": 0, "max": 100},
            "stage": {"categories": [1, 2, 3]},
            "ward": {"categories": ["north", "south"]},
            7: {"min": -5, "max": 5},
        },
    },
}


def frame(seed, rows=150):
    random = np.random.default_rng(seed)
    columns = {
        "age": random.integers(20, 90, rows),
        "stage": random.choice([1, 2, 3, np.nan], rows),  # Integers, which NaN has made floats.
        "ward": pd.Categorical(random.choice(["north", "south", None], rows)),
        7: random.normal(size=rows),
        "admitted": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows), "D"),
        "died": random.random(rows) < 0.4,
        # The job reads none of these, but the whole row decides whether it is held out.
        "dose": random.choice([1.265, 2.0, 3e-5, 1e-9, 123456789012, np.nan], rows),
        "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows) * 8, "h"),
    }
    return pd.DataFrame(columns).set_index("age")


def outcome(sites, out, **options):
    summary = blindsum.simulate(JOB, sites, out, quiet=True, **options)
    return summary.metrics, (out / "model/model.safetensors").read_bytes()


def test_tables_give_the_model_that_their_csv_files_give(tmp_path):
    frames, job = {name: frame(name) for name in (1, 2, 3)}, copy.deepcopy(JOB)
    files = {str(name): tmp_path / f"{name}.csv" for name in frames}
    for name, table in frames.items():
        table.astype({"stage": "Int64"}).to_csv(files[str(name)], na_rep="NA")
    second, third = (frames[name].reset_index().rename(columns=str) for name in (2, 3))
    tables = {
        1: frames[1],
        2: pl.from_pandas(second, nan_to_null=False),
        3: pa.Table.from_pandas(third),
    }
    assert outcome(tables, tmp_path / "tables") == outcome(files, tmp_path / "files")
    assert job == JOB


def test_one_table_is_split_as_its_csv_file_is(tmp_path):
    table = frame(0, rows=450)
    table.to_csv(tmp_path / "all.csv")
    expected = outcome(tmp_path / "all.csv", tmp_path / "file", split="even:3")
    assert outcome(table, tmp_path / "table", split="even:3") == expected


@pytest.mark.parametrize(
    ("job", "sites", "problem"),
    [
        (JOB, frame(0), "dict of names and tables"),
        (JOB, dict.fromkeys("abc", (1, 2)), "the table of site a, which is of type tuple"),
        (JOB | {"nme": "x"}, {}, "The job: nme is not a known key"),
        (5, {}, "a file's path or a dict"),
    ],
)
def test_errors_name_what_the_caller_gave(job, sites, problem, tmp_path):
    with pytest.raises(blindsum.InputError, match=problem):
        blindsum.simulate(job, sites, tmp_path)


def test_an_interrupt_stops_a_simulation_inside_an_event_loop(tmp_path, monkeypatch):
    _, sites = table_study(tmp_path)
    rounds = []

    def show(self, lines, summary):
        if lines and not rounds:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        rounds.extend(lines)

    async def cell():
        endless = {"training.rounds": 100_000, "privacy.unit": "none"}
        with pytest.raises(KeyboardInterrupt):
            blindsum.simulate(tomllib.loads(TABLE_JOB), sites, tmp_path / "out", overrides=endless)

    monkeypatch.setattr(ProgressDisplay, "show", show)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(cell())
    assert 0 < len(rounds) < 100_000
