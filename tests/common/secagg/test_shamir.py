"""Shamir's scheme against interpolation in exact fractions."""

import math
from fractions import Fraction

from hypothesis import example, given, settings
from hypothesis import strategies as st

from blindsum_common.secagg.protocols.shamir import PRIME, combine, split


def interpolate(shares, at):
    points = {index + 1: int.from_bytes(share, "big") for index, share in shares.items()}
    value = sum(
        y * math.prod(Fraction(at - other, x - other) for other in points if other != x)
        for x, y in points.items()
    )
    return value.numerator * pow(value.denominator, -1, PRIME) % PRIME


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(min_size=32, max_size=32), st.integers(1, 12), st.permutations(range(12)))
@example(b"\xff" * 32, 12, list(range(12)))
def test_any_threshold_of_the_shares_gives_the_secret_and_fewer_do_not(secret, threshold, order):
    shares = split(secret, threshold, 12)
    chosen = {index: shares[index] for index in order[:threshold]}
    assert combine(chosen) == secret
    assert interpolate(chosen, 0) == int.from_bytes(secret, "big")
    assert interpolate(chosen, order[-1] + 1) == int.from_bytes(shares[order[-1]], "big")
    chosen.popitem()
    assert not chosen or interpolate(chosen, 0) != int.from_bytes(secret, "big")


def test_shares_are_fresh_and_fill_the_field():
    shares = [int.from_bytes(split(bytes(32), 2, 2)[0], "big") for _ in range(2000)]
    assert len(set(shares)) == 2000
    assert abs(sum(shares) / PRIME / 2000 - 0.5) < 0.05


def test_the_modulus_is_a_prime_above_every_secret():
    assert PRIME > 2**256
    assert all(pow(base, PRIME - 1, PRIME) == 1 for base in (2, 3, 5, 7, 11, 13))
