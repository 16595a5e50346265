"""One reading of a whole table for its registration: each column's values, and a fingerprint."""

from collections import Counter
from dataclasses import dataclass

from blindsum_client.datasets.fingerprints import DatasetFingerprint, RowHasher
from blindsum_client.datasets.identifiers import names_a_person
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.table import Table

# Most columns are judged by their first rows. One that may hold people's IDs is read to the end.
_JUDGED_ROWS, _JUDGED_CELLS = 50_000, 5_000_000


@dataclass(frozen=True)
class Survey:
    """A table's number of rows, its columns' values, and its fingerprint."""

    rows: int
    values: list[Counter[str]]  # For each column, its cells that are not missing.
    fingerprint: DatasetFingerprint


def survey(table: Table, person: str | None, key: bytes) -> Survey:
    """Read a table once, counting each column's values and hashing its rows under `key`."""
    header = table.header
    whole = [names_a_person(name) or cell_key(name) == cell_key(person or "?") for name in header]
    judged = min(_JUDGED_ROWS, _JUDGED_CELLS // len(header))
    hasher = RowHasher(table.form, key)
    # A copy of a file with value labels can have those in place of the codes.
    labels = [table.form.labels.get(name, {}) for name in header]
    as_labelled = RowHasher(table.form, key)
    rows = 0
    texts: list[Counter[str]] = [Counter() for _ in header]
    for batch in table.read(range(len(header))):
        hasher.add(batch)
        if any(labels):
            pairs = zip(labels, batch, strict=True)
            as_labelled.add([[it.get(cell, cell) for cell in cells] for it, cells in pairs])
        for counter, cells, to_the_end in zip(texts, batch, whole, strict=True):
            if to_the_end or rows < judged:
                counter.update(cells)
        rows += len(batch[0])
    fingerprint = hasher.fingerprint().joined(as_labelled.fingerprint())
    return Survey(rows, [*map(_present, texts)], fingerprint)


def _present(texts: Counter[str]) -> Counter[str]:
    values: Counter[str] = Counter()
    for text, count in texts.items():
        if cell_key(text) not in MISSING_MARKERS:
            values[bare(text)] += count
    return values
