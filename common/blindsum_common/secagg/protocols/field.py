"""Carrying a ring's integers in prime fields, one for each 32 bits, for sharing and encryption.

Integers are taken with their sign. No plan lets a total come near half the ring, so the primes'
product, which is just short of the ring's size, holds it too, and the same integers come out.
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
    return primes[: plan.bits // 32]


def residues(integers: Array, prime: int) -> Array:
    return (fixed_point.signed(integers).astype(np.int64) % prime).astype(np.uint64)


def integers(parts: Sequence[Array], primes: Sequence[int], plan: Plan) -> Array:
    """Back in the ring, by the Chinese remainder theorem."""
    value = parts[0].astype(np.uint64)
    if len(primes) == 2:
        first, second = primes
        gap = (parts[1] + second - value % second) % second
        value += gap * pow(first, -1, second) % second * first
    modulus = np.uint64(math.prod(primes))
    return np.where(value > modulus // 2, value - modulus, value).astype(fixed_point.dtype(plan))


def uniform(count: int, prime: int) -> Array:
    words = np.frombuffer(secrets.token_bytes(WORD.itemsize * count), WORD).astype(np.uint64)
    if (over := np.flatnonzero(words >= prime)).size:
        words[over] = uniform(len(over), prime)
    return words


def evaluate(known: tuple[int, ...], values: Array, wanted: tuple[int, ...], prime: int) -> Array:
    """Polynomials at the points `wanted`, each given by a column of `values` at `known`."""
    factors = _lagrange(known, wanted, prime)
    # In two halves, so that a sum of up to 2^16 products fits 64 bits.
    high = (factors >> 16) @ values % prime
    result: Array = ((high << 16) + (factors & 0xFFFF) @ values) % prime
    return result


@functools.lru_cache(16)
def _lagrange(known: tuple[int, ...], wanted: tuple[int, ...], prime: int) -> Array:
    """The points must all differ."""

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
