"""Gaussian noise that can be drawn while a site waits, and is handed out once."""

import threading

import numpy as np

from blindsum_common.arrays import Floats, strides
from blindsum_common.privacy.gaussian import GaussianSource

_MOST_AHEAD = 2**24


class NoiseBuffer:
    """A buffer of standard normal values, drawn ahead of need and each used only once.

    They depend on no data, so when they were drawn does not matter to privacy.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source = GaussianSource()
        self._stock: Floats = np.empty(0)
        self._count = 0  # How many values at the start of the buffer are drawn and unused.
        self._taken = False

    def draw_ahead(self, count: int) -> None:
        """Fill the buffer for a vector of `count` values, stopping early if `take` is called."""
        with self._lock:
            self._taken = False
            self._source = GaussianSource()
            count = min(count, _MOST_AHEAD)
            if len(self._stock) < count:
                self._stock = np.empty(count)
                self._count = 0
        while True:
            with self._lock:
                if self._taken or not (piece := next(strides(count, self._count), None)):
                    return
                self._source.fill(self._stock[piece])
                self._count = piece.stop

    def take(self, count: int, deviation: float) -> Floats:
        """Return Gaussian noise with this standard deviation, from the buffer if it has enough."""
        self._taken = True
        with self._lock:
            if count > self._count:
                self._source.fill(values := np.empty(count))
                return np.multiply(values, deviation, out=values)
            self._count -= count
            return self._stock[self._count : self._count + count] * deviation
