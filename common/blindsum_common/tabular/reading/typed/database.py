"""Reading the result of a database query as a table of text cells.

The database enforces that the query is one statement and changes nothing. Values arrive as text,
so none can fail to convert. Rows are then sorted, since a database promises no order.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from blake3 import blake3

from blindsum_common.arrays import strides
from blindsum_common.errors import InputError, missing_extra
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.arrow import as_numpy, take, text_array
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.row_table import block_rows
from blindsum_common.tabular.reading.typed.queries import SQLITE, statement_of
from blindsum_common.tabular.reading.typed.table import TypedTable
from blindsum_common.text import printable

_FETCHED_ROWS = 2000
_CONNECTING = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 30}
# PostgreSQL's types by what a job can do with them. Any other is text, as an enum is.
_KINDS = {
    **dict.fromkeys(["int2", "int4", "int8", "float4", "float8", "numeric"], "number"),
    **dict.fromkeys(["date", "timestamp", "timestamptz"], "date"),
    "bool": "boolean",
}
_FRACTIONAL = {"float4": pa.float32(), "float8": pa.float64(), "numeric": pa.decimal128(38)}
_TRUTH = {b"t": "true", b"f": "false", None: ""}
_SQLITE_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


class _Result(NamedTuple):
    """A query that is under way."""

    names: list[str]
    types: list[str]  # As PostgreSQL names them. SQLite's columns have none.
    cursor: Any


class QueryTable(TypedTable):
    """The rows that a query gave at one moment. They are fetched once, and held as text."""

    def __init__(self, form: Form) -> None:
        deadline = time.monotonic() + limits.MAX_QUERY_SECONDS
        run = _on_sqlite if form.database.startswith(SQLITE) else _on_postgres
        with run(form.database, statement_of(form.query), deadline) as result:
            fractional = {
                at: _FRACTIONAL[it] for at, it in enumerate(result.types) if it in _FRACTIONAL
            }
            super().__init__(form, result.names, fractional)
            self.kinds = {
                name: _KINDS.get(it, "text")
                for name, it in zip(result.names, result.types, strict=True)
            }
            self._require_same_kinds()
            self._cells = self._fetch(result, deadline)
        self._sort()

    def check_size(self, path: Path, columns: int) -> None:
        limits.check_shape(path, self._rows, columns, limits.MAX_VALUES)

    def _arrays(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        for some in strides(self._rows, size=block_rows(len(positions))):
            yield [self._cells[position][some] for position in positions]

    def _require_same_kinds(self) -> None:
        for name, kind in self.kinds.items():
            if (settled := self.form.types.get(name, kind)) != kind:
                raise InputError(
                    f"The type of {quoted(name)} in {self.form.database} has changed from "
                    f"{settled} to {kind} since it was registered. Run `blindsum client update`."
                )

    def _fetch(self, result: _Result, deadline: float) -> list[pa.Array]:
        name, self._rows, size = f"The result from {self.form.database}", 0, 0
        pieces = [[text_array([])] for _ in result.names]
        while rows := result.cursor.fetchmany(_FETCHED_ROWS):
            for at, values in enumerate(zip(*rows, strict=True)):
                if result.types[at] == "bool":
                    texts = text_array(_TRUTH[value] for value in values)
                else:
                    texts = text_array(map(_text, values))
                if float in map(type, values):
                    self.fractional[at] = pa.float64()
                pieces[at].append(texts)
                size += texts.nbytes
            self._rows += len(rows)
            limits.check_rows(name, self._rows)
            limits.check_bytes(name, size)
            if time.monotonic() > deadline:
                raise _too_slow(self.form.database)
        # Each column's pieces are let go as it is joined, so the table is not in memory twice.
        return [pa.concat_arrays(pieces.pop(0)) for _ in result.names]

    def _sort(self) -> None:
        """Put the rows in an order that follows from their cells, and hash them in that order."""
        if not self._cells:
            return
        by_name = sorted(range(len(self.header)), key=lambda at: cell_key(self.header[at]))
        table = pa.Table.from_arrays(self._cells, [*map(str, range(len(self._cells)))])
        order = pc.sort_indices(table, [(str(at), "ascending") for at in by_name])
        places, hasher = as_numpy(order, np.uint64), blake3()
        del table
        for at in by_name:
            self._cells[at] = cells = take(self._cells[at], places)
            lengths = as_numpy(pc.binary_length(cells), np.int64)
            hasher.update(f"{self.header[at]!a} {len(cells)}".encode() + lengths.tobytes())
            hasher.update(memoryview(cells.buffers()[2] or b"").cast("B")[: int(lengths.sum())])
        self.digest = hasher.digest()


def _text(value: bytes | int | float | None) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return "" if value is None else str(value)


@contextlib.contextmanager
def _on_postgres(url: str, statement: str, deadline: float) -> Iterator[_Result]:
    """Run a statement as a cursor, which takes one query, in a read-only transaction."""
    try:
        import psycopg
        from psycopg.adapt import AdaptersMap, Loader
        from psycopg.types.numeric import IntDumper
    except ImportError:
        raise missing_extra("PostgreSQL needs an extra", "postgres") from None

    class Unparsed(Loader):
        def load(self, data: Any) -> bytes:
            return bytes(data)

    adapters = AdaptersMap()
    adapters.register_loader(0, Unparsed)  # That is for every type with no loader of its own.
    adapters.register_dumper(int, IntDumper)  # The cursor sends how many rows to fetch.
    parsed = sa.make_url(url)
    given: dict[str, Any] = _CONNECTING | {"application_name": "blindsum"}
    given |= parsed.translate_connect_args(username="user", database="dbname")
    given |= {key: ",".join(values) for key, values in parsed.normalized_query.items()}
    try:
        address = psycopg.conninfo.make_conninfo(**given | {"client_encoding": "utf8"})
        # Closing it rolls the transaction back, so nothing is ever committed.
        with contextlib.closing(psycopg.connect(address, context=adapters)) as connection:
            connection.read_only = True
            connection.execute(
                f"SET LOCAL statement_timeout = {int(1000 * limits.MAX_QUERY_SECONDS)};"
                "SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 1;"
                "SET LOCAL bytea_output = hex; SET LOCAL cursor_tuple_fraction = 1"
            )
            with connection.cursor("blindsum") as cursor:
                cursor.execute(statement.encode())  # With no parameters, % is not special.
                columns = cursor.description or []
                types = [psycopg.postgres.types.get(it.type_code) for it in columns]
                # The name of an array's type is that of its elements.
                names = [
                    it.name if it and it.oid == column.type_code else ""
                    for it, column in zip(types, columns, strict=True)
                ]
                yield _Result([it.name for it in columns], names, cursor)
    except psycopg.Error as error:
        if time.monotonic() > deadline:
            raise _too_slow(url) from None
        if isinstance(error, psycopg.OperationalError):
            raise InputError(
                f"Cannot query {url}: {_one_line(str(error))}. Check that it is running, and "
                "that this account has its password in ~/.pgpass or PGPASSWORD."
            ) from None
        raise _refused(url, error.diag.message_primary or str(error)) from None


@contextlib.contextmanager
def _on_sqlite(url: str, statement: str, deadline: float) -> Iterator[_Result]:
    """Run a statement on a file that is opened read-only, and allow it only to select."""
    address = Path(url.removeprefix(SQLITE)).as_uri() + "?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, timeout=30, uri=True)) as connection:
            connection.text_factory = bytes
            connection.set_authorizer(
                lambda action, *_: (
                    sqlite3.SQLITE_OK if action in _SQLITE_READS else sqlite3.SQLITE_DENY
                )
            )
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
            cursor = connection.execute(statement)
            names = [column[0] for column in cursor.description or ()]
            yield _Result(names, [""] * len(names), cursor)
    except sqlite3.Error as error:
        if time.monotonic() > deadline:
            raise _too_slow(url) from None
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CANTOPEN:
            raise InputError(f"Cannot open {url}. Check the path and its permissions.") from None
        raise _refused(url, str(error)) from None


def _refused(url: str, why: str) -> InputError:
    return InputError(
        f"The query failed at {url}: {_one_line(why)}. It must be one SELECT that changes nothing."
    )


def _too_slow(url: str) -> InputError:
    return InputError(
        f"The query at {url} is over the limit of {limits.MAX_QUERY_SECONDS:g} seconds. Store its "
        "result in a table or a materialized view, and query that."
    )


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()).rstrip(".?"))
