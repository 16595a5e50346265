"""Jobs with `[data]`, and what their expressions make of a table."""

import csv

import numpy as np

from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Column, PlainSchema
from blindsum_common.settings.data import Data, with_data
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import load_rows

NUMBER = Column(min=-1e30, max=1e30)

JOB = """
name = "cohort"
dataset = "clinic"
[data]
where = "age >= 65 AND code LIKE 'I63%' AND admitted >= '2020-01-01'"
[data.derive]
stay = "discharged - admitted"
log_stay = "ln(stay + 1)"
band = "CASE WHEN \\"systolic bp\\" >= 160 THEN 'high' WHEN \\"systolic bp\\" > 0 THEN 'usual' END"
poor = "rankin BETWEEN 3 AND 6"
[task]
target = "poor"
classes = [false, true]
[task.columns]
age = { min = 65, max = 100, missing = [999] }
log_stay = { min = 0, max = 5 }
band = { categories = ["usual", "high"] }
"""


def write(path, separator=",", **columns):
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = zip(*columns.values(), strict=True)
        csv.writer(file, delimiter=separator).writerows([[*columns], *rows])
    return path


def write_stays(path, count, seed=0, *, oldest=95, spelling="%d/%m/%Y"):
    """A table for `JOB`. Returns its columns, with dates as they are before they are spelt."""
    random = np.random.default_rng(seed)
    admitted = np.datetime64("2019-09-01") + random.integers(0, 600, count)
    stay = random.integers(0, 40, count)
    columns = {
        "age": random.integers(50, oldest, count),
        "code": random.choice(["I63.9", "i630", "I61.0"], count),
        "admitted": admitted,
        "discharged": admitted + stay,
        "systolic bp": random.integers(110, 200, count),
        "rankin": np.clip(stay // 7 + random.integers(-1, 2, count), 0, 6),
    }
    spelt = {
        name: [day.strftime(spelling) for day in columns[name].tolist()]
        for name in ("admitted", "discharged")
    }
    write(path, **columns | spelt)
    return columns


def in_cohort(columns):
    strokes = columns["code"] != "I61.0"
    return (columns["age"] >= 65) & strokes & (columns["admitted"] >= np.datetime64("2020-01-01"))


def job_with(where=None, **derive):
    task = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": 0, "max": 1}}}
    data = {"where": where, "derive": derive}
    return validate(Job, {"name": "n", "dataset": "d", "task": task, "data": data}, "job.toml")


def derived(path, *expressions, described=None, **options):
    """Each expression's value in each row, with None for NULL."""
    derive = {f"made {at}": text for at, text in enumerate(expressions)}
    schema = PlainSchema(dict.fromkeys(derive, NUMBER) | (described or {}))
    rows = load_rows(path, with_data(schema, Data(derive=derive)), options=FormOptions(**options))
    columns = rows.values.T[: len(derive)].tolist()
    return [[None if value != value else value for value in column] for column in columns]
