"""A table's rows as numbers, in the job's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.hashing import keyed_hashes
from blindsum_common.settings.columns import Column, Schema
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.arrow import (
    Cells,
    are_among,
    matching,
    replace,
    select,
    take,
    text_array,
)
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.column import ColumnFit, ColumnReader
from blindsum_common.tabular.reading.expressions.program import DatesError, Program
from blindsum_common.tabular.reading.expressions.reader import ExpressionReader
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.header import locate, quoted
from blindsum_common.tabular.reading.persons import PersonReader
from blindsum_common.tabular.reading.table import Table
from blindsum_common.text import listing

# Printable ASCII without an apostrophe or a backslash, which `repr` only puts in quotes.
_UNESCAPED = r"[ -&(-\[\]-~]*"
# Numbers that Arrow writes otherwise: with a last decimal of 0, an exponent, or over ten digits.
_RESPELT_NUMBER = (
    r"-?(\d{1,30}\.\d{0,40}0|\d(\.\d{1,40})?[eE][+-]?\d\d?|[1-9]\d{10,14}(\.\d{1,40})?)"
)
_TIMESTAMP = r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?"


@dataclass(frozen=True, eq=False)
class Rows:
    """One entry for each row that is read, in order. NaN stands for anything that is not usable."""

    # [rows, the job's columns]: a number, not yet clipped, or the index of a category.
    values: Floats
    # The index of a class, or a number. Zero if the schema has no target.
    target: Floats
    # People numbered from 0, and -1 where a row names nobody.
    persons: Indices | None
    # By the job's column names, with the target's last if the table has it. For local use only.
    fits: Mapping[str, ColumnFit] = field(default_factory=dict)
    # Doubts about the file's layout. For local use only.
    notes: tuple[str, ...] = ()
    # The person column's cells as they are written, if they were asked for.
    ids: Sequence[str] = ()
    # [rows, the job's columns and then the target]: which NaNs are for cells that hold something.
    unknown: Array = field(default_factory=lambda: np.empty((0, 0), bool))
    # Each person's ID, by number.
    person_ids: Sequence[str] = ()
    # A keyed hash of all of each row's cells, if that was asked for.
    contents: Array | None = None
    # For every data row of the file, whether it passes the job's filter, if there is one.
    cohort: Array | None = None
    # A hash of the whole table, if that is a query's result and so has no file to hash.
    digest: bytes = b""

    def __len__(self) -> int:
        return len(self.target)


def read_rows(
    path: Path,
    table: Table,
    schema: Schema,
    *,
    person: str | None = None,
    loose_ids: bool | None = None,
    need_target: bool = True,
    keep_ids: bool = False,
    max_values: float = math.inf,
    content_key: bytes | None = None,
    whole: bool = False,
) -> Rows:
    """Read the table that was opened from `path`.

    Rows outside the schema's `[data]` filter are left out, unless `whole` is set.
    A job at a site gives no `max_values`: by its choice of columns it could count the rows.
    """
    people = [] if person is None else [person]
    described, program, notes = _available(table, schema, need_target, whole)
    names = program.columns_read(described)
    positions = locate(path, table, [*names, *people])
    if len(set(positions)) < len(positions):  # A label could pass as a feature.
        raise InputError("Two of the job's names stand for one column. Remove one.")
    require_dates(path, program, table.form)
    expressions = ExpressionReader(program, table.form)

    readers = {
        name: ColumnReader(it, table.form.decimal_of(name), table.form.labels_of(name))
        for name, it in described.items()
    }
    id_reader, ids = PersonReader(bool(loose_ids)), list[str]()
    count, hashes, passes = 0, [np.empty(0, np.uint64)], [np.empty(0, bool)]
    # In the order of their names, so that the hash does not depend on the columns' order.
    hashed = sorted(range(len(table.header)), key=lambda at: cell_key(table.header[at]))
    read = hashed if content_key else positions or [0]  # With no columns, rows are still counted.
    places = [read.index(position) for position in positions]
    keys = {name: cell_key(name) for name in [*names, *described]}
    filters = program.where is not None and not whole
    matrix = _Matrix(schema)
    for batch in table.columns(read):
        columns = [*map(Cells.of, batch)]
        cells = {keys[name]: columns[place] for name, place in zip(names, places, strict=False)}
        if content_key:
            hashes.append(keyed_hashes(content_key, _spelt_rows(columns)))
        count += len(batch[0])
        limits.check_shape(path, count, max(len(positions), len(described)), max_values)
        inside, derived = expressions.read(cells, len(batch[0]))
        passes.append(inside)
        kept = inside if filters else slice(None)
        converted = {}
        for name, reader in readers.items():
            if made := derived.get(keys[name]):
                converted[name] = made.values[kept], made.unknown[kept]
                reader.count_derived(*converted[name], made.examples)
            else:
                converted[name] = reader.read(cells[keys[name]], inside if filters else None)
        matrix.append(len(inside[kept]), converted)
        if keep_ids:
            ids += table.as_stored(positions[-1], batch[places[-1]])
        elif people:
            id_reader.add(columns[places[-1]])

    inside = np.concatenate(passes)
    kept = inside if filters else slice(None)
    fitted = [*schema.columns, *filter(None, [schema.target])]
    fits = {name: readers[name].fit() for name in fitted if name in readers}
    persons = id_reader.finish()
    numbered = persons.numbers[kept] if people and not keep_ids else None
    notes = [*table.notes, *notes, *expressions.notes()]
    if persons.alike and loose_ids is None:
        notes.append(
            "The IDs {} and {} differ only in case, spaces or zeros, and count as two people. If "
            "they are one, spell them alike.".format(*map(quoted, persons.alike))
        )
    # Equal rows pass or fail the filter together, so each keeps the coin that it has without one.
    contents = np.concatenate(hashes)[kept] if content_key else None
    ids = list(compress(ids, inside.tolist())) if filters else ids
    cohort = inside if program.where else None
    values, target, unknown = matrix.values, matrix.target, matrix.unknown
    return Rows(
        values,
        target,
        numbered,
        fits,
        tuple(notes),
        ids,
        unknown,
        persons.ids,
        contents,
        cohort,
        table.digest,
    )


class _Matrix:
    """The arrays of `Rows`. They grow in place, so that a table is never in memory twice."""

    def __init__(self, schema: Schema) -> None:
        self._names = [*schema.columns, schema.target or ""]
        self._no_target = np.nan if schema.target else 0.0
        self.values: Floats = np.empty((0, len(schema.columns)))
        self.target: Floats = np.empty(0)
        self.unknown: Array = np.empty((0, len(self._names)), bool)

    def append(self, count: int, columns: Mapping[str, tuple[Floats, Array]]) -> None:
        """Add rows, from each column's values and unknown cells. The target may be lacking."""
        start = len(self.target)
        for array in self.values, self.target, self.unknown:
            array.resize((start + count, *array.shape[1:]), refcheck=False)
        lacking = np.full(count, self._no_target), np.zeros(count, bool)
        values, unknown = zip(*(columns.get(name, lacking) for name in self._names), strict=True)
        if len(values) > 1:
            self.values[start:] = np.array(values[:-1]).T
        self.target[start:] = values[-1]
        self.unknown[start:] = np.array(unknown).T


def _spelt_rows(columns: Sequence[Cells]) -> list[bytes]:
    """Return the `repr` of each row as a tuple, in UTF-8.

    Which rows are held out follows from its hash, so the spelling must never change.
    """
    opening, comma, closing, nothing = text_array(["(", ", ", ")" if columns[1:] else ",)", ""])
    cells = pc.binary_join_element_wise(*map(_spelt_cells, columns), comma)
    rows = pc.binary_join_element_wise(opening, cells, closing, nothing)
    encoded: list[bytes] = rows.view(pa.large_binary()).to_pylist()
    return encoded


def _spelt_cells(cells: Cells) -> pa.Array:
    """Return the `repr` of each cell, in its standard spelling."""
    texts = _standard_spelling(cells.distinct)
    quote, nothing = text_array(["'", ""])
    spelt = pc.binary_join_element_wise(quote, texts, quote, nothing)
    is_other = ~matching(texts, _UNESCAPED)
    others = text_array(map(repr, select(texts, is_other).to_pylist()))
    return take(replace(spelt, is_other, others), cells.places)


def _standard_spelling(texts: pa.Array) -> pa.Array:
    """Spell in one way what exports spell in several, such as 2 and 2.0, or NA and nothing.

    So a table holds out the same rows as a CSV file, as a Parquet file and as a data frame.
    """
    is_number = matching(texts, _RESPELT_NUMBER)
    numbers = select(texts, is_number).cast(pa.float64()).cast(texts.type)
    texts = replace(texts, is_number, numbers)
    is_time = matching(texts, _TIMESTAMP)
    times = pc.replace_substring_regex(select(texts, is_time), f"^{_TIMESTAMP}$", r"\1 \2\3")
    texts = replace(texts, is_time, pc.replace_substring_regex(times, " 00:00:00$", ""))
    lower = pc.ascii_lower(texts)
    is_boolean = are_among(lower, ["true", "false"])
    texts = replace(texts, is_boolean, select(lower, is_boolean))
    is_missing = are_among(lower, MISSING_MARKERS)
    return replace(texts, is_missing, text_array([""] * int(is_missing.sum())))


def require_dates(path: Path, program: Program, form: Form) -> None:
    """Raise InputError unless the dates of a file that the caller holds suit the expressions."""
    try:
        program.check_form(form)
    except DatesError as error:
        remedy = f" Give {error.option}." if error.option else ""
        raise InputError(f"{path}: {error}.{remedy}") from None


def _available(
    table: Table, schema: Schema, need_target: bool, whole: bool
) -> tuple[dict[str, Column], Program, list[str]]:
    """Return the columns and expressions to read, and notes on what the table lacks for others.

    A table to predict on may lack the columns behind the target, and those behind the filter.
    """
    described, program, notes = dict(schema.described), Program.of(schema), []
    header = {*map(cell_key, table.header)}
    optional = None if need_target else schema.target
    if optional and (cell_key(optional) in program.derived or cell_key(optional) not in header):
        del described[optional]
    filtered_by = program.only([], where=whole and not need_target).sources
    if absent := [quoted(name) for key, name in filtered_by.items() if key not in header]:
        notes.append(
            f"The table has no {listing(absent, 5)}, so it is not known which rows are in the "
            "cohort that the model was trained on."
        )
    return described, program.only(described, where=not absent), notes
