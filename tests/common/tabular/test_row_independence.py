"""Differential privacy needs this: one row never causes an error or changes how another is read."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import settle
from blindsum_common.tasks.table import TableTask
from support.clinic import HEADER, ROWS, as_text, as_workbook, save, task_of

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


def registered(path, columns=None):
    return Registration(form=settle(path, FormOptions(columns)).form)


def table_of(path, registration):
    rows = read_registered(path, registration, task_of(), person="id")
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
    ambiguous = ["p4", "33", "70.5", "1.234", "m", "2.0", "HOME", "two\nlines"]
    records = [as_text([row], delimiter=separator) for row in [*ROWS, ambiguous]]
    top, columns = as_text(head, delimiter=separator), None if head else HEADER
    form = registered(path := save(tmp_path, top + "".join(records)), columns)
    without = table_of(path, form)
    assert len(without) == len(records)
    for _ in range(120):
        position = chance.randint(0, len(records))
        line = separator.join(hostile_cells(chance)) + "\n"
        text = "".join([top, *records[:position], line, *records[position:]])
        assert_others_unchanged(table_of(save(tmp_path, text), form), without, position)


def test_one_more_row_of_a_sheet_changes_no_other(tmp_path):
    chance = random.Random(0)
    form = registered(path := save(tmp_path, as_workbook(data=[HEADER, *ROWS])))
    without = table_of(path, form)
    for _ in range(40):
        position = chance.randint(0, len(ROWS))
        row = ["".join(filter(str.isprintable, cell)) for cell in hostile_cells(chance)]
        row[chance.randrange(len(row))] = chance.choice([1e308, -0.0, True, 0.1])
        book = as_workbook(data=[HEADER, *ROWS[:position], row, *ROWS[position:]])
        assert_others_unchanged(table_of(save(tmp_path, book), form), without, position)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "cp932", "utf-16", "gb18030"])
def test_one_line_of_any_bytes_changes_no_other_row(tmp_path, encoding):
    chance = random.Random(encoding)
    word = "décédé" if encoding in ("utf-8", "cp1252") else "死亡"
    task = TableTask(target="y", classes=[word, "no"], columns={"x": {"min": 0, "max": 9}})
    unit = "utf-16-le" if encoding == "utf-16" else encoding
    head, newline = "x,y\n".encode(encoding), "\n".encode(unit)
    lines = [f"{n},{word}\n".encode(unit) for n in range(6)]
    path = save(tmp_path, head + b"".join(lines))
    registration = Registration(form=settle(path, FormOptions(encoding=encoding)).form)
    for _ in range(300):
        position = chance.randint(0, len(lines))
        pieces = [
            bytes([chance.choice([*range(14, 256), 0xD8, 0xDC, 0x81, 0x22])]) for _ in range(6)
        ]
        hostile = b"".join(pieces[: 2 * chance.randint(1, 3)]) + newline
        save(tmp_path, b"".join([head, *lines[:position], hostile, *lines[position:]]))
        rows = read_registered(path, registration, task, person=None)
        assert rows.values[rows.target == 0, 0].tolist() == [*range(6)]


def test_stray_quotes_in_many_rows_merge_none(tmp_path):
    """With these, one more row once changed which rows paired up all the way down the file."""
    task = TableTask(target="y", classes=[0, 1], columns={"x": {"min": 0, "max": 99}})
    for first in ["0,a,0", '0,"two\nlines",0']:
        registration = registered(save(tmp_path, f"x,note,y\n{first}\n"))
        for count in (20, 21):
            text = f"x,note,y\n{first}\n" + "".join(f'{n},",1\n' for n in range(1, count))
            rows = read_registered(save(tmp_path, text), registration, task, person=None)
            assert rows.values[:, 0].tolist() == [*range(count)]


@pytest.mark.parametrize(("ending", "other"), [("\n", "\r"), ("\r\n", "\r"), ("\r", "\n")])
def test_the_other_kind_of_line_end_does_not_make_many_rows_of_one(tmp_path, ending, other):
    task = TableTask(target="y", classes=[0, 1], columns={"x": {"min": 0, "max": 99}})
    text = ending.join(["x,y,note", "1,0,a", "2,1,b", ""])
    registration = registered(save(tmp_path, text.encode()))
    path = save(tmp_path, f"{text}3,1,c{f'{other}9,1,d' * 50}{ending}".encode())
    rows = read_registered(path, registration, task, person=None)
    assert len(rows) == 3
    assert rows.values[:2, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ('1,0,"two\nlines",a\n' + "2,1,b\n" * 9, {}, "Line 4 .* too few cells, and line 2 has"),
        ('1,0,"' + "2,1,b,c\n" * 300 + '",a\n', {"multiline": True}, "Line 2 .* within 200 lines"),
    ],
    ids=["short rows that a quote could take in", "a cell of more lines than the limit"],
)
def test_a_form_in_which_rows_could_be_miscounted_is_not_settled(tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        settle(save(tmp_path, "x,y,note,more\n" + rows), FormOptions(**options))
