"""The IDs by which the parties of a vertical job match their rows."""

import re
import unicodedata
import uuid
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from blake3 import blake3

from blindsum_client.executors.interface import WorkError
from blindsum_common.arrays import Array
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, Rounded, bare, shorten
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import count_of

_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:\.0+)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
# The plus sign distinguishes such a number from a code such as 12e45.
_SCIENTIFIC = re.compile(r"([1-9](?:[.,][0-9]{1,30})?)e\+([0-9]{1,3})")
_UUID = re.compile(r"(?:urn:uuid:)?\{?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
# Excel writes a number in full below this, and from here on shows only its first digits.
_SHORTENED_FROM = 10**11


def id_key(text: str) -> str:
    """Return the canonical form of an ID, by which rows are matched.

    Case and spaces do not count, nor does the way in which a number or a UUID is written.
    """
    key = _plain(text)
    if (number := _WHOLE_NUMBER.fullmatch(key)) and not _THOUSANDS.fullmatch(key):
        return number[1]
    if _SCIENTIFIC.fullmatch(key) and (value := Decimal(key.replace(",", "."))) == int(value):
        return str(int(value))
    return str(uuid.UUID(found[1])) if (found := _UUID.fullmatch(key)) else key


def is_rounded(text: str) -> bool:
    """Whether an ID has been a floating-point number, and may have lost its last digits."""
    if isinstance(text, Rounded):
        return True
    key = _plain(text)
    if parts := _SCIENTIFIC.fullmatch(key):
        value = Decimal(key.replace(",", "."))
        complete = sum(map(str.isdigit, parts[1])) > int(parts[2])
        return value >= (2**53 if complete else _SHORTENED_FROM)
    return key.endswith(".0") and bool(_WHOLE_NUMBER.fullmatch(key)) and float(key) >= 2**53


def _version_1_key(text: str) -> str:
    """Return the key that version 1 of the store of randomised labels used for an ID."""
    key = _plain(text)
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(?:\.0)?", key)) else key


def _plain(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", bare(text)).split()).casefold()


def digests(ids: Sequence[str], column: str) -> Array:
    """Return 48 bytes of hashes for each row's ID.

    There are 32 for its canonical form, 8 for its exact spelling, and 8 for its version 1 key.
    Raises WorkError if any ID is empty, rounded or repeated.
    """
    keys = [id_key(text) for text in ids]
    name = quoted(column)
    first: dict[str, int] = {}
    if empty := [row for row, key in enumerate(keys) if key in MISSING_MARKERS]:
        raise WorkError(
            "empty ids",
            f"{name} is empty in {count_of(len(empty), 'row')}, first in data row {empty[0] + 1}. "
            "Fill in or delete those rows.",
        )
    if rounded := [row for row, text in enumerate(ids) if is_rounded(text)]:
        raise WorkError(
            "rounded ids",
            f"{name} is a floating-point number too long to be exact in "
            f"{count_of(len(rounded), 'row')}, such as {quoted(shorten(ids[rounded[0]]))} in data "
            f"row {rounded[0] + 1}, and could match somebody else. Export the IDs again from "
            "their source, as text or integers.",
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
    data = b"".join(
        blake3(key.encode()).digest()
        + blake3(text.encode()).digest(8)
        + blake3(_version_1_key(text).encode()).digest(8)
        for key, text in pairs
    )
    return np.frombuffer(data, np.uint8).reshape(-1, 48)
