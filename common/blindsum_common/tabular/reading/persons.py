"""Telling which rows are one person's, from a column of IDs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blindsum_common.arrays import Indices
from blindsum_common.tabular.reading.arrow import (
    Cells,
    are_among,
    matching,
    replace,
    select,
    text_array,
)
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key, shorten

# Printable ASCII with no space, and with something in it that no number has.
_CODE = r"[A-Za-z][!-~]*|[0-9][!-~]*[A-DF-Za-df-z][!-~]*|(?:[0-9][!-~]*)?[0-9]-[!-~]*"
_DIGITS = r"[0-9]{1,40}"


@dataclass(frozen=True, eq=False)
class Persons:
    """Whose each row is."""

    numbers: Indices  # From 0 in order of first appearance, and -1 for a row that names nobody.
    ids: list[str]  # By number.
    alike: tuple[str, str] | None  # Two IDs that are counted apart, and may be one person's.


class PersonReader:
    """Gathers a column of IDs batch by batch, and then numbers the people."""

    def __init__(self, loose: bool) -> None:
        """With `loose`, IDs that differ only in case or leading zeros are one person's."""
        self._loose = loose
        # These two have an entry for each distinct text of each batch, unless it names nobody.
        self._texts = [text_array([])]
        self._keys = [text_array([])]
        self._count = 0
        self._entries: list[Indices] = [np.empty(0, np.int64)]  # For each row, or -1.

    def add(self, batch: Sequence[str]) -> None:
        cells = Cells.of(batch)
        texts, keys = _bare_texts_and_keys(cells.distinct)
        named = ~are_among(keys, MISSING_MARKERS)
        self._texts.append(select(texts, named))
        self._keys.append(select(keys, named))
        self._entries.append(np.where(named, self._count + np.cumsum(named) - 1, -1)[cells.places])
        self._count += len(self._keys[-1])

    def finish(self) -> Persons:
        keys = Cells(pa.concat_arrays(self._keys))
        ids = keys if self._loose else Cells(pa.concat_arrays(self._texts))
        numbers = np.append(ids.places, -1)[np.concatenate(self._entries)]
        return Persons(numbers, ids.distinct.to_pylist(), _first_alike(ids, keys))


def _bare_texts_and_keys(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return `bare` and `cell_key` of each text. It is quick for IDs such as 0042 or AB-17."""
    is_number = matching(texts, _DIGITS)
    without_zeros = pc.ascii_lpad(pc.ascii_ltrim(select(texts, is_number), "0"), 1, "0")
    keys = replace(pc.ascii_lower(texts), is_number, without_zeros)
    is_other = ~(is_number | matching(texts, _CODE))
    others = select(texts, is_other).to_pylist()
    return (
        replace(texts, is_other, text_array(map(bare, others))),
        replace(keys, is_other, text_array(map(cell_key, others))),
    )


def _first_alike(ids: Cells, keys: Cells) -> tuple[str, str] | None:
    """Return the first two IDs that differ, although their keys do not."""
    # Keys are numbered as they appear, so the highest number so far rises at each new one.
    is_new = np.diff(np.maximum.accumulate(keys.places), prepend=-1) > 0
    firsts = np.flatnonzero(is_new)[keys.places]
    for later in np.flatnonzero(ids.places != ids.places[firsts])[:1].tolist():
        return shorten(ids[int(firsts[later])]), shorten(ids[later])
    return None
