"""Shamir's secret sharing of 32-byte secrets. The site at index i holds the value at x = i + 1."""

import functools
import secrets
from collections.abc import Mapping

PRIME = 2**256 + 297  # The first prime above 2^256.
SECRET_BYTES = 32
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, holders: int) -> list[bytes]:
    """Return a share for each holder. Any `threshold` give the secret, and fewer reveal nothing."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "big"))
    shares = []
    for x in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * x + coefficient) % PRIME
        shares.append(value.to_bytes(SHARE_BYTES, "big"))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from shares, keyed by their holders' indices.

    A wrong share silently gives a wrong secret, so the caller must check the result.
    """
    factors = _lagrange_at_zero(tuple(index + 1 for index in shares))
    terms = zip(factors, shares.values(), strict=True)
    value = sum(factor * int.from_bytes(share, "big") for factor, share in terms) % PRIME
    return value.to_bytes(SHARE_BYTES, "big")[-SECRET_BYTES:]


@functools.lru_cache(16)
def _lagrange_at_zero(points: tuple[int, ...]) -> tuple[int, ...]:
    factors = []
    for x in points:
        numerator = denominator = 1
        for other in points:
            if other != x:
                numerator = numerator * other % PRIME
                denominator = denominator * (other - x) % PRIME
        factors.append(numerator * pow(denominator, -1, PRIME) % PRIME)
    return tuple(factors)
