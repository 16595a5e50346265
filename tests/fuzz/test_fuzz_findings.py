"""What fuzzing has found, replayed through the same targets. run.py says how to find more."""

import numpy as np
import pytest

from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.settling.settle import load_rows
from fuzz import files
from fuzz.targets import TARGETS, attempt
from support.clinic import VALUES, save, task_of
from support.studies import TABLE_JOB

JOB = TABLE_JOB.encode()
SHEET = "xl/worksheets/sheet1.xml"
LONG_HEX = b"0x" + b"f" * 5000


def changed(data, old, new):
    assert old in data
    return data.replace(old, new, 1)


def invite(field, old, new):
    (seed,) = (s for s in files.invite_seeds() if s.startswith(field + b":"))
    return changed(seed, bytes.fromhex(old), bytes.fromhex(new))


def sheet(old, new):
    return changed(files.workbook_members()[SHEET], old, new)


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_is_accepted(name):
    """A fuzzer that starts from refused inputs never gets past the first check."""
    assert {attempt(name, seed) for seed in TARGETS[name].seeds()} == {None}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b'"<x>" = 1' + JOB, "<x> is not a known key", id="key like a union's branch"),
        pytest.param(changed(JOB, b'"clinic"', LONG_HEX), "not valid TOML", id="long hexadecimal"),
        pytest.param(JOB + b" --set seed=" + b"9" * 5000, "too long", id="long number set"),
        pytest.param(JOB + b" --set task.missing=[%b]" % LONG_HEX, "too long", id="long hex set"),
        pytest.param(JOB + b" --set seed=" + b"[" * 3000, "too deeply", id="deep list set"),
        pytest.param(JOB + b' --set task.missing=["\xff"]', "not UTF-8", id="stray byte set"),
    ],
)
def test_job_is_refused(data, message):
    assert message in str(attempt("job", data))


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        pytest.param(b"key", "2a8648ce3d030107", "2a8648ce01033d07", id="unknown curve"),
        pytest.param(b"authority", "2a8648ce3d0201", "2f8648ce3d0201", id="unknown key type"),
        pytest.param(b"authority", "a003020102", "a003020107", id="authority's version"),
        pytest.param(b"certificate", "a003020102", "a003020107", id="certificate's version"),
    ],
)
def test_invite_is_refused(field, old, new):
    assert "not a whole invite" in str(attempt("invite", invite(field, old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"<v>43832", b"<v>-1e999"), (b"<v>1.25", b"<v>1e30"), (b"<v>1.25", b"<v>-1e999")],
    ids=["date panics", "duration overflows", "duration panics"],
)
def test_impossible_date_costs_only_its_row(tmp_path, old, new):
    below = b'<row r="7"><c r="B7"><v>33</v></c></row></sheetData>'
    xml = changed(sheet(old, new), b"</sheetData>", below)
    assert attempt("workbook", SHEET.encode() + b":" + xml) is None
    content = files.zipped(files.workbook_members() | {SHEET: xml})
    values = load_rows(save(tmp_path, content), task_of()).values
    np.testing.assert_array_equal(values[:4], VALUES)
    assert np.isnan(values[4]).all()
    assert values[5:, 0].tolist() == [33]


@pytest.mark.parametrize(
    "row",
    [b'<row r="900"><c r="z900"><v>1</v></c></row>', b'<row r="900"><c><v>1</v></c></row>'],
    ids=["lower case", "place unsaid"],
)
def test_stray_cell_counts_towards_the_limit_however_it_is_placed(monkeypatch, row):
    monkeypatch.setattr(limits, "MAX_SHEET_CELLS", 1000)
    data = SHEET.encode() + b":" + sheet(b"</sheetData>", row + b"</sheetData>")
    assert "spans 900 rows" in str(attempt("workbook", data))


def test_parquet_column_at_odds_with_its_metadata_is_refused():
    """This one ended the process. The column becomes required, yet keeps two definition levels."""
    data = changed(files.parquet_seeds()[0], b"\x25\x02\x18\x02id", b"\x25\x00\x18\x02id")
    assert "damaged" in str(attempt("parquet", data))
