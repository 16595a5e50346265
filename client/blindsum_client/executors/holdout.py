"""Holding units out for validation, so that every job on a dataset holds out the same ones.

A unit's coin follows from the site's secret and from the unit's own ID or content, and from no
other unit. So each unit is in one part only, whatever else the dataset has.
"""

from collections.abc import Hashable, Iterable
from datetime import date
from enum import Enum
from numbers import Number
from uuid import UUID

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from blindsum_common.arrays import Array, Floats
from blindsum_common.hashing import digest, keyed_hashes
from blindsum_common.privacy.randomness import KEY_BYTES, keyed_generator


def coins_by_id(key: bytes, ids: Iterable[str]) -> Floats:
    """A number from 0 to 1 for each person."""
    hashes = keyed_hashes(key, ids)
    return _uniform(key, hashes, np.zeros(len(hashes), np.uint64))


def coins_by_content(key: bytes, hashes: Array) -> Floats:
    """A number from 0 to 1 for each record. Equal records are numbered, and get a coin each."""
    order = np.argsort(hashes, kind="stable")
    firsts = np.searchsorted(hashes[order], hashes[order])
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = np.arange(len(hashes)) - firsts
    return _uniform(key, hashes, repeats)


def coins_by_place(key: bytes, count: int) -> Floats:
    """A number for each unit that has no ID and is slow to read. The key must fix their order."""
    return keyed_generator(key[:KEY_BYTES]).random(count)


def spelling(person: Hashable) -> str | None:
    """An ID as text, if its type is one that is written the same in every process."""
    if isinstance(person, tuple):
        parts = ["" if part is None else spelling(part) for part in person]
        return None if None in parts else repr(parts)
    return str(person) if isinstance(person, str | bytes | Number | UUID | date | Enum) else None


def _uniform(key: bytes, hashes: Array, repeats: Array) -> Floats:
    """AES of each pair, as a pseudorandom function."""
    cipher = Cipher(algorithms.AES(digest("validation coins", key)), modes.ECB()).encryptor()
    blocks = cipher.update(np.column_stack([hashes, repeats]).astype("<u8").tobytes())
    coins: Floats = (np.frombuffer(blocks, "<u8")[::2] >> 11) / 2.0**53
    return coins
