"""A compressed change from one round's model to the next, for sites that hold the earlier one.

A patch is lossy. The coordinator adopts the patched model as its own, so both ends hold the same
bytes: applying a patch takes only arithmetic that is the same on every machine.

A patch starts with a 64-bit word that gives its form:

* 0, a deflated stream. Each weight tensor has a rank, then either a scale and two 16-bit factors,
  or with rank 0 a scale for each block and 8-bit levels. The buffers follow in full.
* 8 or 16, a dense patch. It has the buffers in full, a scale for each stride of the weights, and a
  level of so many bits for each weight. It is for changes that are mostly noise, which deflating
  would not shrink.
"""

import math
from collections.abc import Iterator

import numpy as np

from blindsum_common.arrays import STRIDE, Array, Singles, strides
from blindsum_common.compression.projection import matrices, orthonormal
from blindsum_common.compression.streams import ArrayReader, deflate
from blindsum_common.errors import ProtocolError
from blindsum_common.model.manifest import FlatModel, Manifest

_BLOCK = 1024
_MOST_LOST_TO_FACTORS = 0.01
_FORM_BYTES = 8
DENSE_BITS = 8, 16


def make_patch(old: FlatModel, new: FlatModel, rank: int, random: np.random.Generator) -> Array:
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

    return np.frombuffer(bytes(_FORM_BYTES) + deflate(arrays()), np.uint8)


def make_dense_patch(old: FlatModel, new: FlatModel, bits: int) -> Array:
    """Encode the change from `old` to `new` in levels, and round `new` to what that patch gives."""
    patch = np.empty(dense_patch_bytes(old.manifest, bits), np.uint8)
    patch[:_FORM_BYTES].view("<u8")[:] = bits
    buffers, scales, levels = _dense_parts(old.manifest, patch, bits)
    buffers[:] = new.buffers
    for block, span in enumerate(strides(len(levels))):
        change = new.weights[span] - old.weights[span]
        largest = max(change.max(), -change.min())
        scales[block] = max(largest / (2 ** (bits - 1) - 1), np.finfo(np.float32).tiny)
        change /= scales[block]
        levels[span] = np.rint(change, out=change)
        _add_levels(old.weights[span], levels[span], scales[block], new.weights[span])
    return patch


def dense_patch_bytes(manifest: Manifest, bits: int) -> int:
    scales = math.ceil(manifest.weight_count / STRIDE)
    return _FORM_BYTES + 8 * manifest.buffer_count + 4 * scales + bits // 8 * manifest.weight_count


def apply_patch(old: FlatModel, patch: Array) -> FlatModel:
    """Return the model that a patch makes of `old`. Raises ProtocolError if it is malformed."""
    bits = int.from_bytes(patch[:_FORM_BYTES].tobytes(), "little")
    if not bits:
        return _apply_deflated(old, patch[_FORM_BYTES:].tobytes())
    if bits not in DENSE_BITS or len(patch) != dense_patch_bytes(old.manifest, bits):
        raise ProtocolError("a patch does not fit the model")
    new = FlatModel(old.manifest)
    new.buffers[:], scales, levels = _dense_parts(old.manifest, patch, bits)
    for scale, span in zip(scales, strides(len(levels)), strict=True):
        _add_levels(old.weights[span], levels[span], scale, new.weights[span])
    return new


def _dense_parts(manifest: Manifest, patch: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return views of a dense patch's buffers, scales and levels."""
    ends = 8 * manifest.buffer_count, -bits // 8 * manifest.weight_count
    buffers, scales, levels = np.split(patch[_FORM_BYTES:], ends)
    return buffers.view("<f8"), scales.view("<f4"), levels.view(f"<i{bits // 8}")


@np.errstate(all="ignore")
def _add_levels(old: Singles, levels: Array, scale: np.float32, out: Singles) -> None:
    out[:] = levels
    out *= scale
    out += old


def _apply_deflated(old: FlatModel, stream: bytes) -> FlatModel:
    new = FlatModel(old.manifest)
    reader = ArrayReader.inflating(stream, 8 * len(old.data))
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
