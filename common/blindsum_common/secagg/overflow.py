"""Opening a total in a narrow ring: noticing wrap-around, and measuring it for the next scale.

Checksums are sums of the first segment's integers under public random signs, in the wide ring. They
are linear, so their total tells nothing that the total of the wide integers would not.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from blindsum_common.arrays import Array, squared_norm, strides
from blindsum_common.compression.rotation import public_random_bits
from blindsum_common.errors import BlindsumError
from blindsum_common.hashing import digest
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.quantization import CHECKSUMS, RING, VOTES
from blindsum_common.v1.sum_pb2 import Plan

# Wrap-around with less than this share of the total's energy passes as more noise.
_TOLERATED = 0.5


class WrappedError(BlindsumError):
    """The total did not fit its narrow ring. `norm` is about what it would have measured."""

    def __init__(self, norm: float) -> None:
        super().__init__("its total wrapped around, so it needs a wider scale")
        self.norm = norm


def with_checksums(pieces: Iterable[Array], plan: Plan) -> Iterator[Array]:
    """A site's pieces, in which each segment starts anew and is cut by `strides`."""
    sums, start = np.zeros(CHECKSUMS, fixed_point.dtype(plan)), 0
    for piece in pieces:
        if start < plan.segments[0].length:
            sums += _checksums(piece, start, plan)
        start += len(piece)
        yield piece
    yield sums


def widen(total: Array, plan: Plan, survivors: int) -> None:
    """Make signed integers of the wide ring from a total's lowest bits. Votes become a margin."""
    head = total[: plan.segments[0].length]
    if plan.packing == RING:
        spare, signed = plan.bits - plan.packed_bits, fixed_point.signed(head)
        head <<= spare
        signed >>= spare
    elif plan.packing == VOTES:
        if survivors < 2**plan.packed_bits:  # Unmasked, single bits are added in the wide ring.
            head &= 2**plan.packed_bits - 1
        if head.max() > survivors:
            raise fixed_point.ImplausibleTotalError("it has more votes than sites")
        head += head - total.dtype.type(survivors)


def measure(total: Array, plan: Plan, survivors: Sequence[str]) -> float:
    """The norm of a widened total's first segment without its noise. Raises WrappedError."""
    first = plan.segments[0]
    energy = sum(_energy(total[piece]) for piece in strides(first.length))
    if plan.packing == RING:
        sums = total[-CHECKSUMS:].copy()
        for piece in strides(first.length):
            sums -= _checksums(total[piece], piece.start, plan)
        if (lost := _energy(sums)) > _TOLERATED * energy:
            norm = math.sqrt(_energy(total[-CHECKSUMS:])) * first.step
            raise WrappedError(max(norm, 1.5 * plan.expected_norm))
        energy += lost
    variance = shares_added(plan, survivors) * (first.noise / first.step) ** 2 + len(survivors) / 6
    unknowable = math.sqrt(2 * first.length) * variance if first.noise else 0
    return math.sqrt(max(energy - first.length * variance, unknowable)) * first.step


def _energy(integers: Array) -> float:
    return squared_norm(fixed_point.signed(integers).astype(np.float64))


def _checksums(piece: Array, start: int, plan: Plan) -> Array:
    negated = public_random_bits(
        digest("checksums", plan.job_digest, plan.number), len(piece), start
    )
    terms = np.pad(piece * (1 - 2 * negated.astype(piece.dtype)), (0, -len(piece) % CHECKSUMS))
    sums: Array = terms.reshape(-1, CHECKSUMS).sum(axis=0, dtype=piece.dtype)
    return sums
