"""Hashing several values without ambiguity about where one ends."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array


def digest(purpose: str, *parts: bytes | str | int) -> bytes:
    """Hash the length-prefixed parts with BLAKE3, in a separate domain for each `purpose`."""
    hasher = blake3(derive_key_context=f"blindsum v1 {purpose}")
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


def bytes_hash(data: bytes) -> bytes:
    """Return the plain BLAKE3 hash of a file's contents, which any outside client can compute."""
    return blake3(data).digest()


def file_hash(path: Path) -> bytes:
    """Return `bytes_hash` of a file, without holding the file in memory."""
    hasher = blake3()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.digest()


def keyed_hashes(key: bytes, items: Iterable[str | bytes]) -> Array:
    """Return a 64-bit hash of each item under a secret key."""
    key = blake3(key).digest()
    encoded = (it.encode(errors="surrogatepass") if isinstance(it, str) else it for it in items)
    return np.frombuffer(b"".join(blake3(it, key=key).digest(8) for it in encoded), "<u8")
