"""Adding up examples' vectors in torch, so that no unit moves the sum by more than a bound."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from blindsum_client.executors.pytorch.training.ghost import GradientLayout
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Indices

# Far more than the rounding of a float64 norm, even over the largest model.
_MARGIN = 1 - 1e-6
# How many values of persons' vectors to hold at once.
_HELD_VALUES = 2**23


class Piece(NamedTuple):
    """Places in the list of examples that was asked for, and a float64 row for each."""

    places: Indices
    rows: torch.Tensor
    packing: GradientLayout | None = None  # Only where each unit is one example.


@dataclass(frozen=True)
class RowSource:
    """Gives each example one row, which depends on it alone, in pieces and in any order."""

    rows: Callable[[Indices], Iterator[Piece]]
    width: int
    device: torch.device

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros((*shape, self.width), dtype=torch.float64, device=self.device)


def clipped_sum(source: RowSource, units: Units, bound: float, *, mean: bool) -> torch.Tensor:
    """Add each unit's sum or mean of rows, clipped. A unit that is not finite adds nothing."""
    total, whole = source.zeros(), GradientLayout(((source.width,),))
    for vectors, packing in _unit_vectors(source, units, mean):
        norms = (packing or whole).norms(vectors)
        usable = norms.isfinite()
        if not usable.all():
            vectors = vectors.nan_to_num_(0.0, 0.0, 0.0)
        limit = bound * _MARGIN
        scales = torch.where(usable, torch.where(norms > limit, limit / norms, 1.0), 0.0)
        (packing or whole).add(total, scales, vectors)
    return total


def _unit_vectors(
    source: RowSource, units: Units, mean: bool
) -> Iterator[tuple[torch.Tensor, GradientLayout | None]]:
    if len(units.examples) == len(units):
        yield from (piece[1:] for piece in source.rows(units.examples))
        return
    for chunk in units.chunks(max(_HELD_VALUES // source.width, 1)):
        sizes = torch.from_numpy(chunk.sizes).to(source.device)
        owners = torch.repeat_interleave(sizes)
        vectors = source.zeros(len(chunk))
        for places, rows, _ in source.rows(chunk.examples):
            vectors.index_add_(0, owners[places], rows)
        yield vectors / sizes[:, None] if mean else vectors, None
