"""A table's rows as numbers, in the job's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.hashing import keyed_hashes
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.column import ColumnFit, ColumnReader, PersonReader
from blindsum_common.tabular.reading.header import locate, quoted
from blindsum_common.tabular.reading.table import Table


@dataclass(frozen=True, eq=False)
class Rows:
    """One entry for each data row, in file order. NaN stands for anything that is not usable."""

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
) -> Rows:
    """Read the table that was opened from `path`.

    A job at a site gives no `max_values`: by its choice of columns it could count the rows.
    """
    people = [] if person is None else [person]
    described = dict(schema.described)
    if (
        schema.target
        and not need_target
        and cell_key(schema.target) not in map(cell_key, table.header)
    ):
        del described[schema.target]
    positions = locate(path, table, [*described, *people])
    if len(set(positions)) < len(positions):  # A label could pass as a feature.
        raise InputError("Two of the job's names stand for one column. Remove one.")

    readers = {
        name: ColumnReader(column, table.form.decimal_of(table.header[position]))
        for (name, column), position in zip(described.items(), positions, strict=False)
    }
    persons, ids = PersonReader(bool(loose_ids)), list[str]()
    count, hashes = 0, [np.empty(0, np.uint64)]
    # In the order of their names, so that the hash does not depend on the columns' order.
    hashed = sorted(range(len(table.header)), key=lambda at: cell_key(table.header[at]))
    read = hashed if content_key else positions
    places = [read.index(position) for position in positions]
    for batch in table.read(read):
        cells = [batch[place] for place in places]
        if content_key:
            hashes.append(keyed_hashes(content_key, map(repr, zip(*batch, strict=True))))
        count += len(cells[0])
        limits.check_shape(path, count, len(positions), max_values)
        for reader, texts in zip(readers.values(), cells, strict=False):
            reader.add(texts)
        if keep_ids:
            ids += table.as_stored(positions[-1], cells[-1])
        elif people:
            persons.add(cells[-1])

    values, target, fits = (
        np.empty((count, len(schema.columns))),
        np.full(count, np.nan if schema.target else 0.0),
        {},
    )
    unknown = np.zeros((count, len(schema.columns) + 1), bool)
    for index, name in enumerate(schema.columns):
        values[:, index], unknown[:, index], fits[name] = readers[name].finish()
    if schema.target and schema.target in readers:
        target, unknown[:, -1], fits[schema.target] = readers[schema.target].finish()
    numbered = persons.finish() if people and not keep_ids else None
    notes = table.notes
    if persons.alike and loose_ids is None:
        notes.append(
            "The IDs {} and {} differ only in case, spaces or zeros, and count as two people. If "
            "they are one, spell them alike.".format(*map(quoted, persons.alike))
        )
    contents = np.concatenate(hashes) if content_key else None
    return Rows(values, target, numbered, fits, tuple(notes), ids, unknown, persons.ids, contents)
