"""Adding up rows' vectors, so that no unit moves a segment by more than its sensitivity.

This is what record and person privacy rest on for every query with a `per_row` function. A
function that breaks its declared bound loses accuracy here, and never privacy.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices, without_tiny
from blindsum_common.privacy.query import Block, Outer, Segment

# The vectors of the examples at these indices.
Vectors: TypeAlias = Callable[[Indices], Sequence[Block]]

# Far more than the rounding of a float64 norm, even over the largest model.
_MARGIN = 1 - 1e-6
# How many values to hold at once, and the most rows.
_HELD_VALUES, _MOST_ROWS = 2**21, 4096


def row_width(blocks: Sequence[Block]) -> int:
    """How many values each row takes in memory."""
    return sum(
        it.left.shape[1] + it.right.shape[1] if isinstance(it, Outer) else it.shape[1]
        for it in blocks
    )


def plain_sum(vectors: Vectors, examples: Indices, length: int, width: int) -> Floats:
    """The sum of some examples' vectors, with nothing clipped or left out."""
    total, size = np.zeros(length), _rows_at_once(width)
    for start in range(0, len(examples), size):
        chunk = examples[start : start + size]
        total += np.concatenate([_sum(it, np.ones(len(chunk))) for it in vectors(chunk)])
    return total


def clipped_sum(
    vectors: Vectors, units: Units, segments: Sequence[Segment], width: int, *, mean: bool
) -> Floats:
    """Add each unit's sum or mean of rows, clipped. A segment that is not finite adds nothing."""
    total = np.zeros(sum(segment.length for segment in segments))
    if len(units.examples) > len(units):  # A person's vector is written out whole.
        width = max(width, len(total) * len(units) // len(units.examples))
    for chunk in units.chunks(_rows_at_once(width)):
        blocks = [_of_units(block, chunk, mean) for block in vectors(chunk.examples)]
        sums = []
        for segment, own in _by_segment(segments, blocks):
            norms = np.sqrt(np.sum([_squared_norms(block) for block in own], axis=0))
            limit, usable = segment.l2_sensitivity * _MARGIN, np.isfinite(norms)
            scales = np.where(usable, limit / np.maximum(norms, limit), 0.0)
            sums += [_sum(_only(block, usable), scales) for block in own]
        total += np.concatenate(sums)
    return total


def _rows_at_once(width: int) -> int:
    return min(max(_HELD_VALUES // width, 1), _MOST_ROWS)


def _of_units(block: Block, units: Units, mean: bool) -> Block:
    """From a vector for each example to one for each unit. Padding has a weight of zero."""
    weights = np.ones(len(units.examples)) if units.weights is None else units.weights
    if mean:
        totals = np.add.reduceat(weights, units.starts[:-1])
        weights = weights / np.repeat(np.maximum(totals, 1), units.sizes)
    block = _only(block, weights > 0)
    if not isinstance(block, Outer):
        rows = without_tiny(block) * weights[:, None]
        return rows if len(rows) == len(units) else np.add.reduceat(rows, units.starts[:-1])
    left, right = without_tiny(block.left) * weights[:, None], without_tiny(block.right)
    if len(left) == len(units):
        return Outer(left, right)
    if np.ptp(units.sizes):
        rows = np.einsum("ni,nj->nij", left, right).reshape(len(left), -1)
        return np.add.reduceat(rows, units.starts[:-1])
    left, right = (it.reshape(len(units), -1, it.shape[1]) for it in (left, right))
    return (left.transpose(0, 2, 1) @ right).reshape(len(units), -1)


def _by_segment(
    segments: Sequence[Segment], blocks: Sequence[Block]
) -> Iterator[tuple[Segment, list[Block]]]:
    rest = list(blocks)
    for segment in segments:
        own: list[Block] = []
        while rest and sum(map(_length, own)) < segment.length:
            own.append(rest.pop(0))
        if sum(map(_length, own)) != segment.length:
            raise ValueError(f"the rows' vectors do not fit the segment {segment.name!r}")
        yield segment, own
    if rest:
        raise ValueError("the rows' vectors are longer than the query's segments")


def _length(block: Block) -> int:
    length: int = (
        block.left.shape[1] * block.right.shape[1] if isinstance(block, Outer) else block.shape[1]
    )
    return length


def _only(block: Block, wanted: np.typing.NDArray[np.bool_]) -> Block:
    """Set the other rows to zero, in the same time however many they are."""
    if isinstance(block, Outer):
        return Outer(*(np.where(wanted[:, None], factor, 0.0) for factor in block))
    return np.where(wanted[:, None], block, 0.0)


def _squared_norms(block: Block) -> Floats:
    factors = block if isinstance(block, Outer) else [block]
    squares: Floats = np.prod([np.einsum("ni,ni->n", it, it) for it in factors], axis=0)
    return squares


def _sum(block: Block, scales: Floats) -> Floats:
    if isinstance(block, Outer):
        return (without_tiny(block.left * scales[:, None]).T @ block.right).ravel()
    return without_tiny(scales) @ block
