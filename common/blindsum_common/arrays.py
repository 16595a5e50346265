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
# BLAS takes one thread for a product this short. Others would spin afterwards.
_DOT_LENGTH = 2**13


def strides(stop: int, start: int = 0, size: int = STRIDE) -> Iterator[slice]:
    """Cut the range from `start` to `stop` into consecutive slices of at most `size`."""
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))


def squared_norm(values: Floats) -> float:
    """Return the squared L2 norm, which is not finite if a value is not or a square overflows."""
    whole = len(values) - len(values) % _DOT_LENGTH
    rows, rest = values[:whole].reshape(-1, _DOT_LENGTH), values[whole:]
    with np.errstate(all="ignore"):
        return float(np.vecdot(rows, rows).sum() + np.dot(rest, rest))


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
