"""Fixed-point arithmetic: between real numbers and integers modulo 2^bits."""

import math
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from blindsum_common.arrays import Array, Floats, squared_norm, strides
from blindsum_common.errors import BlindsumError
from blindsum_common.secagg.layout import OVERFLOW
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.quantization import CHECKSUMS, LEVELS, RING, SPARSE, VOTES
from blindsum_common.v1.sum_pb2 import Plan, SegmentLayout


class ImplausibleTotalError(BlindsumError):
    """Honest sites cannot have produced this total."""


class RangeExceededError(BlindsumError):
    """Some site's values did not fit these segments, so the sum must be repeated wider."""

    def __init__(self, segments: list[int]) -> None:
        super().__init__("values were too large for the scale")
        self.segments = segments


def dtype(plan: Plan) -> np.dtype[Any]:
    return np.dtype(f"<u{plan.bits // 8}")


def length(plan: Plan) -> int:
    return sum(segment.length for segment in plan.segments) + CHECKSUMS * (plan.packing == RING)


def spans(plan: Plan) -> Iterator[tuple[SegmentLayout, slice]]:
    start = 0
    for segment in plan.segments:
        yield segment, slice(start, start + segment.length)
        start += segment.length


def encode(values: Floats, step: float, plan: Plan) -> Array:
    """Round to the nearest grid point and reduce. Nothing is clamped."""
    points = np.multiply(values, 1 / step, dtype=np.float64)
    np.rint(points, out=points)
    # A cast would turn these into an ordinary integer, without a word.
    low, high = points.min(initial=0), points.max(initial=0)
    if not -(2.0**63) < low <= high < 2.0**63:
        raise ValueError("a value is not finite, or is far beyond its segment's limit")
    if plan.bits <= 32 and -(2.0**31) < low <= high < 2.0**31:
        return points.astype("<i4").astype(dtype(plan))  # The usual case, and a much faster cast.
    return points.astype(np.int64).astype(dtype(plan))


def chunks(pieces: Iterable[Array], size: int) -> Iterator[Array]:
    """Encoded pieces, cut and joined into chunks of `size` values, and a last one."""
    held: list[Array] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= size:
            joined, whole = np.concatenate(held), count - count % size
            yield from (joined[span] for span in strides(whole, size=size))
            held, count = [joined[whole:]], count - whole
    if count:
        yield np.concatenate(held)


def scrambled(count: int, plan: Plan) -> Array:
    """What a site sends in place of a segment that overflowed: it makes the total uniform.

    Zeros or clamped values would not do. The coordinator picks the ranges, so it could pick one
    that only one site fits, and read that site's vector from the total.
    """
    ring = dtype(plan)
    return np.frombuffer(bytearray(secrets.token_bytes(count * ring.itemsize)), ring)


def check(total: Array, plan: Plan) -> None:
    """Raise unless an opened total can be decoded, and could have come from honest sites."""
    pieces = list(spans(plan))
    if pieces[-1][0].name == OVERFLOW:
        segment, span = pieces.pop()
        if total[span].max() > segment.limit:
            raise ImplausibleTotalError("its counters are impossible")
        if total[span].any():
            raise RangeExceededError(np.flatnonzero(total[span]).tolist())
    for segment, span in pieces[plan.packing == VOTES :]:
        packing, part = 0 if span.start else plan.packing, signed(total[span])
        # Levels can overshoot, and a sparse upload carries what earlier ones left behind.
        slack = 2 if packing in (LEVELS, SPARSE) else 1
        largest = max(int(part.max(initial=0)), -int(part.min(initial=0))) * segment.step
        too_long = packing != SPARSE and _too_long(part, segment, plan, slack)
        if largest > slack * segment.limit or too_long:
            raise ImplausibleTotalError(f"its {segment.name} are larger than clipping allows")


def _too_long(part: Array, segment: SegmentLayout, plan: Plan, slack: float) -> bool:
    """Whether its norm is more than clipped vectors, their noise and their rounding can give."""
    if segment.l2_sensitivity == math.inf:
        return False
    # With noise, the limit is the bound times the most units, and nine deviations.
    most = segment.limit if segment.noise else segment.l2_sensitivity * (1 + 1e-6)
    noise = segment.noise * math.sqrt(shares_added(plan))
    most += math.sqrt(len(part)) * (noise + len(plan.roster) * segment.step)
    squares = sum(squared_norm(part[piece].astype(np.float64)) for piece in strides(len(part)))
    return math.sqrt(squares) * segment.step > slack * most


def reals(total: Array, plan: Plan, wanted: slice) -> Floats:
    """The real numbers in a stretch of a checked total."""
    values = signed(total[wanted]).astype(np.float64)
    for segment, span in spans(plan):
        if span.start >= wanted.stop:
            break
        values[max(span.start - wanted.start, 0) : max(span.stop - wanted.start, 0)] *= segment.step
    return values


def decode(total: Array, plan: Plan) -> Floats:
    """All the real numbers of an opened total, without its overflow counters."""
    check(total, plan)
    last = plan.segments[-1]
    return reals(total, plan, slice(0, len(total) - last.length * (last.name == OVERFLOW)))


def signed(integers: Array) -> Array:
    return integers.view(f"<i{integers.itemsize}")
