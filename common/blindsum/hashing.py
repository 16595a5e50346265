"""Hashing several values without ambiguity about where one ends."""

from blake3 import blake3


def digest(purpose: str, *parts: bytes | str | int) -> bytes:
    """BLAKE3 over the length-prefixed parts. No two purposes can give the same digest."""
    hasher = blake3(derive_key_context=f"blindsum v1 {purpose}")
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()
