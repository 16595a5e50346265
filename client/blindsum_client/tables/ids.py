"""The IDs by which the parties of a vertical job match their rows."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from blake3 import blake3

from blindsum.arrays import Array
from blindsum.text import count_of
from blindsum_client.tables.cells import MISSING_MARKERS, bare
from blindsum_client.tables.column import shorten
from blindsum_client.tables.header import quoted
from blindsum_client.work import WorkError

_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:\.0)?")


def id_key(text: str) -> str:
    """Case, spaces, a number's leading zeros and the `.0` of a spreadsheet do not count."""
    key = "".join(unicodedata.normalize("NFKC", bare(text)).split()).casefold()
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(key)) else key


def digests(ids: Sequence[str], column: str) -> Array:
    """For each row, 32 bytes that stand for its ID and 8 for its spelling. Raises WorkError."""
    keys, name, first = [*map(id_key, ids)], quoted(column), dict[str, int]()
    if empty := [row for row, key in enumerate(keys) if key in MISSING_MARKERS]:
        raise WorkError(
            "empty ids",
            f"{name} is empty in {count_of(len(empty), 'row')}, first in data row {empty[0] + 1}. "
            "Fill in or delete those rows.",
        )
    for row, key in enumerate(keys):
        if (earlier := first.setdefault(key, row)) == row:
            continue
        one, other = (quoted(shorten(ids[at])) for at in (earlier, row))
        where = f"data rows {earlier + 1} and {row + 1}"
        if ids[earlier] == ids[row]:
            raise WorkError("duplicate ids", f"{name} is {one} in {where}. Keep one row an ID.")
        raise WorkError(
            "similar ids",
            f"{name} is {one} and {other} in {where}, which differ only in case, spaces or leading "
            "zeros, and so count as one ID. Merge the rows, or give them distinct IDs.",
        )
    pairs = zip(keys, ids, strict=True)
    data = b"".join(blake3(k.encode()).digest() + blake3(i.encode()).digest(8) for k, i in pairs)
    return np.frombuffer(data, np.uint8).reshape(-1, 40)
