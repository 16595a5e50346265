"""A public random rotation: random signs, then an orthonormal Hartley transform.

It spreads any vector's length evenly over its coordinates, so one scale fits them all.
"""

import functools

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array, Floats
from blindsum_common.hashing import digest


@functools.cache
def fast_transform_length(length: int) -> int:
    """Round a length up to one with no prime factor above 5, for which the transform is fast."""
    odd = (3**threes * 5**fives for threes in range(21) for fives in range(14))
    return int(min(factor << ((length - 1) // factor).bit_length() for factor in odd))


def public_random_bits(key: bytes, count: int, start: int = 0) -> Array:
    """Return `count` booleans of the pseudorandom stream of `key`, from position `start`.

    `start` must be a multiple of 8.
    """
    stream = blake3(key).digest((count + 7) // 8, seek=start // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8), count=count).view(bool)


def rotate(values: Floats, job_digest: bytes, round: int) -> Floats:
    """Apply the rotation of this job and round. It pads to `fast_transform_length`."""
    return _hartley(
        values * _signs(job_digest, round, len(values)), fast_transform_length(len(values))
    )


def unrotate(rotated: Floats, length: int, job_digest: bytes, round: int) -> Floats:
    """Undo `rotate`, and return the original `length` values."""
    values: Floats = _hartley(rotated, len(rotated))[:length] * _signs(job_digest, round, length)
    return values


def _signs(job_digest: bytes, round: int, count: int) -> Array:
    return 2 * public_random_bits(digest("rotation", job_digest, round), count).view(np.int8) - 1


def _hartley(values: Floats, length: int) -> Floats:
    """Return the orthonormal Hartley transform, padded to `length`. It is its own inverse."""
    half = np.fft.rfft(values, length, norm="ortho")
    out = np.empty(length)
    np.subtract(half.real, half.imag, out=out[: len(half)])
    mirrored = half[length - len(half) : 0 : -1]
    np.add(mirrored.real, mirrored.imag, out=out[len(half) :])
    return out
