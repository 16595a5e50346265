"""The sum on which record and person privacy rest: no unit moves it by more than the bound."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from blindsum.arrays import Indices
from blindsum_client.training.units import Units

# Far more than the rounding of a float64 norm, even over the largest model.
_MARGIN = 1 - 1e-6


@dataclass(frozen=True)
class RowSource:
    """Gives a fresh float64 matrix, with a row for each example that depends on it alone."""

    rows: Callable[[Indices], torch.Tensor]
    width: int
    chunk: int  # The most examples to ask for at once.
    device: torch.device

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros((*shape, self.width), dtype=torch.float64, device=self.device)


def clipped_sum(source: RowSource, units: Units, bound: float, *, mean: bool) -> torch.Tensor:
    """Add each unit's sum or mean of rows, clipped. A unit that is not finite adds nothing."""
    total = source.zeros()
    for chunk in units.chunks(source.chunk):
        vectors = _unit_vectors(source, chunk, mean)
        norms = torch.linalg.vector_norm(vectors, dim=1)
        usable = norms.isfinite()
        if not usable.all():
            vectors, norms = vectors[usable], norms[usable]
        limit = bound * _MARGIN
        total += torch.where(norms > limit, limit / norms, 1.0) @ vectors
    return total


def _unit_vectors(source: RowSource, units: Units, mean: bool) -> torch.Tensor:
    if len(units.examples) == len(units):
        return source.rows(units.examples)
    sizes = torch.from_numpy(units.sizes).to(source.device)
    owners = torch.repeat_interleave(sizes)
    vectors = source.zeros(len(units))
    for start in range(0, len(owners), source.chunk):
        part = slice(start, start + source.chunk)
        vectors.index_add_(0, owners[part], source.rows(units.examples[part]))
    return vectors / sizes[:, None] if mean else vectors
