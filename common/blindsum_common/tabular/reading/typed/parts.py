"""Finding the parts in a folder of Parquet files, as Spark, Hive, Arrow and Polars lay it out."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from blindsum_common.tabular.reading.form import NotATableError

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
# Such a folder also keeps the files of earlier versions, so its rows would count several times.
_VERSIONED = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class Part(NamedTuple):
    """One file of a table, and the cells that the names of its folders give to all its rows."""

    path: Path
    keys: dict[str, str]


def is_parquet(start: bytes) -> bool:
    """Whether a file with these first bytes is Parquet, and not text that begins alike."""
    return start.startswith(b"PAR1") and not start[4:5].isalnum() and start[4:5] not in b",;\t|"


def parts_of(folder: Path) -> list[Part]:
    """Return a folder's parts in order. Raises NotATableError if it holds anything else."""
    if not (parts := [*_walk(folder, {})]):
        raise NotATableError(f"{folder} is a folder with no Parquet file in it.")
    return parts


def _walk(folder: Path, keys: dict[str, str]) -> Iterator[Part]:
    for entry in sorted(folder.iterdir(), key=_natural_order):
        key, is_keyed, value = entry.name.partition("=")
        if entry.name in _VERSIONED:
            raise NotATableError(
                f"{folder} is a {_VERSIONED[entry.name]} table, whose files can hold old rows. "
                "Export its current version as Parquet."
            )
        if key.startswith(".") or (key.startswith("_") and not is_keyed):
            continue
        if entry.is_dir() and entry.is_symlink():
            raise NotATableError(
                f"{entry} is a symbolic link to a folder, whose rows could then count twice. Put "
                "the folder itself there, or start the link's name with _ to leave it out."
            )
        if entry.is_dir():
            cell = "" if value == _NULL_KEY else unquote(value)
            yield from _walk(entry, keys | {unquote(key): cell} if is_keyed else keys)
        elif entry.is_file() and (entry.suffix.lower() == ".parquet" or _starts_as_parquet(entry)):
            yield Part(entry, keys)
        else:
            raise NotATableError(
                f"{folder} is a folder, and {entry.name!r} in it is not a Parquet file. If the "
                "rest are a table's parts, move it away or start its name with _."
            )


def _starts_as_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return is_parquet(file.read(5))


def _natural_order(path: Path) -> tuple[list[str], str]:
    """Return a key by which part-2 comes before part-10."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [it.zfill(20) if at % 2 else it for at, it in enumerate(pieces)], path.name
