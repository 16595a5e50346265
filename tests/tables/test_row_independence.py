"""Differential privacy needs this: one row never causes an error or changes how another is read."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blindsum_client.tables import MissingColumnsError, describe_fit, load_rows
from tables.clinic import HEADER, ROWS, as_text, as_workbook, save, task_of

PIECES = [
    *['"', '""', ",", ";", "\t", "|", " ", "'", "\\", "=", "%", "(", ")", "-", ".", "?", "sep=;"],
    *["1", "1,5", "1.234", "1e999", "1e-999999999999999999999", "nan", "sNaN", "inf", "9" * 500],
    *["F", "home", "true", "Total", "x" * 3000, "\x00", "\x1a", "\x0c", "\u2028", "²", "é", "東"],
    *HEADER,
]


def hostile_cells(chance):
    return ["".join(chance.choices(PIECES, k=chance.randint(0, 3))) for _ in HEADER * 2][
        : chance.choice([1, 3, 7, 8, 8, 8, 9, 16])
    ]


def table_of(path, columns):
    rows = load_rows(path, task_of(), person="id", columns=columns)
    describe_fit(rows, task_of())
    return np.column_stack([rows.values, rows.target])


def assert_others_unchanged(with_row, without, position):
    if len(with_row) > len(without):
        with_row = np.delete(with_row, position, axis=0)
    assert_array_equal(with_row, without)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "head",
    [[HEADER], [["Export"], HEADER], [["", *(f"X{i}" for i in range(7))], HEADER], []],
    ids=["header", "title", "two-row header", "no header"],
)
def test_one_more_line_changes_no_other_row(tmp_path, separator, head):
    chance = random.Random(f"{separator}{head}")
    ambiguous = ["p4", "33", "70,5", "1.234", "m", "2.0", "HOME", "two\nlines"]
    records = [as_text([row], delimiter=separator) for row in [*ROWS, ambiguous]]
    top, columns = as_text(head, delimiter=separator), None if head else HEADER
    without = table_of(save(tmp_path, top + "".join(records)), columns)
    assert len(without) == len(records)
    for _ in range(120):
        position = chance.randint(0, len(records))
        line = separator.join(hostile_cells(chance)) + "\n"
        text = "".join([top, *records[:position], line, *records[position:]])
        assert_others_unchanged(table_of(save(tmp_path, text), columns), without, position)


def test_one_more_row_of_a_sheet_changes_no_other(tmp_path):
    chance = random.Random(0)
    without = table_of(save(tmp_path, as_workbook(data=[HEADER, *ROWS])), None)
    for _ in range(40):
        position = chance.randint(0, len(ROWS))
        row = ["".join(filter(str.isprintable, cell)) for cell in hostile_cells(chance)]
        row[chance.randrange(len(row))] = chance.choice([1e308, -0.0, True, 0.1])
        book = as_workbook(data=[HEADER, *ROWS[:position], row, *ROWS[position:]])
        assert_others_unchanged(table_of(save(tmp_path, book), None), without, position)


def test_a_job_cannot_ask_whether_a_name_is_in_the_table(tmp_path):
    task = task_of().model_copy(
        update={"target": "Jane Doe", "columns": {"Bern": task_of().columns["sex"]}}
    )
    with pytest.raises(MissingColumnsError) as raised:
        load_rows(save(tmp_path, "name,city,sex\nJane Doe,Bern,F\nJo Roe,Lyon,M\n"), task)
    assert raised.value.columns == ["Bern", "Jane Doe"]
