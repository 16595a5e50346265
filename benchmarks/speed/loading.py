"""Loading a registered table as a worker does, beside `pyarrow.csv.read_csv`, on one thread.

`python loading.py ROWS UNIT` prints the figures as JSON. The rows are like those of the diabetes
job, with more columns of measurements, some of which hardly repeat a value.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from blindsum_client.datasets.reading import read_registered
from blindsum_client.executors.interface import Setup
from blindsum_client.executors.tabular.executor import TabularExecutor
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Column

JOB = Path(__file__).parents[2] / "examples" / "diabetes" / "job.toml"
PERSON = "patient_nbr"
# Each measurement's number of decimals.
MEASUREMENTS = {"pressure": 1, "glucose": 2, "creatinine": 3, "charge": 4, "risk": 14}
KEY = bytes(16)
REGISTERED_ROWS = 10_000
TURNS = 3


def make_job(unit: str) -> Job:
    raw = tomllib.loads(JOB.read_text())
    raw["task"]["columns"] |= {name: {"min": 0, "max": 200} for name in MEASUREMENTS}
    if unit != "person":
        raw["privacy"] = {"unit": unit}
    return Job.model_validate(raw)


def made_up_columns(job: Job, rows: int) -> Iterator[tuple[str, pa.Array]]:
    """Yield the job's columns with 3% of their cells missing, and some that no job reads."""
    random = np.random.default_rng(0)
    yield "encounter_id", pa.array(10**7 + random.permutation(rows))
    yield PERSON, pa.array(10**6 + 97 * random.integers(rows * 1.3, size=rows))
    yield "admitted", pa.array(random.integers(14_000, 20_000, rows, np.int32), pa.date32())
    wards = ["North", "South", "Day clinic", '"Surgery, 2nd floor"']
    yield "ward", pa.array(wards).take(random.integers(len(wards), size=rows))
    for name, column in job.schema_at("").described.items():
        cells = _cells(name, column, rows, random).cast(pa.string())
        yield name, pc.if_else(random.random(rows) < 0.03, "?", cells)


def _cells(name: str, column: Column, rows: int, random: np.random.Generator) -> pa.Array:
    if not column.groups:
        low, high = column.bounds
        return pa.array(random.uniform(low, high, rows).round(MEASUREMENTS.get(name, 0)))
    listed = [str(value) for group in column.groups.values() for value in group]
    if name.startswith("diag"):  # One code in five is among the hundreds that the job leaves out.
        listed = listed * 50 + [f"{code / 10:g}" for code in range(2000, 2800)]
    return pa.array(listed).take(random.integers(len(listed), size=rows))


def write_table(path: Path, job: Job, rows: int) -> None:
    names, columns = zip(*made_up_columns(job, rows), strict=True)
    lines = pc.binary_join_element_wise(*(it.cast(pa.string()) for it in columns), ",")
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in [",".join(names), *lines.to_pylist()])


def register(path: Path, job: Job) -> Setup:
    """Settle the table's form as `client add` does, and return what a worker is told."""
    from blindsum.jobs.submission import Submission
    from blindsum_client.datasets.examining import Choices, examine

    person = job.privacy.person
    choices = Choices(person=person, one_row_each=person is None)
    package = Submission.build(job, JOB.parent).package
    return Setup(
        site="a",
        job=package.job,
        manifest=package.manifest,
        code=path.parent,
        state=path.parent,
        data=path,
        person=person,
        registration=examine(path, choices, None, bytes(32)).registration,
        split_key=KEY.hex(),
        data_key=KEY.hex(),
    )


def load(setup: Setup, job: Job) -> None:
    """Under record privacy this also hashes every column of each row, to hold some rows out."""
    key = None if setup.person else KEY
    schema = job.schema_at(setup.site)
    read_registered(setup.data, setup.registration, schema, person=setup.person, content_key=key)


def read_csv(setup: Setup, job: Job) -> None:
    names = [*job.schema_at(setup.site).described, *filter(None, [setup.person])]
    pyarrow.csv.read_csv(
        setup.data,
        pyarrow.csv.ReadOptions(use_threads=False),
        convert_options=pyarrow.csv.ConvertOptions(include_columns=names, null_values=["?"]),
    )


def prepare(setup: Setup, _: Job) -> None:
    TabularExecutor(setup).prepare()


def measured(work: Callable[[Setup, Job], None], setup: Setup) -> tuple[float, float]:
    """Return the CPU seconds of some work, and the megabytes that it adds to the peak."""
    job = Job.model_validate_json(setup.job)
    before, began = _peak(), time.process_time()
    work(setup, job)
    return time.process_time() - began, _peak() - before


def _peak() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3


def compare(setup: Setup) -> dict[str, float]:
    """Run each kind of work in turn, each time in a fresh process, and return the medians."""
    runs: dict[str, list[tuple[float, float]]] = {"load": [], "read_csv": [], "prepare": []}
    for work in [load, read_csv, prepare] * TURNS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            runs[work.__name__].append(pool.apply(measured, (work, setup)))
    figures = {name: statistics.median(it for it, _ in found) for name, found in runs.items()}
    return figures | {"megabytes": statistics.median(it for _, it in runs["load"])}


def main(rows: int, unit: str) -> None:
    job = make_job(unit)
    with tempfile.TemporaryDirectory() as folder:
        # A few rows settle the same form as all of them would, and much sooner.
        write_table(path := Path(folder, "rows.csv"), job, REGISTERED_ROWS)
        setup = register(path, job)
        write_table(path, job, rows)
        print(json.dumps(compare(setup)))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
