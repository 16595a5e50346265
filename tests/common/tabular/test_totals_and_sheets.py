"""Rows of totals are left out wherever they stand, and no sheet is dropped in silence."""

import random

import pytest

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import load_rows, settle
from support.clinic import HEADER, ROWS, as_parquet, as_text, as_workbook, save, task_of
from support.site_commands import write_job

NAMES = ["patient", "ward", "age", "cost", "died"]


def wards():
    chance = random.Random(0)
    return {
        ward: [
            [f"{ward}{n}", ward, chance.randint(20, 90), chance.randint(500, 9000), n % 2]
            for n in range(6)
        ]
        for ward in "ABC"
    }


def sums(rows):
    return [sum(row[at] for row in rows) for at in (2, 3, 4)]


def kept(folder, content):
    table = settle(save(folder, content))
    return [cell for (cells,) in table.read([0]) for cell in cells]


SUBTOTALS = {
    "English": lambda ward, rows: ["Subtotal", ward, *sums(rows)],
    "Excel's": lambda ward, rows: [None, f"{ward} Ergebnis", None, sums(rows)[1], None],
    "French": lambda ward, rows: [f"Sous-total {ward}", None, *sums(rows)],
    "Russian": lambda ward, rows: ["Итого:", None, *sums(rows)],
    "Japanese": lambda ward, rows: [None, "小計", *sums(rows)],
    "an unknown word": lambda ward, rows: ["Cyfanswm", None, *sums(rows)],
    "no label": lambda ward, rows: [None, None, *sums(rows)],
    "out of date": lambda ward, rows: [f"Total {ward}", None, None, 50_000, None],
    "means": lambda ward, rows: ["Mittelwert", None, *(it // 6 for it in sums(rows))],
    "a heading": lambda ward, rows: [f"End of ward {ward}", None, None, None, None],
}


@pytest.mark.parametrize("name", SUBTOTALS)
@pytest.mark.parametrize("saved", [as_text, lambda rows: as_workbook(data=rows), as_parquet])
def test_subtotals_and_the_total_are_no_data(tmp_path, name, saved):
    rows, records = [NAMES], []
    for ward, own in wards().items():
        rows += [*own, SUBTOTALS[name](ward, own)]
        records += own
    rows.append(SUBTOTALS[name]("all", records))
    assert kept(tmp_path, saved(rows)) == [row[0] for row in records]


def test_a_total_can_stand_first(tmp_path):
    records = wards()["A"]
    assert len(kept(tmp_path, [NAMES, ["", "Gesamt", *sums(records)], *records])) == 6


@pytest.mark.parametrize("label", ["total", "Subtotal", "Total knee", "average"])
@pytest.mark.parametrize("every", [4, 1000])
def test_a_category_that_reads_like_a_total_is_data(tmp_path, label, every):
    chance = random.Random(0)
    records = [
        [label if n % every == 2 else "partial", chance.randint(20, 90), chance.randint(0, 2)]
        for n in range(60)
    ]
    records[2][2] = None
    total = [label, sum(row[1] for row in records), None]
    assert len(kept(tmp_path, [["surgery", "age", "nodes"], *records, total])) == 60


def test_a_person_named_like_a_total_is_data(tmp_path):
    records = wards()["A"]
    records[3][0] = "Soma"
    assert "Soma" in kept(tmp_path, [NAMES, *records])


def test_a_total_that_has_grown_since_it_was_registered_is_still_left_out(site, tmp_path):
    first, more, _ = wards().values()
    site.add(save(tmp_path, [NAMES, *first, ["Total", "", *sums(first)]], "stays.csv"))
    save(tmp_path, [NAMES, *first, *more, ["Total", "", *sums(first + more)]], "stays.csv")
    assert len(site.rows(write_job(tmp_path, "died", [0, 1], age=(0, 100))[1])) == 12


@pytest.mark.parametrize(
    "more", [ROWS, [row[:6] for row in [HEADER, *ROWS]]], ids=["no header", "no target"]
)
def test_more_rows_on_another_sheet_are_an_error(tmp_path, more):
    with pytest.raises(InputError, match="each of the sheets 'first', 'more'"):
        load_rows(save(tmp_path, as_workbook(first=[HEADER, *ROWS], more=more)), task_of())


def test_another_table_on_another_sheet_is_named(tmp_path):
    codes = [["code", "label"], [1, "early"], [2, "late"]]
    path = save(tmp_path, as_workbook(data=[HEADER, *ROWS], codes=codes))
    assert "Only the sheet 'data' is read, and not 'codes'" in load_rows(path, task_of()).notes[0]
    assert load_rows(path, task_of(), options=FormOptions(sheet="data")).notes == ()
