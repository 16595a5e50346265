"""A small table, its job, and ways to save it."""

import csv
import io
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blindsum_common.job.spec import Job
from blindsum_common.tasks.table import TableTask

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data in ../shared/data")

COLUMNS = {
    "age": {"min": 16, "max": 100},
    "weight": {"min": 30, "max": 200, "missing": [0]},
    "income": {"min": 1000, "max": 200_000},
    "sex": {"categories": ["F", "M"]},
    "stage": {"categories": [1, 2, 3]},
}
TARGETS = {
    "binary": {"classes": {"good": ["home"], "poor": ["dead", "care home"]}},
    "multiclass": {"classes": ["home", "dead", "care home"]},
    "number": {"min": 0, "max": 50},
}
HEADER = ["id", "age", "weight", "income", "sex", "stage", "outcome", "notes"]
ROWS = [
    ["p1", 71, 80.5, 12500, "F", 1, "home", "fine, went home"],
    ["p2", 45, None, 103000, "M", 3, "dead", 'said "no"'],
    ["p1", 72, 0, 13250, "F", 2, "care home", None],
    ["p3", 58, 61.25, 48000, None, 1, None, "lost; moved"],
]
VALUES = np.array(
    [
        [71, 80.5, 12500, 0, 0],
        [45, np.nan, 103000, 1, 2],
        [72, np.nan, 13250, 0, 1],
        [58, 61.25, 48000, np.nan, 0],
    ]
)
TARGET = np.array([0, 1, 1, np.nan])


def job_of(kind="binary", model="linear", **tables):
    task = {"target": "outcome", "columns": COLUMNS, "model": model, **TARGETS[kind]}
    return Job.model_validate({"name": "clinic", "dataset": "clinic", "task": task, **tables})


def task_of(kind="binary", model="linear") -> TableTask:
    return job_of(kind, model).task


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


def as_parquet(rows):
    header, *records = rows
    data = io.BytesIO()
    pq.write_table(pa.table([*map(list, zip(*records, strict=True))], header), data)
    return data.getvalue()


def save(folder, content, name="table"):
    """Write bytes, text or rows. The name has no extension, since formats go by content."""
    if not isinstance(content, str | bytes):
        content = as_text(content)
    path = folder / name
    path.unlink(missing_ok=True)  # Overwriting would make ext4 wait for the disk.
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
