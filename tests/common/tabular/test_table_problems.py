"""What a table's owner is told when it does not fit."""

import gzip

import pytest

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import HEADER, ROWS, as_parquet, as_text, as_workbook, save, task_of

CLEAN = as_text([HEADER, *ROWS])
UNREADABLE = {
    "is empty": b"",
    "damaged or incomplete gzip": gzip.compress(CLEAN.encode())[:-20],
    "damaged or password-protected workbook": as_workbook(data=[HEADER])[:-100],
    "damaged or encrypted Parquet": b"PAR1\x15\x04" + bytes(50),
    "old .xls. or password-protected": b"\xd0\xcf\x11\xe0" + bytes(50),
    "PDF document. Give a CSV": b"%PDF-1.7",
    "not text in a known encoding": bytes(range(256)) * 4,
    "Line 5 .* opens a quote that is never closed": CLEAN.replace("lost", '"lost'),
    "Line 5 .* more cells than the 8 column names": CLEAN.replace("lost;", "lost,"),
    "each of the sheets 'a', 'b'. Choose": as_workbook(a=[HEADER, *ROWS], b=[HEADER, *ROWS]),
    "more than one column named 'age'": CLEAN.replace("notes", "AGE"),
    r"no column 'weight' \(is it 'wieght'": CLEAN.replace("weight", "wieght"),
    "seems to have no header": as_text(ROWS),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_an_unreadable_file_names_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        load_rows(save(tmp_path, UNREADABLE[message]), task_of())


def test_a_wrong_path_names_the_cause(tmp_path):
    with pytest.raises(InputError, match="Check the path"):
        load_rows(tmp_path / "absent.csv", task_of())
    with pytest.raises(InputError, match="is a folder"):
        load_rows(tmp_path, task_of())


@pytest.mark.parametrize(
    ("limit", "value", "content"),
    [
        ("MAX_BYTES", 1000, gzip.compress(CLEAN.encode() * 100)),
        ("MAX_ROWS", 3, CLEAN),
        ("MAX_VALUES", 20, CLEAN),
        ("MAX_SHEET_CELLS", 20, as_workbook(data=[HEADER, *ROWS])),
    ],
    ids=["unpacked bytes", "rows", "values", "sheet"],
)
def test_limits(tmp_path, monkeypatch, limit, value, content):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="the limit of"):
        load_rows(save(tmp_path, content), task_of())


DOUBTFUL = {
    "The table has no rows": as_text([HEADER]),
    "'sex' is none of the job's categories in 2 of 4 rows, such as 'W'": CLEAN.replace("F", "W"),
    "'age' is outside 16 to 100 in 1 of 4 rows": CLEAN.replace("71", "710"),
    "No row is of class 'good'": as_text([HEADER, *ROWS[1:]]),
    "Left out 1 row of units, totals or notes, first on line 6": CLEAN
    + "Total,246,141.75,176750,,,,\n",
    "No cell is usable in 1 of 5 rows": as_text(
        [HEADER, *ROWS[:2], ["", "see", "below"], *ROWS[2:]]
    ),
    "Text follows a closing quote in 1 row, first on line 5": CLEAN.replace("lost", '"lost"'),
    "The IDs 'p1' and 'P1' differ only in case": CLEAN.replace("p2", "P1"),
    "The person column is empty in 1 of 4 rows": CLEAN.replace("p3", ""),
}


@pytest.mark.parametrize("warning", DOUBTFUL)
def test_a_doubtful_table_is_read_with_a_warning(tmp_path, warning):
    rows = load_rows(save(tmp_path, DOUBTFUL[warning]), task_of(), person="id")
    assert warning in "\n".join(describe_fit(rows, task_of())[1])


def test_the_fit_counts_each_column_and_spells_out_escapes(tmp_path):
    rows = load_rows(save(tmp_path, CLEAN.replace(",M,", ",\x1b[2J,")), task_of(), person="id")
    lines = [" ".join(line.split()) for line in describe_fit(rows, task_of())[0]]
    assert "weight 30 to 200 2 2 0" in lines
    assert r"sex 2 categories 2 1 1 unknown: '\x1b[2J'; never seen: 'M'" in lines
    assert lines[-1] == "4 rows of 3 persons"


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 3), ("MAX_VALUES", 20)])
@pytest.mark.parametrize("content", [CLEAN, as_parquet([HEADER, *ROWS])], ids=["text", "parquet"])
def test_a_limit_is_met_before_any_cell_is_examined(tmp_path, monkeypatch, limit, value, content):
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.setattr("blindsum_common.tabular.settling.settle._read", None)
    with pytest.raises(InputError, match="the limit of"):
        load_rows(save(tmp_path, content), task_of())


def test_blank_lines_do_not_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", len(ROWS))
    assert len(load_rows(save(tmp_path, CLEAN + "\n" * 9), task_of())) == len(ROWS)
