"""Reading many rows at once gives what reading them one at a time gives, whatever they hold."""

import math
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from blindsum_common.hashing import keyed_hashes
from blindsum_common.settings.columns import Column
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, shorten
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.reading.delimited import table as delimited
from blindsum_common.tabular.reading.expressions.reader import _Source
from blindsum_common.tabular.reading.expressions.values import TEXT, bounded
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.reading.persons import PersonReader
from blindsum_common.tabular.reading.rows import _RESPELT_NUMBER, _standard_spelling, read_rows
from blindsum_common.tabular.reading.typed import parquet
from blindsum_common.tasks.table import TableTask
from support.plain_table import plain_persons, plain_table
from support.sweeps import slow_except

HEADER = ["id", "age", "dose", "ward", "outcome"]
TASK = TableTask(
    target="outcome",
    classes=["no", "yes"],
    columns={
        "age": {"min": 0, "max": 100, "missing": [99, "<1", "refused"]},
        "dose": {"min": -1, "max": 1},
        "ward": {"categories": ["a", "é", "1.5", "7", "None", "a,b"]},
    },
)
NUMERALS = [
    *["0", "-0", "007", "7", "99", "99.0", "1.5", "1,5", "1.234", "1,234", "1.234,5", "1 234"],
    *["1e5", "1E-5", "1,234e2", "1e99", "1e999", "5.397605e-79", ".5", "5.", "+5", "(5)", "12%"],
    *["<1", "90+", "$3", "0x1f", "1_0", "inf", "nan", "true", "9" * 40, "9" * 41, "\u0663", "²"],
]
WORDS = ["", "", "?", "NA", "None", "refused", "a", "A", "é", "東", "no", "yes", "Total", "a,b"]
SIGNS = [*'"""  ,;\t|\n\r\'=-.e\\\0\x0c\x1c\x85\xa0\u2028\u200b\ufeff', '""']
KEY = bytes(16)


def numeral(chance):
    def digits():
        return "".join(chance.choices("0123456789", k=chance.choice([1, 1, 2, 3, 3, 9, 17, 22])))

    fraction = chance.choice(["", f".{digits()}", f",{digits()}"])
    exponent = chance.choice(["", "", "", f"e{chance.randint(-110, 110)}"])
    return chance.choice(["", "", "-", " "]) + digits() + fraction + exponent


def hostile_cell(chance):
    if chance.random() < 0.2:
        return numeral(chance)
    if chance.random() < 0.8:
        return chance.choice(NUMERALS + WORDS * 2)
    return "".join(chance.choices(NUMERALS + WORDS + HEADER + SIGNS * 3, k=chance.randint(1, 3)))


def hostile_row(chance):
    if chance.random() < 0.15:
        shouted = [f" {name.upper()}" for name in HEADER]
        return chance.choice([HEADER, HEADER[::-1], shouted, ["", "years"], [], [" "] * 5])
    if chance.random() < 0.05:
        return ["1", '"', '"', "a", "no"]
    cells = [hostile_cell(chance) for _ in range(chance.choice([1, 4, 5, 5, 5, 5, 5, 5, 6]))]
    return cells + [""] * chance.choice([0, 0, 0, 0, 0, 2])


def hostile_form(chance):
    return Form(
        format="delimited",
        columns=HEADER,
        separator=chance.choice(",,,;;\t| §^"),
        encoding=chance.choice(["utf-8", "utf-8", "cp1252", "cp932", "utf-16-le"]),
        line_end=chance.choice("\n\n\r"),
        multiline=chance.random() < 0.5,
        rows_in_cells=chance.random() < 0.3,
        ragged=chance.random() < 0.5,
        not_data=[["", "years"]],
        total_labels=chance.choice([[], [(3, "Total")]]),
        decimal=chance.choice(".,"),
        decimal_exceptions=chance.choice([[], ["dose"]]),
    )


def hostile_file(chance, form):
    quoted_share = chance.choice([0, 0.3, 1])
    end = chance.choice(["\n", "\r\n"]) if form.line_end == "\n" else "\r"

    def written(cell):
        if chance.random() >= quoted_share:
            return cell
        if chance.random() < 0.03:
            cell += end + chance.choice(["more", form.separator.join("12345") + end])
        return '"' + cell.replace('"', '""') + '"'

    data = (form.separator.join(HEADER) + end).encode(form.encoding)
    for _ in range(chance.choice([0, 1, 60, 60, 60])):
        line = form.separator.join(map(written, hostile_row(chance)))
        data += (line + end).encode(form.encoding, errors="replace")
        if chance.random() < 0.05:
            data += chance.choice([b"\xff\xfe", b"\xe2\x82", b"\x00\xd8", b"\x81\x22"])
    return data + chance.choice(["", "", "1", '1"', '"1']).encode(form.encoding)


def plain_column(column, decimal, cells):
    """Return each cell's value, and the name of its kind."""
    reader = ColumnReader(column, decimal)
    convert = reader._category if column.groups else reader._number
    return [convert(cell)[0] for cell in cells], [convert(cell)[1].name for cell in cells]


def assert_same_numbers(found, expected):
    assert [*map(repr, found.tolist())] == [*map(repr, expected)]  # This tells 0 from -0.


def plain_spelling(cell):
    """Return a cell's standard spelling. The hostile cells have no times."""
    if re.fullmatch(_RESPELT_NUMBER, cell, re.ASCII):
        return pa.scalar(float(cell)).cast(pa.string()).as_py()
    lower = cell.encode().lower().decode()
    return "" if lower in MISSING_MARKERS else lower if lower in ("true", "false") else cell


def test_the_spellings_that_decide_which_rows_are_held_out_never_change():
    spellings = {
        "2": ["2", "2.0", "2.000", "2e0"],
        "1.265": ["1.265", "1.2650"],
        "0.00003": ["0.00003", "3e-05", "3E-5"],
        "1.23456789012e+11": ["123456789012", "123456789012.0"],
        "9007199254740993": ["9007199254740993"],
        "007": ["007"],
        "true": ["TRUE", "True"],
        "": ["", "NA", "NaN", "null"],
        "2020-01-31": ["2020-01-31", "2020-01-31 00:00:00", "2020-01-31T00:00:00.000"],
        "2020-01-31 08:30:10.05": ["2020-01-31T08:30:10.050000"],
    }
    for standard, others in spellings.items():
        assert {*_standard_spelling(pa.array(others, pa.large_string())).to_pylist()} == {standard}


def assert_rows_are(path, form, expected, loose):
    table = open_table(path, form)
    rows = read_rows(path, table, TASK, person="id", loose_ids=loose, content_key=KEY)
    columns = {name: [row[at] for row in expected] for at, name in enumerate(HEADER)}
    matrix = np.column_stack([rows.values, rows.target])
    for at, name in enumerate([*TASK.columns, "outcome"]):
        column, cells, fit = TASK.described[name], columns[name], rows.fits[name]
        values, kinds = plain_column(column, form.decimal_of(name), cells)
        assert_same_numbers(matrix[:, at], values)
        assert rows.unknown[:, at].tolist() == [kind == "UNKNOWN" for kind in kinds]
        counts = [*map(kinds.count, ["USABLE", "MISSING", "UNKNOWN", "CENSORED"])]
        assert [fit.usable - fit.censored, fit.missing, fit.unknown, fit.censored] == counts
        low, high = (-math.inf, math.inf) if column.groups else column.bounds
        assert fit.below == sum(value < low for value in values)
        assert fit.above == sum(value > high for value in values)
        unknown = [shorten(it) for it, kind in zip(cells, kinds, strict=True) if kind == "UNKNOWN"]
        assert fit.unknown_examples == tuple(dict.fromkeys(unknown))[:3]
    assert (rows.persons.tolist(), rows.person_ids) == plain_persons(columns["id"], loose)
    by_name = zip(*(map(plain_spelling, columns[name]) for name in sorted(HEADER)), strict=True)
    assert_array_equal(rows.contents, keyed_hashes(KEY, map(repr, by_name)))


@pytest.mark.parametrize("seed", slow_except(range(150), *range(30)))
def test_a_hostile_file_is_read_as_it_is_row_by_row(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    form, size = hostile_form(chance), chance.choice([1, 7, 7, 1000, 1000])
    monkeypatch.setattr(delimited, "block_rows", lambda width: size)
    (path := tmp_path / "rows.csv").write_bytes(data := hostile_file(chance, form))
    plain, table = plain_table(data, form), open_table(path, form)

    batches = table.read(range(len(HEADER)))
    found = [list(row) for batch in batches for row in zip(*batch, strict=True)]
    assert found == [row[: len(HEADER)] for row in plain.rows]
    assert (table.gaps, table.emptied) == (plain.gaps, plain.emptied)
    assert (table.oddities, table.first_lines) == (plain.oddities, plain.first_lines)
    assert (table.first_rows, [*table.last_rows]) == (plain.rows[:2], plain.rows[-100:])
    assert_rows_are(path, form, plain.rows, loose=chance.random() < 0.5)


@pytest.mark.parametrize("seed", range(10))
def test_hostile_parquet_cells_are_read_as_they_are_one_by_one(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(parquet, "block_rows", lambda width: 16)

    def stored():
        return chance.choices([hostile_cell(chance).encode(), None, b"1\xff"], [50, 5, 1])[0]

    cells = [[stored() for _ in HEADER] for _ in range(100)]
    arrays = [pa.array(it, pa.binary()).view(pa.string()) for it in zip(*cells, strict=True)]
    pq.write_table(pa.table(arrays, HEADER), path := tmp_path / "rows.parquet")
    expected = [[(cell or b"").decode(errors="replace") for cell in row] for row in cells]
    assert_rows_are(path, Form(format="parquet", columns=HEADER), expected, loose=False)


@pytest.mark.parametrize("decimal", ".,")
def test_numerals_are_read_to_the_last_bit(decimal):
    chance, column = random.Random(decimal), TASK.columns["age"]
    cells = [chance.choice([numeral, hostile_cell])(chance) for _ in range(20_000)]
    values, _ = ColumnReader(column, decimal).read(cells)
    assert_same_numbers(values, plain_column(column, decimal, cells)[0])


@pytest.mark.parametrize("loose", [False, True])
def test_ids_are_told_apart_as_they_are_one_by_one(loose):
    chance, reader = random.Random(0), PersonReader(loose)
    pieces = [*"0017aAeEfF-+._'=\" /#", "na", "inf", "NaN", "true", "\u200b", "ß", "9" * 20]
    cells = ["".join(chance.choices(pieces, k=chance.randint(1, 5))) for _ in range(30_000)]
    for start in range(0, len(cells), 7000):
        reader.add(cells[start : start + 7000])
    persons = reader.finish()
    assert (persons.numbers.tolist(), persons.ids) == plain_persons(cells, loose)


@pytest.mark.parametrize("spelling", ["none", "empty", "iso", "day-first", "month-first"])
@pytest.mark.parametrize("column", [None, Column(min=0, max=100, missing=[99])])
@pytest.mark.parametrize("decimal", ".,")
def test_expressions_see_the_cells_as_they_do_one_by_one(spelling, column, decimal):
    chance = random.Random(spelling)

    def timestamp():
        day = chance.choice(["2020-02-29", "2021-02-29", "01/02/2020", "13.1.20", "1-2-3"])
        time = chance.choice(["10:30", "9:05:07", "25:61", "10:30:00.5Z", "23:30:00+02:00"])
        return day + chance.choice("T ") + time + chance.choice(["", "", ":", "-", "." * 12])

    cells = [timestamp() if chance.random() < 0.3 else hostile_cell(chance) for _ in range(2000)]
    form = Form(format="delimited", decimal=decimal, dates={"x": spelling})
    source = _Source("x", column, form, cached=100)
    found = source.read(cells)
    known, numbers, codes, texts = zip(*map(source._convert, cells), strict=True)
    assert_array_equal(found.known, known)
    assert_array_equal(found.number, bounded(np.array(numbers)))
    assert_array_equal(found.code, bounded(np.array(codes)))
    assert found.texts.tolist() == np.array(texts, TEXT).tolist()
