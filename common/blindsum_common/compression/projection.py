"""Projections that the coordinator picks and every site applies: a support, or low-rank factors.

Whatever bytes it is made from, a projection is linear and has norm at most 1. So it never adds to
what one unit can change, and the noise that follows it is enough.
"""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.compression.streams import ArrayReader, deflate
from blindsum_common.errors import ProtocolError
from blindsum_common.model.manifest import Manifest


class Projection(Protocol):
    """A linear map from a model's weights to fewer values."""

    def compress(self, weights: Floats) -> Floats: ...
    def expand(self, compressed: Floats) -> Floats:
        """The transpose of `compress`."""


class Support:
    """Some of the coordinates. They travel as a bitmap, which cannot name one twice."""

    def __init__(self, data: Array, count: int, wanted: int) -> None:
        reader = ArrayReader.inflating(data.tobytes(), count // 8 + 1)
        self.chosen = reader.bits(count)
        reader.finish()
        if np.count_nonzero(self.chosen) != wanted:
            raise ProtocolError("the support does not have the job's size")

    @staticmethod
    def write(chosen: Array) -> Array:
        return np.frombuffer(deflate([np.packbits(chosen)]), np.uint8)

    def compress(self, weights: Floats) -> Floats:
        return weights[self.chosen]

    def expand(self, compressed: Floats) -> Floats:
        weights = np.zeros(len(self.chosen))
        weights[self.chosen] = compressed
        return weights


class Factors:
    """PowerSGD (Vogels et al. 2019), with one factor a round.

    Each matrix, transposed in even rounds, is multiplied by a basis that the reader
    orthonormalises for itself. Other tensors pass whole.
    """

    def __init__(self, data: Array, manifest: Manifest, rank: int, round: int) -> None:
        self._manifest, self._rank, self._round = manifest, rank, round
        self._bases: dict[str, Floats] = {}
        reader = ArrayReader(data.tobytes())
        for name, _, shape in matrices(manifest, rank):
            if shape:
                given = reader.take("<f2", rank * sides(shape, round)[1])
                if not np.isfinite(given).all():
                    raise ProtocolError("a factor is not finite")
                self._bases[name] = orthonormal(given.reshape(-1, rank))
        reader.finish()

    def compress(self, weights: Floats) -> Floats:
        return np.concatenate(
            [
                (self._turned(weights[span], shape) @ self._bases[name]).ravel()
                if shape
                else weights[span]
                for name, span, shape in matrices(self._manifest, self._rank)
            ]
        )

    def expand(self, compressed: Floats) -> Floats:
        weights, parts = np.empty(self._manifest.weight_count), self.split(compressed)
        for name, span, shape in matrices(self._manifest, self._rank):
            if shape:
                self._turned(weights[span], shape)[:] = parts[name] @ self._bases[name].T
            else:
                weights[span] = parts[name]
        return weights

    def split(self, compressed: Floats) -> dict[str, Floats]:
        """Each matrix's factor, and each other tensor, by name."""
        parts = {}
        for name, span, shape in matrices(self._manifest, self._rank):
            form = (
                (sides(shape, self._round)[0], self._rank) if shape else (span.stop - span.start,)
            )
            part, compressed = np.split(compressed, [math.prod(form)])
            parts[name] = part.reshape(form)
        return parts

    def _turned(self, values: Floats, shape: tuple[int, int]) -> Floats:
        return values.reshape(shape) if self._round % 2 else values.reshape(shape).T


def matrices(manifest: Manifest, rank: int) -> Iterator[tuple[str, slice, tuple[int, int] | None]]:
    """Each weight tensor, with its shape as a matrix if that can have more than this rank."""
    for info, span in manifest.spans("weight"):
        shape = math.prod(info.shape[:1]), math.prod(info.shape[1:])
        yield info.name, span, shape if min(shape) > rank else None


def sides(shape: tuple[int, int], round: int) -> tuple[int, int]:
    """The length of the factor that sites send in a round, and of the basis that they are given."""
    return shape if round % 2 else (shape[1], shape[0])


def orthonormal(columns: Array) -> Floats:
    """Householder's method gives orthonormal columns even if the given ones are dependent."""
    basis, triangle = np.linalg.qr(columns.astype(np.float64))
    signed: Floats = basis * np.where(np.diag(triangle) < 0, -1.0, 1.0)
    return signed
