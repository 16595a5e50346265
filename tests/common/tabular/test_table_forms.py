"""However a table was saved, it gives the same rows."""

import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from blindsum_common.tabular.reading.cells import spreadsheet_safe
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import load_rows
from blindsum_common.tasks.table import TableTask
from support.clinic import HEADER, ROWS, TARGET, VALUES, as_text, as_workbook, save, task_of

TABLE = [HEADER, *ROWS]
CLEAN = as_text(TABLE)
TITLES = [["Clinic export"], ["Printed:", "2024-03-01"], []]


def respelled(spell, **dialect):
    return as_text([HEADER, *([spell(cell) for cell in row] for row in ROWS)], **dialect)


def numbers(spell, **dialect):
    return respelled(lambda cell: spell(cell) if isinstance(cell, int | float) else cell, **dialect)


def missing_as(marker):
    return respelled(lambda cell: marker if cell is None else cell)


def as_parquet(convert=lambda column: column):
    columns = [convert(pa.array(cells)) for cells in zip(*ROWS, strict=True)]
    data = io.BytesIO()
    pq.write_table(pa.table(columns, names=HEADER), data)
    return data.getvalue()


FORMS = {
    "clean": CLEAN,
    "tabs": as_text(TABLE, delimiter="\t"),
    "semicolons": as_text(TABLE, delimiter=";"),
    "pipes": as_text(TABLE, delimiter="|"),
    "declared separator": "sep=;\n" + as_text(TABLE, delimiter=";"),
    "all quoted": as_text(TABLE, quoting=csv.QUOTE_ALL),
    "crlf": as_text(TABLE, lineterminator="\r\n"),
    "cr": as_text(TABLE, lineterminator="\r"),
    "no last newline": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": as_text(TABLE, delimiter="\t").encode("utf-16"),
    "cp1252": CLEAN.replace("lost", "décédé à Genève").encode("cp1252"),
    "decimal commas": numbers(lambda n: str(n).replace(".", ","), delimiter=";"),
    "quoted decimal commas": numbers(lambda n: str(n).replace(".", ",")),
    "thousands commas": numbers("{:,}".format),
    "thousands points": numbers(
        lambda n: f"{n:,}".translate(str.maketrans(",.", ".,")), delimiter=";"
    ),
    "thousands spaces": numbers(lambda n: f"{n:,}".replace(",", "\N{NO-BREAK SPACE}")),
    "floats": numbers(float),
    "exponents": numbers("{:e}".format),
    "guarded numbers": numbers("'{}".format),
    "question marks": missing_as("?"),
    "NA": missing_as("NA"),
    "spreadsheet errors": missing_as("#N/A"),
    "stray case": CLEAN.swapcase(),
    "stray spaces": as_text([[f" {'' if c is None else c}  " for c in row] for row in TABLE]),
    "title rows": as_text([*TITLES, *TABLE]),
    "padded title rows": as_text([["Export", *[""] * 7], [""] * 8, *TABLE]),
    "numbered header above": as_text([["", *(f"X{i}" for i in range(7))], *TABLE]),
    "groups above": as_text([["Patient", "", "", "", "", "Result", "", ""], *TABLE]),
    "sodium under groups": as_text(
        [["Patient", "", "Result"], [*HEADER, "Na"], *([*row, 140] for row in ROWS)]
    ),
    "empty rows": as_text([[], HEADER, [], ROWS[0], [""] * 8, *ROWS[1:], [], [" "]]),
    "header again": as_text([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "reversed columns": as_text([row[::-1] for row in TABLE]),
    "index column": as_text([[index or "", *row] for index, row in enumerate(TABLE)]),
    "trailing separators": as_text([[*row, "", ""] for row in TABLE]),
    "line break in a cell": CLEAN.replace("fine, went", "fine,\nwent"),
    "parquet": as_parquet(),
    "parquet dictionaries": as_parquet(pa.Array.dictionary_encode),
    "xlsx": as_workbook(data=TABLE),
    "xlsx with a cover and titles": as_workbook(
        cover=[["Read me"]], data=[*TITLES, *([None, *row] for row in TABLE)]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, form):
    rows = load_rows(save(tmp_path, FORMS[form]), task_of(), person="id")
    assert_array_equal(rows.values, VALUES)
    assert_array_equal(rows.target, TARGET)
    assert rows.persons.tolist() == [0, 1, 0, 2]
    assert rows.notes == ()
    assert not any(fit.unknown or fit.censored for fit in rows.fits.values())


@pytest.mark.parametrize(
    "content",
    [as_text(ROWS), as_text(ROWS, delimiter=";"), CLEAN, as_workbook(data=ROWS)],
    ids=["commas", "semicolons", "has a header after all", "xlsx"],
)
def test_columns_name_a_file_without_a_header(tmp_path, content):
    assert_array_equal(
        load_rows(save(tmp_path, content), task_of(), options=FormOptions(HEADER)).values, VALUES
    )


def read_cell(folder, text, column, **dialect):
    task = TableTask(target="y", classes=[0, 1], columns={"x": column})
    rows = load_rows(save(folder, as_text([["x", "y"], [text, 1]], **dialect)), task)
    return rows.values[0, 0], describe_fit(rows, task)[1]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (".7", 0.7),
        ("\N{MINUS SIGN}3", -3),
        ("(12.50)", -12.5),
        ("$1,234.50", 1234.5),
        ("1'234.5", 1234.5),
        ("1,23,456", 123456),
        ("TRUE", 1),
        ("inf", np.nan),
        ("1e999", np.nan),
        ("about 5", np.nan),
        ("<5", 5),
        ("> 89", 89),
        ("90+", 90),
        ("1.2.3", np.nan),
    ],
)
def test_numbers(tmp_path, text, number):
    assert_array_equal(read_cell(tmp_path, text, {"min": -1e6, "max": 1e6})[0], number)


def test_a_listed_category_is_not_a_missing_marker(tmp_path):
    assert read_cell(tmp_path, "None", {"categories": ["Norm", "None"]})[0] == 1
    assert np.isnan(read_cell(tmp_path, "None", {"categories": ["Norm"]})[0])


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "-cmd", "+x"])
def test_formulas_are_guarded_and_read_back(tmp_path, text):
    assert spreadsheet_safe(text) == f"'{text}"
    assert read_cell(tmp_path, spreadsheet_safe(text), {"categories": ["a", text]})[0] == 1


def test_negative_numbers_need_no_guard():
    assert spreadsheet_safe("-1.5e3") == "-1.5e3"
