"""A compressed change from one round's model to the next, for sites that hold the earlier one.

A patch is lossy. The coordinator adopts the patched model as its own, so both ends hold the same
bytes: applying a patch takes only arithmetic that is the same on every machine.

A patch is a deflated stream. Each weight tensor has a rank, then either a scale and two 16-bit
factors, or with rank 0 a scale for each block and 8-bit levels. The buffers follow in full.
"""

import math
from collections.abc import Iterator

import numpy as np

from blindsum_common.arrays import Array, Singles
from blindsum_common.compression.projection import matrices, orthonormal
from blindsum_common.compression.streams import ArrayReader, deflate
from blindsum_common.errors import ProtocolError
from blindsum_common.model.manifest import FlatModel

_BLOCK = 1024
_MOST_LOST_TO_FACTORS = 0.01


def make_patch(old: FlatModel, new: FlatModel, rank: int, random: np.random.Generator) -> bytes:
    """Encode the change from `old` to `new`.

    With a `rank` above 0, a matrix whose change has nearly that rank is sent as two factors.
    """

    def arrays() -> Iterator[Array]:
        for _, span, shape in matrices(old.manifest, 4 * rank):
            change = new.weights[span] - old.weights[span]
            factors = _factors(change.reshape(shape), rank, random) if rank and shape else None
            yield np.array([rank if factors else 0], "<u2")
            yield from factors or _levels(change, random)
        yield new.buffers

    return deflate(arrays())


def apply_patch(old: FlatModel, patch: bytes) -> FlatModel:
    """Return the model that a patch makes of `old`. Raises ProtocolError if it is malformed."""
    new = FlatModel(old.manifest)
    reader = ArrayReader.inflating(patch, 8 * len(old.data))
    for _, span, shape in matrices(old.manifest, 0):
        (rank,) = reader.take("<u2", 1).tolist()
        size = span.stop - span.start
        with np.errstate(all="ignore"):
            if not rank:
                scales = reader.take("<f4", math.ceil(size / _BLOCK))
                change = reader.take("i1", size) * np.repeat(scales, _BLOCK)[:size]
            elif shape and 4 * rank < min(shape):
                scale = reader.take("<f8", 1)
                left, right = (reader.take("<i2", rank * n).reshape(n, rank) for n in shape)
                # Sums of integers below 2^53 are exact, in whatever order they are added.
                change = (left.astype(float) @ right.T.astype(float) * scale).astype("f4").ravel()
            else:
                raise ProtocolError("a patch does not fit the model")
            np.add(old.weights[span], change, out=new.weights[span])
    new.buffers[:] = reader.take("<f8", len(new.buffers))
    reader.finish()
    return new


def _levels(change: Singles, random: np.random.Generator) -> list[Array]:
    """Quantise a change to 8 bits by stochastic rounding, and return the scales and levels."""
    largest = np.maximum.reduceat(np.abs(change), range(0, len(change), _BLOCK))
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny)
    levels = change / np.repeat(scales, _BLOCK)[: len(change)]
    levels += random.random(len(change), np.float32)
    return [scales.astype("<f4"), np.floor(levels, out=levels).clip(-127, 127).astype("i1")]


def _factors(change: Singles, rank: int, random: np.random.Generator) -> list[Array] | None:
    """Return a scale and two 16-bit factors of a change, or None if they would lose too much.

    They come from a randomised range finder (Halko et al. 2011), with one power iteration.
    """
    left = orthonormal(change @ random.standard_normal((change.shape[1], rank)))
    left = orthonormal(change @ orthonormal(change.T @ left))
    right = change.T @ left
    whole = np.einsum("ij,ij", change, change, dtype=np.float64)
    if not whole or np.square(right).sum() < whole * (1 - _MOST_LOST_TO_FACTORS**2):
        return None
    steps = [np.abs(factor).max() / 32767 for factor in (left, right)]
    rounded = [
        np.rint(f / step).astype("<i2") for f, step in zip((left, right), steps, strict=True)
    ]
    return [np.array([math.prod(steps)], "<f8"), *rounded]
