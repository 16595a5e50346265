"""Gaussian noise in bulk: Marsaglia and Tsang's ziggurat, on whole arrays of AES-CTR output.

The area under the density is cut into layers of equal area. A value is a uniform point along a
random layer. Nearly all such points lie under the next layer too, and so under the density. The
few others are settled exactly, so the law is that of NumPy's sampler, which is the same method with
fewer layers: 52 bits and a sign for each value. As there, the tail ends only where uniform
float64 values run out, beyond 12 deviations.
"""

import functools
import math
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from blindsum_common.arrays import Floats, Indices, strides
from blindsum_common.privacy.randomness import secret_generator

_LAYER_BITS = 11  # Of each 64-bit word. The other 53 give the point along the layer.
_LAYERS = 2**_LAYER_BITS
_POINT_SCALE = 2.0**-52
# The words and temporaries of so many values stay in the processor's cache.
_BLOCK = 2**14
_ZEROS = memoryview(bytes(8 * _BLOCK))
_FEW = 2**11  # Below this, NumPy's loop over single values is the faster.


class GaussianSource:
    """Draws standard normal values, under keys from the operating system. One thread may use it."""

    def __init__(self) -> None:
        self._generator = secret_generator()
        key = algorithms.AES256(secrets.token_bytes(32))
        self._stream = Cipher(key, modes.CTR(bytes(16))).encryptor()

    def fill(self, out: Floats) -> None:
        """Overwrite a flat array with fresh values."""
        if len(out) < _FEW:
            self._generator.standard_normal(out=out)
            return
        words = np.empty(_BLOCK + 2, np.int64)  # The cipher wants room for one block more.
        places, layers = [], []
        for span in strides(len(out), size=_BLOCK):
            count = span.stop - span.start
            self._stream.update_into(_ZEROS[: 8 * count], words.data.cast("B"))
            unsure, of_layer = candidates(words[:count], out[span])
            places.append(unsure + span.start)
            layers.append(of_layer)
        unsure = np.concatenate(places)
        out[unsure] = settle(out[unsure], np.concatenate(layers), self._generator)


def candidates(words: Indices, out: Floats) -> tuple[Indices, Indices]:
    """Write each random word's point to `out`, and return the places and layers of unsure ones."""
    edges = layer_edges()
    layers = words & (_LAYERS - 1)
    words >>= _LAYER_BITS
    np.multiply(words, _scaled_edges().take(layers, mode="wrap"), out=out)
    unsure = np.flatnonzero(np.abs(out) >= edges[1:].take(layers, mode="wrap"))
    return unsure, layers[unsure]


def settle(points: Floats, layers: Indices, generator: np.random.Generator) -> Floats:
    """Return the values for points that lie beyond the next layer's edge."""
    edges = layer_edges()
    low, high = _density(edges[layers]), _density(edges[layers + 1])
    is_under = low + generator.random(len(points)) * (high - low) < _density(points)
    # A rejected point starts again, which is to draw any other normal value.
    values = np.where(is_under, points, generator.standard_normal(len(points)))
    for place in np.flatnonzero(layers == 0):
        values[place] = math.copysign(_beyond(float(edges[1]), generator), points[place])
    return values


@functools.cache
def layer_edges() -> Floats:
    """Return each layer's half-width, from the base upwards, and then zero.

    The base is a rectangle out to the second edge, with the whole tail beyond. Its own edge is that
    of a rectangle of the same area.
    """
    narrow, wide = 3.0, 6.0
    while narrow < (middle := (narrow + wide) / 2) < wide:
        narrow, wide = (narrow, middle) if _stacked(middle) else (middle, wide)
    return np.array([*_stacked(wide), 0.0])


def _stacked(start: float) -> list[float]:
    """The edges if the tail begins at `start`, or none if the layers would reach above the peak."""
    height = math.exp(-start * start / 2)
    area = start * height + math.sqrt(math.pi / 2) * math.erfc(start / math.sqrt(2))
    edges = [area / height, start]
    while (height := height + area / edges[-1]) < 1:
        if len(edges) == _LAYERS:
            return edges
        edges.append(math.sqrt(-2 * math.log(height)))
    return []


@functools.cache
def _scaled_edges() -> Floats:
    return layer_edges() * _POINT_SCALE


def _density(points: Floats) -> Floats:
    return np.exp(-np.square(points) / 2)


def _beyond(start: float, generator: np.random.Generator) -> float:
    """Draw from the normal tail beyond `start` (Marsaglia 1964)."""
    while True:
        excess = generator.standard_exponential() / start
        if 2 * generator.standard_exponential() > excess * excess:
            return start + excess
