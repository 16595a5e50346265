"""Adding up examples' vectors in torch, so that no unit moves the sum by more than a bound."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from blindsum_client.executors.pytorch.training.blocks import Block, Dense
from blindsum_client.executors.pytorch.training.slots import UNBOUNDED
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Indices

# Far more than the rounding of a float64 norm, even over the largest model.
_MARGIN = 1 - 1e-6
# How many values of persons' vectors to hold at once.
_HELD_VALUES = 2**23


@dataclass(frozen=True)
class Piece:
    """Places in the list of examples that was asked for, and the blocks of a vector for each."""

    places: Indices
    blocks: Sequence[Block]

    @classmethod
    def of_rows(cls, places: Indices, rows: torch.Tensor) -> Self:
        return cls(places, [Dense(rows)])

    @property
    def rows(self) -> torch.Tensor:
        """The vectors in float64. Only records' gradients are ever kept in another form."""
        (block,) = self.blocks
        if not isinstance(block, Dense):
            raise TypeError("these vectors are not written out")
        return block.rows


@dataclass(frozen=True)
class RowSource:
    """Gives each example one row, which depends on it alone, in pieces and in any order.

    `rows` takes the examples, and the public number of seats among which to place them.
    """

    rows: Callable[[Indices, int], Iterator[Piece]]
    width: int
    device: torch.device

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros((*shape, self.width), dtype=torch.float64, device=self.device)


def clipped_sum(
    source: RowSource, units: Units, bound: float, seats: int, *, mean: bool
) -> torch.Tensor:
    """Add each unit's sum or mean of rows, clipped. A unit that is not finite adds nothing.

    `seats` is a public bound on the number of records. For persons it must be UNBOUNDED.
    """
    total, limit = source.zeros(), bound * _MARGIN
    for blocks in _unit_vectors(source, units, seats, mean):
        norms = torch.stack([block.squared_norms for block in blocks]).sum(dim=0).sqrt()
        scales = torch.where(norms > limit, limit / norms, 1.0)
        usable = norms.isfinite().nonzero()[:, 0]
        if not len(usable):
            continue
        parts = total.split([block.width for block in blocks])
        for block, part in zip(blocks, parts, strict=True):
            finite = block if len(usable) == len(norms) else block.select(usable)
            finite.add(part, scales[usable])
    return total


def _unit_vectors(
    source: RowSource, units: Units, seats: int, mean: bool
) -> Iterator[Sequence[Block]]:
    if len(units.examples) == len(units):
        yield from (piece.blocks for piece in source.rows(units.examples, seats))
        return
    for chunk in units.chunks(max(_HELD_VALUES // source.width, 1)):
        sizes = torch.from_numpy(chunk.sizes).to(source.device)
        owners = torch.repeat_interleave(sizes)
        vectors = source.zeros(len(chunk))
        for piece in source.rows(chunk.examples, UNBOUNDED):
            vectors.index_add_(0, owners[piece.places], piece.rows)
        yield [Dense(vectors / sizes[:, None] if mean else vectors)]
