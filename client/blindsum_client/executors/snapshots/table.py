"""The snapshot of a table: the arrays that a job made of its cohort's rows.

`arrays` has them in NumPy's format, one after another, and `table.json` has their names and a
checksum. Once they are written, the table's source is not read again.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from blindsum_client.executors.interface import Setup
from blindsum_client.executors.snapshots import not_kept
from blindsum_client.executors.versions import contents_of
from blindsum_common.arrays import Array, strides
from blindsum_common.errors import StorageError
from blindsum_common.hashing import digest
from blindsum_common.storage.files import private_folder, replacing, write_file
from blindsum_common.tabular.reading.rows import Rows

_ROW_ARRAYS = ("values", "target", "persons", "unknown", "contents")


@dataclass(frozen=True, eq=False)
class TableVersion:
    """One version of a table, as a job reads it. The report and warnings are not kept."""

    rows: Rows
    extras: Mapping[str, Array]  # What the job needs in place of the IDs, which are not kept.
    fingerprint: str
    report: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Record(BaseModel):
    version: Literal[1] = 1
    fingerprint: str
    names: list[str]
    checksum: str


def accepted_table(setup: Setup, read: Callable[[], TableVersion]) -> TableVersion:
    """Return the job's snapshot. If there is no sound one, `read` the source and keep that."""
    folder = setup.snapshot
    if folder is None:
        return read()
    if setup.accepted and (kept := _load(folder)) and kept.fingerprint == setup.accepted:
        return kept
    table = read()
    if setup.accepted in (None, table.fingerprint):
        try:
            _save(folder, table)
        except (StorageError, OSError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            return replace(table, warnings=[not_kept(error), *table.warnings])
    return table


def _save(folder: Path, table: TableVersion) -> None:
    rows = table.rows
    arrays = {name: it for name in _ROW_ARRAYS if (it := getattr(rows, name)) is not None}
    # Zeros stand for the rows outside the cohort, so that its size sets neither time nor space.
    outside = 0 if rows.cohort is None else len(rows.cohort) - len(rows)
    padding = outside * sum(it.itemsize * int(np.prod(it.shape[1:])) for it in arrays.values())
    arrays |= table.extras
    shutil.rmtree(folder, ignore_errors=True)  # With any part that a killed worker left.
    with replacing(private_folder(folder) / "arrays") as temporary, temporary.open("wb") as file:
        for array in arrays.values():
            np.save(file, array, allow_pickle=False)
        for piece in strides(padding, size=2**20):
            file.write(bytes(piece.stop - piece.start))
    record = _Record(
        fingerprint=table.fingerprint, names=[*arrays], checksum=_checksum(folder, [*arrays])
    )
    write_file(folder / "table.json", record.model_dump_json())


def _load(folder: Path) -> TableVersion | None:
    """Return the snapshot in a folder, or None if it is missing or damaged."""
    try:
        record = _Record.model_validate_json((folder / "table.json").read_bytes())
        if record.checksum != _checksum(folder, record.names):
            return None
        with (folder / "arrays").open("rb") as file:
            arrays = {name: np.load(file, allow_pickle=False) for name in record.names}
    except (OSError, ValueError):
        return None
    rows = Rows(
        values=arrays.pop("values"),
        target=arrays.pop("target"),
        persons=arrays.pop("persons", None),
        unknown=arrays.pop("unknown"),
        contents=arrays.pop("contents", None),
    )
    return TableVersion(rows, arrays, record.fingerprint)


def _checksum(folder: Path, names: list[str]) -> str:
    return digest("snapshot", contents_of(folder / "arrays"), *names).hex()
