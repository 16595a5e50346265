"""The singular vectors that spectral norm keeps, computed from the weight alone."""

import numpy as np

from blindsum_common.arrays import Array, Floats

# Up to this many rows or columns the answer is exact. Beyond it, a power iteration is cheaper.
_EXACT_SIDE = 256
_MOST_ITERATIONS, _SETTLED = 300, 1e-6


def singular_vectors(weight: Array, dim: int) -> tuple[Floats, Floats]:
    """The leading left and right vectors of the matrix whose rows run along `dim`."""
    matrix = np.moveaxis(np.nan_to_num(weight.astype(np.float64), posinf=0, neginf=0), dim, 0)
    matrix = matrix.reshape(len(matrix), -1)
    matrix = matrix / (np.abs(matrix).max() or 1)
    if matrix.shape[0] > matrix.shape[1]:
        right, left = _leading(matrix.T)
        return left, right
    return _leading(matrix)


def _leading(wide: Floats) -> tuple[Floats, Floats]:
    if len(wide) <= _EXACT_SIDE:
        left = np.linalg.eigh(wide @ wide.T)[1][:, -1]
        return left, _unit(left @ wide)
    left, value = _unit(np.random.default_rng(0).standard_normal(len(wide))), 0.0
    for _ in range(_MOST_ITERATIONS):
        image = wide @ _unit(left @ wide)
        left, before, value = _unit(image), value, float(np.linalg.norm(image))
        if value - before <= _SETTLED * value:
            break
    return left, _unit(left @ wide)


def _unit(vector: Floats) -> Floats:
    return vector / (np.linalg.norm(vector) or 1)
