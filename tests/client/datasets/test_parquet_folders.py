"""A folder of Parquet parts as one table."""

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blindsum_common.errors import InputError
from blindsum_common.tabular.settling.settle import settle

COLUMNS = {"age": [50, 60, 70], "ward": ["a/b ü", None, "c"]}


def part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def rows(path, *names):
    table = settle(path)
    batches = table.read([table.header.index(name) for name in names])
    return [row for batch in batches for row in zip(*batch, strict=True)]


def test_parts_match_by_name_and_come_in_order(tmp_path):
    part(tmp_path / "year=2020/part-10.snappy.parquet", x=["c"], id=[12345678901.0])
    part(tmp_path / "year=2020/part-2", id=[12345678901], x=[2.5])
    part(tmp_path / "year=2019/part-0.parquet", id=pa.array([7], pa.int8()), x=[None])
    part(tmp_path / "_temporary/0/part-0.parquet", id=[9], x=[9])
    for name in "_SUCCESS", "._SUCCESS.crc", "year=2020/.part-2.crc":
        (tmp_path / name).write_bytes(b"crc")
    assert rows(tmp_path, "id", "x", "year") == [
        ("7", "", "2019"),
        ("12345678901", "2.5", "2020"),
        ("12345678901", "c", "2020"),
    ]


@pytest.mark.parametrize("writer", ["arrow", "polars"])
def test_keys_come_from_the_names_of_folders(tmp_path, writer):
    if writer == "arrow":
        pq.write_to_dataset(pa.table(COLUMNS), tmp_path, partition_cols=["ward"])
    else:
        pl.DataFrame(COLUMNS).write_parquet(tmp_path, partition_by="ward")
    assert sorted(rows(tmp_path, "age", "ward")) == [("50", "a/b ü"), ("60", ""), ("70", "c")]
    assert sorted(rows(tmp_path, "ward")) == [("",), ("a/b ü",), ("c",)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("b.parquet", r"b\.parquet is a damaged"),
        ("b.csv", r"'b\.csv' in it is not a Parquet file"),
        ("_delta_log", "Delta Lake"),
    ],
)
def test_no_file_is_passed_over(tmp_path, name, message):
    part(tmp_path / "a.parquet", **COLUMNS)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        settle(tmp_path)


def test_a_folder_for_a_python_task_stays_one_until_asked(site, tmp_path):
    folder = tmp_path / "parts"
    part(folder / "a.parquet", **COLUMNS)
    part(folder / "b.parquet", other=[1])
    assert "Only one of" in site.add(folder, "--person=who")
    part(folder / "b.parquet", **COLUMNS)
    assert "give --table" in site.update(folder)
    assert site.dataset.registration.form is None
    assert "6 rows. Form: Parquet" in site.update(folder, "--table", "--one-row-each")


@pytest.mark.parametrize("first", ["--one-row-each", "--not-a-table"])
def test_a_folder_shares_its_budget_with_its_parts(site, tmp_path, first):
    folder = tmp_path / "parts"
    for year in range(3):
        values = range(3000 * year, 3000 * (year + 1))
        part(folder / f"year={year}/part.parquet", x=values, y=[it / 7 for it in values])
    nothing = {"x": pa.array([], pa.int64()), "y": pa.array([], pa.float64())}
    part(folder / "year=0/empty.parquet", **nothing)
    site.add(folder, first)
    for name, inside in {"subfolder": "year=1", "file": "year=2/part.parquet"}.items():
        assert "share one budget" in site.add(folder / inside, "--one-row-each", name=name)
    part(tmp_path / "others/part.parquet", x=[-1], y=[-1.5])
    part(tmp_path / "others/empty.parquet", **nothing)
    assert "share" not in site.add(tmp_path / "others", "--one-row-each", name="others")


def test_a_folder_of_links_shares_its_budget_with_what_they_lead_to(site, tmp_path):
    part(tmp_path / "disk/part.parquet", x=range(3000), y=[it / 7 for it in range(3000)])
    (tmp_path / "view").mkdir()
    (tmp_path / "view/rows").symlink_to(tmp_path / "disk")
    site.add(tmp_path / "disk", "--not-a-table")
    assert "share one budget" in site.add(tmp_path / "view", "--not-a-table", name="view")


def test_a_linked_partition_is_named(tmp_path):
    part(tmp_path / "year=2020/part.parquet", **COLUMNS)
    (tmp_path / "year=latest").symlink_to("year=2020")
    with pytest.raises(InputError, match="year=latest is a symbolic link to a folder"):
        settle(tmp_path)
