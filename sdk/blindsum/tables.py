"""Taking a pandas, Polars or Arrow table wherever a table's file is taken.

The table is written to a temporary Parquet file, so that one reader gives cells their meaning.
Neither pandas nor Polars is imported here: a caller who has such a table has imported its library.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from blindsum_common.errors import InputError

# A path, a pandas or Polars DataFrame, a Polars LazyFrame, or an Arrow table, batch or stream.
TableSource: TypeAlias = Any

_STORED_AS_THEY_ARE = (
    pa.types.is_null,
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_timestamp,
)
_CONVERSION_ERRORS = pa.ArrowException, TypeError, ValueError, OverflowError


@contextlib.contextmanager
def table_file(table: TableSource, name: str = "the table") -> Iterator[Path]:
    """Yield a path as it is, or a file that holds a table and lasts as long as the context.

    Only this user can read that file. An InputError that passes through calls it `name`.
    """
    if isinstance(table, str | os.PathLike):
        yield Path(table)
        return
    columns = [*_columns(table, name)]
    if not columns:
        raise InputError(f"There are no columns in {name}.")
    stored = pa.table([_stored(values) for _, values in columns], [key for key, _ in columns])
    with tempfile.TemporaryDirectory(prefix="blindsum-") as folder:
        path = Path(folder, "table.parquet")
        pq.write_table(stored, path)
        del columns, stored
        try:
            yield path
        except InputError as error:
            error.args = (str(error).replace(str(path), name),)
            raise


def _columns(table: TableSource, name: str) -> Iterable[tuple[str, Any]]:
    """Return each column's name, and its values as an Arrow array."""
    if _is_a(table, "pandas", "DataFrame"):
        return _pandas_columns(table, name)
    if _is_a(table, "polars", "LazyFrame"):
        table = table.collect()
    if _is_a(table, "polars", "DataFrame"):
        return ((series.name, _polars_values(series)) for series in table.get_columns())
    if hasattr(table, "__arrow_c_stream__"):
        with contextlib.suppress(pa.ArrowInvalid):  # A single column is such a stream too.
            whole = pa.RecordBatchReader.from_stream(table).read_all()
            return zip(whole.column_names, whole.columns, strict=True)
    raise InputError(
        f"Cannot read {name}, which is of type {type(table).__name__}. Give a file's path, or a "
        "pandas, Polars or Arrow table with named columns."
    )


def _is_a(table: TableSource, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(table, getattr(sys.modules[library], kind))


def _pandas_columns(frame: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the named levels of the index, unless they are columns too, and then the columns."""
    if frame.columns.nlevels > 1:
        raise InputError(f"The column names of {name} have several levels. Give each one name.")
    names = [*map(str, frame.columns)]
    for level, key in enumerate(frame.index.names):
        if key is not None and str(key) not in names:
            yield str(key), _pandas_values(frame.index.get_level_values(level).to_series())
    for place, key in enumerate(names):
        yield key, _pandas_values(frame.iloc[:, place])


def _pandas_values(series: Any) -> Any:
    # Among objects of several types, Arrow would take the number 5 for a date, or True for 1.
    if series.dtype != object or all(map(_is_number_type, {*map(type, series.dropna())})):
        with contextlib.suppress(*_CONVERSION_ERRORS):
            values = pa.array(series, from_pandas=True)
            kind = values.type
            if _is_plain(kind.value_type if pa.types.is_dictionary(kind) else kind):
                return values
    if series.dtype == "category":  # Beside a missing value, pandas would make (0, 5] (0.0, 5.0].
        labels = [*series.cat.categories, None]
        return _texts(labels[code] for code in series.cat.codes.tolist())
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return _texts(None if is_missing else cell for cell, is_missing in cells)


def _polars_values(series: Any) -> Any:
    if str(series.dtype) in ("Object", "Int128", "UInt128"):  # Arrow has no such types.
        return _texts(series.to_list())
    return series.to_arrow()


def _stored(values: Any) -> Any:
    """Return a column in a type whose cells are read as those of a CSV file would be."""
    if pa.types.is_dictionary(values.type) and _is_plain(values.type.value_type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_floating(kind):
        values = values.cast(pa.float32()) if pa.types.is_float16(kind) else values
        return pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_timestamp(kind) and kind.tz is None:
        # pandas has no type for dates, and holds them as midnights.
        days = values.cast(pa.date32())
        return days if days.cast(kind).equals(values) else values
    # A duration becomes text here. Stored as it is, it would pass for a number of nanoseconds.
    return values if _is_plain(kind) else _texts(values.to_pylist())


def _is_plain(kind: pa.DataType) -> bool:
    return any(test(kind) for test in _STORED_AS_THEY_ARE)


def _is_number_type(kind: type) -> bool:
    return issubclass(kind, int | float | Decimal) and kind is not bool


def _texts(cells: Iterable[object]) -> pa.Array:
    return pa.array([None if cell is None else _text(cell) for cell in cells], pa.large_string())


def _text(cell: object) -> str:
    data = cell if isinstance(cell, bytes) else str(cell).encode(errors="replace")
    return data.decode(errors="replace")
