"""Arithmetic in prime fields, which secret sharing and homomorphic encryption need.

An integer modulo 2^bits is read as signed, and carried as its residues modulo one prime for each 32
bits. The primes' product is just short of 2^bits. No plan lets a total come near half of that, so
the total comes out the same as it would modulo 2^bits.
"""

import functools
import math
import secrets
from collections.abc import Sequence

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.secagg import fixed_point
from blindsum_common.v1.sum_pb2 import Plan

WORD = np.dtype("<u4")


def primes_for(plan: Plan, primes: Sequence[int]) -> Sequence[int]:
    """Return as many of the primes as the plan's integers need."""
    return primes[: plan.bits // 32]


def residues(integers: Array, prime: int) -> Array:
    """Return the integers, read as signed, modulo a prime."""
    return (fixed_point.signed(integers).astype(np.int64) % prime).astype(np.uint64)


def integers(parts: Sequence[Array], primes: Sequence[int], plan: Plan) -> Array:
    """Turn residues back into integers modulo 2^bits, by the Chinese remainder theorem."""
    value = parts[0].astype(np.uint64)
    if len(primes) == 2:
        first, second = primes
        gap = (parts[1] + second - value % second) % second
        value += gap * pow(first, -1, second) % second * first
    modulus = np.uint64(math.prod(primes))
    return np.where(value > modulus // 2, value - modulus, value).astype(fixed_point.dtype(plan))


def uniform(count: int, prime: int) -> Array:
    """Draw secret field elements uniformly, by rejection sampling."""
    words = np.frombuffer(secrets.token_bytes(WORD.itemsize * count), WORD).astype(np.uint64)
    if (over := np.flatnonzero(words >= prime)).size:
        words[over] = uniform(len(over), prime)
    return words


def evaluate(known: tuple[int, ...], values: Array, wanted: tuple[int, ...], prime: int) -> Array:
    """Evaluate polynomials at `wanted`. Each is given by a column of its `values` at `known`."""
    factors = _lagrange(known, wanted, prime)
    # The factors are split into halves, so that a sum of up to 2^16 products fits in 64 bits.
    high = (factors >> 16) @ values % prime
    result: Array = ((high << 16) + (factors & 0xFFFF) @ values) % prime
    return result


@functools.lru_cache(16)
def _lagrange(known: tuple[int, ...], wanted: tuple[int, ...], prime: int) -> Array:
    """Return the Lagrange coefficients, a row for each wanted point. All points must differ."""

    def product(at: int) -> int:
        return math.prod(at - other for other in known if other != at) % prime

    below = [product(point) for point in known]
    rows = [
        [
            above * pow((at - point) * it, -1, prime) % prime
            for point, it in zip(known, below, strict=True)
        ]
        for at, above in zip(wanted, map(product, wanted), strict=True)
    ]
    return np.array(rows, np.uint64).reshape(len(wanted), len(known))
