"""Gaussian noise that can be drawn while a site waits, and is handed out once."""

import threading

import numpy as np

from blindsum_common.arrays import Floats, strides
from blindsum_common.privacy.randomness import secret_generator

_MOST_AHEAD = 2**24


class NoiseStock:
    """Standard normal values. They depend on nothing, so when they were drawn does not matter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._generator = secret_generator()
        self._stock: Floats = np.empty(0)
        self._count = 0  # The first so many of the stock are unused.
        self._taken = False

    def draw_ahead(self, count: int) -> None:
        """Stock up for a vector this long. It stops as soon as anything is taken."""
        with self._lock:
            self._taken, self._generator = False, secret_generator()
            if len(self._stock) < (count := min(count, _MOST_AHEAD)):
                self._stock, self._count = np.empty(count), 0
        while True:
            with self._lock:
                if self._taken or not (piece := next(strides(count, self._count), None)):
                    return
                self._generator.standard_normal(out=self._stock[piece])
                self._count = piece.stop

    def take(self, count: int, deviation: float) -> Floats:
        self._taken = True
        with self._lock:
            if count > self._count:
                return self._generator.normal(0.0, deviation, count)
            self._count -= count
            return self._stock[self._count : self._count + count] * deviation
