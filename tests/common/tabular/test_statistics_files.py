"""SAS, Stata and SPSS files: their cells, labels, missing values, dates and encodings."""

import datetime
import struct
from types import SimpleNamespace

import polars as pl
import pyreadstat
import pytest

from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.reading.typed import statistics
from blindsum_common.tabular.settling.settle import load_rows, settle

WRITERS = {
    "dta": (pyreadstat.write_dta, {}),
    "old dta": (pyreadstat.write_dta, {"version": 12}),
    "sav": (pyreadstat.write_sav, {"row_compress": True}),
    "zsav": (pyreadstat.write_sav, {"compress": True}),
    "por": (pyreadstat.write_por, {}),
    "xpt": (pyreadstat.write_xport, {}),
}
SEXES = {"sex": {1: "Male", 2: "Female", 9: "Refused"}}


def write(folder, kind, columns, **options):
    writer, usual = WRITERS[kind]
    path = folder / f"DATA.{kind.split()[-1].upper()}"
    writer(pl.DataFrame(columns, strict=False), str(path), **usual, **options)
    return path


def cells(table):
    batches = [*table.read(range(len(table.header)))]
    return [[cell for batch in batches for cell in batch[at]] for at in range(len(table.header))]


def values(path, column, **data):
    task = {"kind": "describe", "columns": column}
    job = Job.model_validate({"name": "j", "dataset": "d", "task": task, "data": data})
    found = load_rows(path, job.schema_at("")).values[:, 0].tolist()
    return [None if value != value else value for value in found]


@pytest.mark.parametrize("kind", WRITERS)
def test_cells_are_those_of_a_csv_export_in_chunks_of_any_size(tmp_path, monkeypatch, kind):
    columns = {
        "x": [0.0, 1.125, None, 12345678901.0, -2.5],
        "word": ["a", "", "b c", "d", "e"],
        "day": [datetime.date(1955, 2, 3), None, *[datetime.date(2020, 1, 31)] * 3],
        "at": [datetime.datetime(2020, 1, 31, 23, 59, 58)] * 5,
    }
    monkeypatch.setattr(statistics, "_CHUNK_CELLS", 8)
    table = settle(write(tmp_path, kind, columns))
    assert cells(table) == [
        ["0", "1.125", "", "12345678901", "-2.5"],
        columns["word"],
        ["1955-02-03", "", *["2020-01-31"] * 3],
        ["2020-01-31 23:59:58"] * 5,
    ]
    assert table.form.spelling_of("day") == "iso"


def test_a_stored_number_has_a_point_beside_text_with_commas(tmp_path):
    path = write(tmp_path, "sav", {"x": [1.125] * 4, "text": ["1,5", "2,5", "3,5", "4,5"]})
    assert values(path, {"x": {"min": 0, "max": 2000}}) == [1.125] * 4
    assert settle(path, FormOptions(decimal="comma")).form.decimal_of("x") == "."


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_a_job_names_a_value_by_label_or_by_code(tmp_path, kind):
    columns = {"sex": [1, 2, 9, 3], "n": [10, 20, 30, 40]}
    path = write(tmp_path, kind, columns, variable_value_labels=SEXES)
    for named in ["male", "Female"], [1, 2], ["Male", 2]:
        assert values(path, {"sex": {"categories": named}}) == [0, 1, None, None]
    assert values(path, {"sex": {"min": 0, "max": 9}}) == [1, 2, 9, 3]
    assert values(path, {"sex": {"min": 0, "max": 9, "missing": ["Refused"]}}) == [1, 2, None, 3]
    for where in "sex = 'Female'", "sex = 2", "sex IN ('2')", "sex LIKE 'F%'":
        assert values(path, {"n": {"min": 0, "max": 50}}, where=where) == [20]


def test_codes_that_are_texts_have_labels_too(tmp_path):
    labels = {"ward": {"C": "Cardiology", "N": "Neurology"}}
    path = write(tmp_path, "sav", {"ward": ["C", "N"], "n": [1, 2]}, variable_value_labels=labels)
    assert values(path, {"ward": {"categories": ["Neurology", "C"]}}) == [1, 0]
    for where in "ward = 'N'", "ward = 'Neurology'":
        assert values(path, {"n": {"min": 0, "max": 5}}, where=where) == [2]


def test_labels_that_are_other_codes_are_not_mixed_with_them(tmp_path):
    labels = {"died": {1: "0", 2: "1"}}
    path = write(tmp_path, "dta", {"died": [1, 2]}, variable_value_labels=labels)
    for named in [0, 1], [1, 2], ["false", "true"]:
        assert values(path, {"died": {"categories": named}}) == [0, 1]
    assert "the code 1 has the label '0'" in settle(path).notes[0]


def test_labels_that_have_changed_are_noticed(tmp_path):
    form = settle(write(tmp_path, "dta", {"sex": [1, 2]}, variable_value_labels=SEXES)).form
    more = {"sex": SEXES["sex"] | {3: "Other"}}
    open_table(write(tmp_path, "dta", {"sex": [1, 3]}, variable_value_labels=more), form)
    swapped = {"sex": {1: "Female", 2: "Male"}}
    with pytest.raises(InputError, match=r"labels of 'sex' .* have changed"):
        open_table(write(tmp_path, "dta", {"sex": [1, 2]}, variable_value_labels=swapped), form)


def test_a_sas_catalogue_gives_labels_by_format(tmp_path, monkeypatch):
    """No free library writes a catalogue, so its reader is replaced."""
    catalogue = SimpleNamespace(value_labels={"SEXF": {1.0: "Male", "A": "Not asked"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalogue))
    path = write(tmp_path, "xpt", {"sex": [1.0], "n": [1.0]}, variable_format={"sex": "SEXF8."})
    assert settle(path).form.labels == {}
    (tmp_path / "Formats.SAS7BCAT").touch()
    assert settle(path).form.labels == {"sex": {"1": "Male"}}


def test_user_defined_and_extended_missing_values_are_missing(tmp_path):
    ranges = {"x": [{"lo": 90, "hi": 99}, -1], "s": ["?!"]}
    columns = {"x": [5, 95, -1], "s": ["?!", "a", "b"]}
    path = write(tmp_path, "sav", columns, missing_ranges=ranges)
    assert cells(settle(path)) == [["5", "", ""], ["", "a", "b"]]
    path = write(tmp_path, "dta", {"x": [5.0, 77.0], "n": [1, 2]})
    dot_a = bytes.fromhex("000000000001e07f")
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", 77), dot_a))
    assert cells(settle(path))[0] == ["5", ""]


def test_a_single_float_reads_as_it_is_shown(tmp_path):
    header = struct.pack("<4BHI", 114, 2, 1, 0, 1, 2) + bytes(81 + 18)
    column = b"\xfe" + b"x".ljust(33, b"\0") + bytes(4) + b"%9.0g".ljust(49 + 33 + 81 + 5, b"\0")
    (path := tmp_path / "single").write_bytes(header + column + struct.pack("<2f", 0.1, 2**25))
    table = settle(path)
    assert cells(table) == [["0.1", "33554432"]]
    assert type(table.as_stored(0, ["33554432"])[0]).__name__ == "Rounded"


def test_a_sas_date_that_is_shown_only_in_part_is_a_date(tmp_path):
    formats = {"month": "MONNAME3.", "year": "YEAR4.", "day": "DOWNAME.", "plain": "BEST12."}
    path = write(tmp_path, "xpt", {name: [12054.0] for name in formats}, variable_format=formats)
    assert cells(settle(path)) == [["1993-01-01"]] * 3 + [["12054"]]


def test_periods_are_their_first_days_and_no_date_is_an_error(tmp_path):
    columns = {"month": [721.0, -1.0], "quarter": [241.0, 0.0], "day": [1e300, 4e6]}
    formats = {"month": "%tm", "quarter": "%tq", "day": "%tdDD/NN/CCYY"}
    assert cells(settle(write(tmp_path, "dta", columns, variable_format=formats))) == [
        ["2020-02-01", "1959-12-01"],
        ["2020-04-01", "1960-01-01"],
        ["", ""],
    ]


@pytest.mark.parametrize("kind", ["dta", "old dta", "xpt"])
def test_an_encoding_is_settled_and_a_bad_byte_spoils_only_its_cell(tmp_path, kind):
    path = write(tmp_path, kind, {"town": ["Zürich", "Genève", "B#rn"]})
    form = settle(path).form
    path.write_bytes(path.read_bytes().replace(b"B#rn", b"B\xffrn"))
    assert cells(open_table(path, form)) == [["Zürich", "Genève", "B\ufffdrn"]]
    path = write(tmp_path, kind, {"town": ["Z#rich"]})
    path.write_bytes(path.read_bytes().replace(b"Z#rich", b"Z\xfcrich"))
    assert cells(settle(path)) == [["Zürich"]]
    assert cells(settle(path, FormOptions(encoding="cp1251"))) == [["Z\u044crich"]]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_was_cut_short_is_refused(tmp_path, kind):
    path = write(tmp_path, kind, {"x": [at / 7 for at in range(500)]})
    path.write_bytes(path.read_bytes()[:-301])
    with pytest.raises(InputError, match="damaged or incomplete"):
        settle(path)


def test_a_header_that_crashes_the_library_is_refused(tmp_path):
    path = write(tmp_path, "sav", {"sex": [1, 2]}, variable_value_labels=SEXES)
    data = bytearray(path.read_bytes())
    data[183] = 127  # The first column's width is now far too large.
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged or incomplete SPSS"):
        settle(path)


def test_the_encoding_that_a_file_declares_is_used(tmp_path):
    path = write(tmp_path, "sav", {"town": ["Z#rich"]})
    data = path.read_bytes().replace(struct.pack("<i", 65001), struct.pack("<i", 866))
    path.write_bytes(data.replace(b"UTF-8", b"CP866").replace(b"Z#rich", b"Z\xecrich"))
    assert cells(settle(path)) == [["Z\u044crich"]]


def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.setattr(statistics.StatisticsTable, "_arrays", None)
    with pytest.raises(InputError, match="limit of 2 rows"):
        settle(write(tmp_path, "dta", {"x": [1, 2, 3]}))
