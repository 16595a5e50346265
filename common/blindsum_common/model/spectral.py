"""The singular vectors that spectral norm keeps, computed from the weight alone."""

import numpy as np

from blindsum_common.arrays import Array, Floats

# Up to this many rows or columns the answer is exact. Beyond it, a power iteration is cheaper.
_EXACT_SIDE = 256
_MOST_ITERATIONS = 300
_TOLERANCE = 1e-6


def singular_vectors(weight: Array, dim: int) -> tuple[Floats, Floats]:
    """Return the leading left and right singular vectors of a weight with rows along `dim`."""
    matrix = np.moveaxis(np.nan_to_num(weight.astype(np.float64), posinf=0, neginf=0), dim, 0)
    matrix = matrix.reshape(len(matrix), -1)
    matrix = matrix / (np.abs(matrix).max() or 1)
    if matrix.shape[0] > matrix.shape[1]:
        right, left = _leading(matrix.T)
        return left, right
    return _leading(matrix)


def _leading(wide: Floats) -> tuple[Floats, Floats]:
    """Return the leading singular vectors of a matrix that has no more rows than columns."""
    if len(wide) <= _EXACT_SIDE:
        left = np.linalg.eigh(wide @ wide.T)[1][:, -1]
        return left, _unit(left @ wide)
    left = _unit(np.random.default_rng(0).standard_normal(len(wide)))
    value = 0.0
    for _ in range(_MOST_ITERATIONS):
        image = wide @ _unit(left @ wide)
        left = _unit(image)
        before, value = value, float(np.linalg.norm(image))
        if value - before <= _TOLERANCE * value:
            break
    return left, _unit(left @ wide)


def _unit(vector: Floats) -> Floats:
    return vector / (np.linalg.norm(vector) or 1)
