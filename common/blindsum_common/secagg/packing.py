"""Packing a chunk of a site's upload into fewer bits for the wire.

Only the values in the plan's first segment are packed. The rest are sent at full width.
"""

import math

import numpy as np

from blindsum_common.arrays import Array, squared_norm
from blindsum_common.compression.streams import ArrayReader, deflate
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.quantization import LEVELS, SPARSE
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Plan


def pack(plan: Plan, start: int, integers: Array) -> bytes:
    """Encode a chunk as the plan says. `start` is the chunk's offset in the whole vector."""
    head, tail = np.split(integers, [_count_in_first_segment(plan, start, len(integers))])
    if plan.packing == SPARSE:
        values = fixed_point.signed(head[head != 0]).astype(np.float64)
        levels = _quantise(values, np.abs(values).max(initial=0), plan.packed_bits)
        return deflate([np.packbits(head != 0), *levels, tail])
    if plan.packing == LEVELS:
        values = fixed_point.signed(head).astype(np.float64)
        # Near the best range of a uniform quantiser for normal values, which rotated ones are.
        reach = (4 + plan.packed_bits) / 3 * math.sqrt(squared_norm(values) / max(len(values), 1))
        arrays = _quantise(values, reach, plan.packed_bits)
    else:
        arrays = _bit_planes(head, plan.packed_bits)
    return b"".join(array.tobytes() for array in (*arrays, tail))


def unpack(plan: Plan, start: int, count: int, data: bytes) -> Array:
    """Decode a chunk into `count` fixed-point integers. Raises ProtocolError if it is malformed."""
    dtype = fixed_point.dtype(plan)
    if not 0 < count * dtype.itemsize <= CHUNK_BYTES:
        raise ProtocolError("a chunk of the upload is empty or too large")
    integers = np.zeros(count, dtype)
    size = _count_in_first_segment(plan, start, count)
    if plan.packing == SPARSE:
        reader = ArrayReader.inflating(data, 2 * CHUNK_BYTES)
        places = np.flatnonzero(reader.bits(size))
        integers[places] = _read_quantised(reader, len(places), plan)
    else:
        reader = ArrayReader(data)
        read = _read_quantised if plan.packing == LEVELS else _read_bit_planes
        integers[:size] = read(reader, size, plan)
    integers[size:] = reader.take(dtype, count - size)
    reader.finish()
    return integers


def _count_in_first_segment(plan: Plan, start: int, count: int) -> int:
    return min(max(plan.segments[0].length - start, 0), count)


def _bit_planes(integers: Array, bits: int) -> list[Array]:
    """Return the lowest `bits` bits of each integer: whole bytes first, then one bit at a time."""
    octets = integers.view(np.uint8).reshape(len(integers), integers.itemsize)
    whole, odd = divmod(bits, 8)
    last = np.ascontiguousarray(octets[:, whole])
    return [octets[:, :whole], *(np.packbits(last & (1 << bit)) for bit in range(odd))]


def _read_bit_planes(reader: ArrayReader, count: int, plan: Plan) -> Array:
    octets, last = np.zeros((count, 4), np.uint8), np.zeros(count, np.uint8)
    whole, odd = divmod(plan.packed_bits, 8)
    octets[:, :whole] = reader.take(np.uint8, count * whole).reshape(count, whole)
    for bit in range(odd):
        last |= reader.bits(count).view(np.uint8) << bit
    octets[:, whole] = last
    return octets.view("<u4")[:, 0]


def _quantise(values: Array, reach: float, bits: int) -> list[Array]:
    """Quantise values uniformly within `reach` of zero, and return a scale and the bit planes.

    The scale makes the error orthogonal to the vector itself (Vargaftik et al. 2022).
    """
    half = 2 ** (bits - 1)
    levels = np.floor(values * (half / (reach or 1))).clip(-half, half - 1)
    scale = squared_norm(values) / (float(np.einsum("i,i", values, levels + 0.5)) or 1)
    return [np.array([scale], "<f8"), *_bit_planes((levels + half).astype("<u4"), bits)]


def _read_quantised(reader: ArrayReader, count: int, plan: Plan) -> Array:
    (scale,) = reader.take("<f8", 1)
    if not 0 <= scale < 2.0**80:
        raise ProtocolError("a chunk of the upload has a scale that is out of range")
    values = (_read_bit_planes(reader, count, plan) + (0.5 - 2 ** (plan.packed_bits - 1))) * scale
    return fixed_point.encode(values.clip(-(2.0**62), 2.0**62), 1, plan)
