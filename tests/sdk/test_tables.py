import datetime as dt
import stat
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from blindsum.tables import table_file
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Column, PlainSchema
from blindsum_common.settings.data import Data, with_data
from blindsum_common.tabular.settling.settle import load_rows

NUMBER = Column(min=-1e20, max=1e20)
DAY = dt.date(2020, 1, 31)


def categories(*values):
    return Column(categories=list(values))


def read(table, column=NUMBER, derive=None, name="x"):
    schema = with_data(PlainSchema({name: column}), Data(derive={name: derive} if derive else {}))
    with table_file(table) as path:
        rows = load_rows(path, schema)
    return rows.values[:, 0], rows.unknown[:, 0]


@pytest.mark.parametrize(
    ("values", "column", "derive"),
    [
        ([1.0, np.nan, 2.0], categories(1, 2, "nan"), None),
        ([250.0, np.nan, 410.0], Column(categories=["25*", "410"], wildcards=True), None),
        (np.float32([0.1, 16.3, np.nan]), NUMBER, None),
        (np.float32([0.1, 16.3, np.nan]), categories(0.1, 16.3), None),
        ([1.5, np.inf, 1e-7], NUMBER, None),
        ([True, False, True], categories(0, 1), None),
        ([True, None, False], NUMBER, None),
        (pd.array([2**60 + 1, None, 2], "Int64"), categories(2**60, 2**60 + 1, 2), None),
        (pd.Categorical(["b", None, "a"], ["z", "b", "a"]), categories("a", "b"), None),
        (pd.Categorical([7, "a", None]), categories("a", 7), None),
        (pd.cut([1, 7, 99], [0, 5, 10]), categories("(5, 10]", "(0, 5]"), None),
        (pd.period_range("2020-01", periods=3, freq="M"), categories("2020-02"), None),
        ([1, "two", 3.5], NUMBER, None),
        ([DAY, 5, None], NUMBER, None),
        ([Decimal("1.25"), None, Decimal(3)], NUMBER, None),
        ([2**70, None, 1], NUMBER, None),
        ([None, None, None], NUMBER, None),
        (pd.arrays.SparseArray([1.0, np.nan, 2.0]), NUMBER, None),
        (pd.to_timedelta([1, None, 3], "D"), NUMBER, None),
        (pd.to_datetime([DAY, None, "1960-02-03"]), categories("2020-01-31"), None),
        (pd.to_datetime(["1960-01-31 23:30", None, "2020-01-31 00:10"]), NUMBER, "DAY(source)"),
        (pd.to_datetime(["2020-01-31 23:30"] * 3).tz_localize("-08:00"), NUMBER, "DAY(source)"),
        ([DAY, None, dt.datetime(2021, 3, 4, 5)], NUMBER, "YEAR(source)"),
    ],
)
def test_a_pandas_column_is_read_as_its_csv_is(tmp_path, values, column, derive):
    frame = pd.DataFrame({"id": ["p", "q", "r"], "source" if derive else "x": values})
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_equal(read(frame, column, derive), read(tmp_path / "t.csv", column, derive))


@pytest.mark.parametrize(
    ("series", "column", "expected"),
    [
        (pl.Series([1.0, float("nan"), None]), categories("nan", 1), [1, np.nan, np.nan]),
        (pl.Series([0.1, 1.234, 2], dtype=pl.Float32), NUMBER, [0.1, 1.234, 2]),
        (pl.Series(["b", None, "a"], dtype=pl.Categorical), categories("a", "b"), [1, np.nan, 0]),
        (pl.Series(["b", "a", "a"], dtype=pl.Enum(["b", "a"])), categories("a", "b"), [1, 0, 0]),
        (pl.Series([1, "a", None], dtype=pl.Object), NUMBER, [1, np.nan, np.nan]),
        (pl.Series([1, 2, None], dtype=pl.Int128), NUMBER, [1, 2, np.nan]),
        (pl.Series([dt.timedelta(1)] * 3), NUMBER, [np.nan] * 3),
        (pl.Series([[1], [2], None]), NUMBER, [np.nan] * 3),
    ],
)
def test_polars_columns_keep_their_meaning(series, column, expected):
    frame = pl.DataFrame({"id": ["p", "q", "r"], "x": series})
    np.testing.assert_equal(read(frame.lazy(), column)[0], expected)


def test_arrow_tables_batches_and_streams_are_read():
    views = pa.array(["4", "5"], pa.string_view())
    table = pa.table({"x": pa.chunked_array([views, views[:1]])})
    for given in table, table.combine_chunks().to_batches()[0], table.to_reader():
        assert read(given)[0].tolist() == [4, 5, 4]


def test_a_named_index_is_a_column_and_any_name_is_text():
    frame = pd.DataFrame({"x": [4, 5], 2020: [6, 7]})
    for indexed in frame.set_index("x"), frame.set_index("x", drop=False):
        assert read(indexed)[0].tolist() == [4, 5]
    assert read(frame, name="2020")[0].tolist() == [6, 7]


def test_a_repeated_name_is_refused_only_if_it_is_read():
    frame = pd.DataFrame([[1, "a", 3]], columns=["y", "y", "x"])
    assert read(frame)[0].tolist() == [3]
    with pytest.raises(InputError, match=r"^the table has more than one column named 'y'"):
        read(frame, name="y")


def test_a_table_may_have_no_rows():
    for empty in pd.DataFrame({"x": []}, dtype=object), pl.DataFrame(schema={"x": pl.Datetime}):
        assert len(read(empty)[0]) == 0


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(), "no columns"),
        (np.ones((2, 2)), "of type ndarray"),
        (pl.Series([1]), "of type Series"),
        (pd.DataFrame({("a", "b"): [1]}), "several levels"),
    ],
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        read(table)


def test_the_file_is_private_and_is_deleted():
    with table_file(pa.table({"x": [1]})) as path:
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert not path.parent.exists()
