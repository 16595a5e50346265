"""Settling how a column's dates are spelt, and computing with them."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dateutil.relativedelta import relativedelta

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.settling.settle import settle
from support.cohorts import derived, write

DAYS = [datetime.date(2020, 1, 31), datetime.date(1999, 3, 4), datetime.date(2021, 12, 1)]
YMD = "YEAR(d) * 10000 + MONTH(d) * 100 + DAY(d)"
EXPECTED = [[20200131, 19990304, 20211201]]


def table(tmp_path, cells):
    return write(tmp_path / "t.csv", d=cells, n=range(len(cells)))


@pytest.mark.parametrize(
    ("pattern", "spelling"),
    [
        ("%Y-%m-%d", "iso"),
        ("%Y-%m-%dT23:59:59+01:00", "iso"),
        ("%Y/%m/%d", "iso"),
        ("%Y%m%d", "iso"),
        ("%d/%m/%Y", "day-first"),
        ("%d.%m.%Y 08:30", "day-first"),
        ("%m/%d/%Y 1:05 PM", "month-first"),
        ("%d-%b-%y", "month names"),
        ("%d%b%Y:00:00:00", "month names"),
        ("%B %d, %Y", "month names"),
    ],
)
def test_each_spelling_is_settled_and_read(tmp_path, pattern, spelling):
    path = table(tmp_path, [day.strftime(pattern) for day in DAYS])
    assert settle(path).form.dates == {"d": spelling}
    assert derived(path, YMD) == EXPECTED


def test_stored_dates_are_read_from_parquet_and_workbooks(tmp_path):
    times = [datetime.datetime.combine(day, datetime.time(13, 5)) for day in DAYS]
    for column in (pa.array(DAYS), pa.array(times), pa.array(times, pa.timestamp("ns", "UTC"))):
        pq.write_table(pa.table({"d": column, "n": [1, 2, 3]}), tmp_path / "t.parquet")
        assert derived(tmp_path / "t.parquet", YMD) == EXPECTED
    book = openpyxl.Workbook()
    for row in [("d", "n"), (DAYS[0], 1), (times[1], 2), (DAYS[2], 3)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert derived(tmp_path / "t.xlsx", YMD) == EXPECTED


@pytest.mark.parametrize(
    "cells", [["01/02/2020"], ["01/02/2020", "13/01/2020", "01/13/2020"], ["01/02/20", "31/01/20"]]
)
def test_an_order_in_doubt_matters_only_to_a_job_that_needs_it(tmp_path, cells):
    path = table(tmp_path, cells)
    assert derived(path, "d IS NULL")[0][0] == 0
    for expression in ("MONTH(d)", "d - d", "d < d"):
        with pytest.raises(InputError, match="Give --dates day-first or --dates month-first"):
            derived(path, expression)
    assert derived(path, "MONTH(d)", dates="d=day-first")[0][0] == 2
    assert derived(path, "MONTH(d)", dates="day-first,D=month-first")[0][0] == 1


@pytest.mark.parametrize(("order", "spelling"), [(None, "unsettled"), ("day-first", "day-first")])
def test_one_stray_date_does_not_change_how_the_others_are_read(tmp_path, order, spelling):
    months = [f"01/{month:02}/2020" for month in range(1, 13)]
    for cells in months, [*months, "01/13/2020"]:
        assert settle(table(tmp_path, cells), FormOptions(dates=order)).form.dates["d"] == spelling


def test_an_order_for_the_whole_file_that_the_cells_contradict_settles_nothing(tmp_path):
    path = table(tmp_path, ["01/02/2020", "13/01/2020"])
    assert settle(path, FormOptions(dates="month-first")).form.dates == {"d": "unsettled"}
    assert settle(path, FormOptions(dates="month-first,d=day-first")).form.dates["d"] == "day-first"
    for wrong, message in (("european", "not an order"), ("e=day-first", "no such column")):
        with pytest.raises(InputError, match=message):
            settle(path, FormOptions(dates=wrong))


def test_a_bad_date_is_null_and_a_column_may_be_empty(tmp_path):
    path = table(tmp_path, ["2020-01-31"] * 11 + ["2021-02-29", "ongoing", ""])
    year, far = derived(path, "YEAR(d)", "YEAR(d + 1e30)")
    assert (year[-4:], far[0]) == ([2020, None, None, None], None)
    assert derived(table(tmp_path, ["", ""]), "YEAR(d)") == [[None, None]]


@pytest.mark.parametrize("expression", ["d > 2020", "d * 2", "d", "YEAR(n)", "n - d", "d < n"])
def test_dates_and_numbers_are_not_taken_for_each_other(tmp_path, expression):
    with pytest.raises(InputError, match=r"\('[dn]'\) stands where a (date|number) is needed|date"):
        derived(table(tmp_path, DAYS), expression)


def test_parts_and_differences_agree_with_pandas(tmp_path):
    random = np.random.default_rng(0)
    a, b = (pd.Series(pd.to_datetime(random.integers(-20e3, 25e3, 400), unit="D")) for _ in "ab")
    path = write(tmp_path / "t.csv", a=a.dt.strftime("%m/%d/%Y"), b=b.dt.strftime("%d %b %Y"))
    days, years = (b - a).dt.days, b.dt.year - a.dt.year
    expected = {
        "b - a": days,
        "DATEDIFF(b, a)": days,
        "DATEDIFF(day, a, b)": days,
        "DATE_DIFF(b, a, DAY)": days,
        "CAST(b AS DATE) - a::date": days,
        "date_diff('years', a, b)": years,
        "DATE_DIFF('month', a, b)": 12 * years + b.dt.month - a.dt.month,
        "DATE_DIFF('week', a, b)": (days - b.dt.weekday + a.dt.weekday) // 7,
        "TIMESTAMPDIFF(YEAR, a, b)": [relativedelta(y, x).years for x, y in zip(a, b, strict=True)],
        "EXTRACT(QUARTER FROM a)": a.dt.quarter,
        "EXTRACT(WEEK FROM a)": a.dt.isocalendar().week,
        "DATE_PART('doy', a)": a.dt.dayofyear,
        "DATEPART(isodow, a)": a.dt.weekday + 1,
        "EXTRACT(DOW FROM a)": a.dt.strftime("%w").astype(int),
        "a + INTERVAL '13' MONTH - a": (a + pd.DateOffset(months=13) - a).dt.days,
        "DAY(a - INTERVAL 30 DAYS)": (a - pd.Timedelta(days=30)).dt.day,
        "a + 9000 < b": days > 9000,
        "LEAST(a, b) >= DATE '1980-05-01'": np.minimum(a, b) >= "1980-05-01",
        "a BETWEEN '1960-01-01' AND '1999-12-31'": a.between("1960-01-01", "1999-12-31"),
    }
    for (text, theirs), ours in zip(expected.items(), derived(path, *expected), strict=True):
        assert ours == [*map(float, theirs)], text
