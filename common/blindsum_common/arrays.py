"""Names for NumPy's array types, and passes over vectors too large for the cache."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
Singles: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]

# This many float64 values, and a few temporaries of that size, stay in the cache.
STRIDE = 2**16


def strides(stop: int, start: int = 0, size: int = STRIDE) -> Iterator[slice]:
    """Cut the range from `start` to `stop` into consecutive slices of at most `size`."""
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))


def squared_norm(values: Floats) -> float:
    """Return the squared L2 norm. This avoids BLAS, whose idle threads would spin."""
    return float(np.einsum("i,i", values, values))


def all_finite(values: Floats) -> bool:
    """Whether no value is NaN or infinite.

    It takes one pass and no temporary array, unless the squared norm is itself not finite.
    """
    return math.isfinite(squared_norm(values)) or bool(np.isfinite(values).all())


def without_tiny(values: Floats) -> Floats:
    """Replace values below 1e-60 by zero, so that no product of a few is subnormal.

    Arithmetic on subnormal numbers is many times slower, and a model's weights can be chosen so
    that only one row gives any.
    """
    return np.where(np.abs(values) < 1e-60, 0.0, values)
