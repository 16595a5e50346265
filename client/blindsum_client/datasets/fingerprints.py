"""Fingerprints by which a site knows rows that it has seen under another dataset's name.

A row's hash does not depend on the file's format or on the order of its columns. Only the smallest
hashes are kept, which is a uniform sample that two datasets agree on (Broder 1997). Each column's
values are also hashed together, which finds a copy whose columns were dropped, added or renamed.
Hashes are keyed with a secret of the site, and never leave it.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from blake3 import blake3
from pydantic import BaseModel, Field

from blindsum_client.datasets.listing import files_in
from blindsum_common.arrays import Array
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.table import Batch
from blindsum_common.tabular.reading.typed.parts import parts_of
from blindsum_common.tabular.reading.typed.queries import identity_of

_SKETCH_SIZE = 2048
_LEAST_OVERLAP = 0.1
# Columns with fewer values than this can agree by chance.
_LEAST_DISTINCT = 10
_START_BYTES = 2**16


class DatasetFingerprint(BaseModel):
    """Keyed hashes of a dataset's contents, over every version that the dataset has had."""

    version: Literal[1] = 1
    # A hash of each version's bytes, of each of its Parquet parts, or of its database's identity.
    files: list[int] = Field(default_factory=list)
    # The smallest hashes of its rows, or of the files in its folder.
    items: list[int] = Field(default_factory=list)
    columns: list[int] = Field(default_factory=list)  # A hash of each column's values.

    def joined(self, other: Self) -> "DatasetFingerprint":
        """Return a fingerprint that covers the contents of both."""
        return DatasetFingerprint(
            files=sorted({*self.files, *other.files}),
            items=sorted({*self.items, *other.items})[:_SKETCH_SIZE],
            columns=sorted({*self.columns, *other.columns}),
        )

    def overlaps(self, other: Self) -> bool:
        """Whether two datasets share a file, two columns, or a tenth of the smaller's rows."""
        # A folder that is not registered as a table has its files among its items.
        if {*self.files} & {*other.files, *other.items} or {*self.items} & {*other.files}:
            return True
        if len({*self.columns} & {*other.columns}) >= 2:
            return True
        # A full sketch is complete only up to its largest hash, so compare up to the lower one.
        end = min(it.items[-1] if len(it.items) == _SKETCH_SIZE else 2**64 for it in (self, other))
        ours, theirs = ({item for item in it.items if item <= end} for it in (self, other))
        return len(ours & theirs) >= max(_LEAST_OVERLAP * min(len(ours), len(theirs)), 1)


def fingerprint_of_bytes(path: Path, key: bytes) -> DatasetFingerprint:
    """Hash a file's bytes, or for a folder the size and the first bytes of each file in it."""
    if not path.is_dir():
        return DatasetFingerprint(files=[_hash_of_file(path, key)])
    readable = (it for it in files_in(path) if os.access(it, os.R_OK) and it.stat().st_size)
    items = {_hash_of_start(member, key) for member in readable}
    return DatasetFingerprint(items=sorted(items)[:_SKETCH_SIZE])


def fingerprint_of_source(path: Path, form: Form, key: bytes) -> DatasetFingerprint:
    """Hash where a table's rows come from, for when their hashes cannot show an overlap.

    Two queries may select different columns, and a Parquet part lacks those of its folders' names.
    """
    if form.database:
        database = _hash(identity_of(form.database).encode(), key)
        return fingerprint_of_bytes(path, key).joined(DatasetFingerprint(files=[database]))
    if form.format != "parquet":
        return fingerprint_of_bytes(path, key)
    import pyarrow.parquet as pq  # It takes time to import, and most tables do without it.

    parts = [part.path for part in parts_of(path)] if path.is_dir() else [path]
    parts = [part for part in parts if pq.read_metadata(part).num_rows]  # Empty ones are alike.
    files = [of(part, key) for part in parts for of in (_hash_of_file, _hash_of_start)]
    return DatasetFingerprint(files=files)


class RowHasher:
    """Builds a table's fingerprint from its batches, which must have all columns in order."""

    def __init__(self, form: Form, key: bytes) -> None:
        self._key = key
        self._marks = [form.decimal_of(name) for name in form.columns]
        self._names = [np.uint64(_hash(cell_key(it).encode(), key) | 1) for it in form.columns]
        self._named = [bool(cell_key(name)) for name in form.columns]
        self._smallest: Array = np.empty(0, np.uint64)
        self._totals = [0] * len(form.columns)
        self._values: list[set[int]] = [set() for _ in form.columns]

    def add(self, batch: Batch) -> None:
        rows = np.zeros(len(batch[0]), np.uint64)
        for at, cells in enumerate(batch):
            if self._named[at]:  # An unnamed column is taken to be row numbers, and is skipped.
                hashes = self._cell_hashes(at, cells)
                rows += hashes * self._names[at]
                self._totals[at] += int(hashes.sum())
        self._smallest = np.union1d(self._smallest, rows[rows > 0])[:_SKETCH_SIZE]

    def fingerprint(self) -> DatasetFingerprint:
        columns = zip(self._totals, self._values, strict=True)
        distinctive = {total % 2**64 for total, seen in columns if len(seen) >= _LEAST_DISTINCT}
        return DatasetFingerprint(items=self._smallest.tolist(), columns=sorted(distinctive))

    def _cell_hashes(self, at: int, cells: Sequence[str]) -> Array:
        known = {}
        for text in set(cells):
            number = read_number(text, self._marks[at])
            value = repr(number.value) if number else cell_key(text)
            known[text] = 0 if value in MISSING_MARKERS else _hash(value.encode(), self._key)
        if len(self._values[at]) < _LEAST_DISTINCT:
            self._values[at].update(known.values())
        return np.fromiter(map(known.__getitem__, cells), np.uint64, len(cells))


def _hash_of_file(path: Path, key: bytes) -> int:
    hasher = blake3(key=key)
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return int.from_bytes(hasher.digest(8))


def _hash_of_start(path: Path, key: bytes) -> int:
    with path.open("rb") as file:
        return _hash(b"%d:" % path.stat().st_size + file.read(_START_BYTES), key)


def _hash(data: bytes, key: bytes) -> int:
    return int.from_bytes(blake3(data, key=key).digest(8))
