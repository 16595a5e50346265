"""Between real numbers and integers modulo 2^bits."""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from blindsum.arrays import Array, Floats
from blindsum.errors import BlindsumError
from blindsum.sums.layout import OVERFLOW
from blindsum.v1.sum_pb2 import Plan, Segment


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
    return sum(segment.length for segment in plan.segments)


def spans(plan: Plan) -> Iterator[tuple[Segment, slice]]:
    start = 0
    for segment in plan.segments:
        yield segment, slice(start, start + segment.length)
        start += segment.length


def encode(values: Floats, step: float, plan: Plan) -> Array:
    """Round to the nearest grid point and reduce. Nothing is clamped."""
    points = np.rint(np.asarray(values, np.float64) / step)
    # A cast would turn these into an ordinary integer, without a word.
    if not np.abs(points).max(initial=0) < 2.0**63:
        raise ValueError("a value is not finite, or is far beyond its segment's limit")
    return points.astype(np.int64).astype(dtype(plan))


def scrambled(count: int, plan: Plan) -> Array:
    """What a site sends in place of a segment that overflowed: it makes the total uniform.

    Zeros or clamped values would not do. The coordinator picks the ranges, so it could pick one
    that only one site fits, and read that site's vector from the total.
    """
    ring = dtype(plan)
    return np.frombuffer(bytearray(secrets.token_bytes(count * ring.itemsize)), ring)


def decode(total: Array, plan: Plan) -> Floats:
    """The real numbers of an opened total, without its overflow counters."""
    signed = total.view(f"<i{plan.bits // 8}")
    pieces = list(spans(plan))
    if pieces[-1][0].name == OVERFLOW:
        segment, span = pieces.pop()
        if total[span].max() > segment.limit:
            raise ImplausibleTotalError("its counters are impossible")
        if total[span].any():
            raise RangeExceededError(np.flatnonzero(total[span]).tolist())
    values = signed[: pieces[-1][1].stop].astype(np.float64)
    for segment, span in pieces:
        part = values[span]
        part *= segment.step
        if max(part.max(initial=0), -part.min(initial=0)) > segment.limit:
            raise ImplausibleTotalError(f"its {segment.name} are larger than clipping allows")
    return values
