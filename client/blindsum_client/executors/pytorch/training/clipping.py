"""The sum on which record and person privacy rest: no unit moves it by more than the bound."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from blindsum_client.executors.pytorch.training.ghost import Packing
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
    packing: Packing | None = None  # Only where each unit is one example.


@dataclass(frozen=True)
class RowSource:
    """Gives each example one row, which depends on it alone, in pieces and in any order."""

    rows: Callable[[Indices], Iterator[Piece]]
    width: int
    device: torch.device
    # A faster way that is right only for the examples of padded units, if there is one.
    padded_rows: Callable[[Indices], Iterator[Piece]] | None = None

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros((*shape, self.width), dtype=torch.float64, device=self.device)


def clipped_sum(source: RowSource, units: Units, bound: float, *, mean: bool) -> torch.Tensor:
    """Add each unit's sum or mean of rows, clipped. A unit that is not finite adds nothing."""
    total, whole = source.zeros(), Packing(((source.width,),))
    for vectors, packing in _unit_vectors(source, units, mean):
        norms = (packing or whole).norms(vectors)
        usable = norms.isfinite()
        # Padded work takes the same steps whether or not any unit is spoilt.
        if units.weights is not None or not usable.all():
            vectors = vectors.nan_to_num_(0.0, 0.0, 0.0)
        limit = bound * _MARGIN
        scales = torch.where(usable, torch.where(norms > limit, limit / norms, 1.0), 0.0)
        (packing or whole).add(total, scales, vectors)
    return total


def _unit_vectors(
    source: RowSource, units: Units, mean: bool
) -> Iterator[tuple[torch.Tensor, Packing | None]]:
    if len(units.examples) == len(units):
        yield from (piece[1:] for piece in _weighted_rows(source, units, mean))
        return
    for chunk in units.chunks(max(_HELD_VALUES // source.width, 1)):
        sizes = torch.from_numpy(chunk.sizes).to(source.device)
        owners = torch.repeat_interleave(sizes)
        vectors = source.zeros(len(chunk))
        for places, rows, _ in _weighted_rows(source, chunk, mean):
            vectors.index_add_(0, owners[places], rows)
        yield vectors / sizes[:, None] if mean and chunk.weights is None else vectors, None


def _weighted_rows(source: RowSource, units: Units, mean: bool) -> Iterator[Piece]:
    """Rows of padded units are scaled, so that each unit's add up to its sum or its mean."""
    if (weights := units.weights) is None:
        yield from source.rows(units.examples)
        return
    if mean:
        totals = np.add.reduceat(weights, units.starts[:-1])
        weights = weights / np.repeat(np.maximum(totals, 1), units.sizes)
    for places, rows, packing in (source.padded_rows or source.rows)(units.examples):
        rows *= torch.from_numpy(weights[places, None]).to(source.device)
        yield Piece(places, rows, packing)
