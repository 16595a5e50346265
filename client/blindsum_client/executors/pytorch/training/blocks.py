"""Some examples' gradients for one part of a model, written out or kept as factors.

Clipping needs only each example's norm and a weighted sum, and factors give both (ghost clipping).
Every tensor here has one entry for each example along its first dimension, and norms and sums
are in float64.

Where a gradient is a sum that can cancel, rounding may decide its norm. Such a block is therefore
built from a whole batch, empty slots included, and its examples are selected afterwards.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

# A norm from Gram matrices is rounded by a share of the squared sum of its terms' norms, however
# they cancel. This share is added to it, and is far more than rounding can take away. It also keeps
# the clipped terms within a thousand times the bound, so that their weighted sum stays precise.
_CANCELLATION = 1e-6
# This is added to a factor's squared norm, which may underflow although the other factor is huge.
_UNDERFLOW = 1e-300


class Block(Protocol):
    """Consecutive values of the flat gradient, for each of some examples."""

    @property
    def width(self) -> int:
        """How many values of the flat gradient this stands for."""

    @property
    def squared_norms(self) -> Tensor:
        """Each example's squared L2 norm. It is never understated by more than rounding."""

    def select(self, examples: Tensor) -> Self:
        """Return the block of the examples at these positions."""

    def add(self, total: Tensor, scales: Tensor) -> None:
        """Add each example's values, times its scale, to a flat vector of this block's width."""


@dataclass(frozen=True)
class Dense:
    """Values that are written out, as a float64 row for each example."""

    rows: Tensor

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def squared_norms(self) -> Tensor:
        return _squared_lengths(self.rows)

    def select(self, examples: Tensor) -> Self:
        return replace(self, rows=self.rows.index_select(0, examples))

    def add(self, total: Tensor, scales: Tensor) -> None:
        total.addmv_(self.rows.T, scales)


@dataclass(frozen=True)
class Kernels:
    """The gradient of a convolution, written out with its input channels last."""

    values: Tensor  # By example, output channel, each dimension of the kernel, and input channel.

    @classmethod
    def of(cls, outputs: Tensor, inputs: Tensor) -> Self:
        """Multiply out factors like those of `OuterProducts`, in the weight's own precision."""
        products = outputs.mT @ inputs.flatten(2).to(outputs.dtype)
        return cls(products.unflatten(2, inputs.shape[2:]))

    @property
    def width(self) -> int:
        return math.prod(self.values.shape[1:])

    @property
    def squared_norms(self) -> Tensor:
        return _squared_lengths(self.values.double().flatten(1))

    def select(self, examples: Tensor) -> Self:
        return replace(self, values=self.values.index_select(0, examples).double())

    def add(self, total: Tensor, scales: Tensor) -> None:
        summed = self.values.double().flatten(1).T @ scales
        _add_kernel(total, summed.view(self.values.shape[1:]))


@dataclass(frozen=True)
class OuterProducts:
    """The gradient of a linear or convolutional layer: a sum of outer products over positions.

    Its squared norm is the inner product of the two factors' Gram matrices (Li et al. 2022).
    """

    outputs: Tensor  # The gradient of the output, by example, position and output channel.
    inputs: Tensor  # By example, position, each dimension of the kernel, and input channel.
    squared_norms: Tensor

    @classmethod
    def of(cls, outputs: Tensor, inputs: Tensor) -> Self:
        outputs, inputs = outputs.double(), inputs.double()
        left, right = outputs, inputs.flatten(2)
        squares = (_squared_lengths(left) + _UNDERFLOW) * (_squared_lengths(right) + _UNDERFLOW)
        if squares.shape[1] == 1:
            return cls(outputs, inputs, squares[:, 0])
        found = ((left @ left.mT) * (right @ right.mT)).sum(dim=(1, 2))
        return cls(outputs, inputs, found + _CANCELLATION * squares.sqrt().sum(dim=1).square())

    @property
    def width(self) -> int:
        return self.outputs.shape[2] * math.prod(self.inputs.shape[2:])

    def select(self, examples: Tensor) -> Self:
        parts = self.outputs, self.inputs, self.squared_norms
        return type(self)(*(part.index_select(0, examples) for part in parts))

    def add(self, total: Tensor, scales: Tensor) -> None:
        left = (self.outputs * scales[:, None, None]).flatten(0, 1).T
        right = self.inputs.flatten(2).flatten(0, 1)
        if self.inputs.dim() == 3:
            total.view(len(left), -1).addmm_(left, right)
        else:
            _add_kernel(total, (left @ right).unflatten(1, self.inputs.shape[2:]))


@dataclass(frozen=True)
class TableRows:
    """The gradient of an embedding: the few rows of its table that an example looks up."""

    indices: Tensor  # By example and position.
    vectors: Tensor  # Only an index's first position holds its row, and the others hold zeros.
    table_rows: int

    @classmethod
    def of(cls, indices: Tensor, vectors: Tensor, table_rows: int) -> Self:
        """Add up each example's vectors of one index, so that the norm is of what is summed."""
        ordered, positions = indices.sort(dim=1, stable=True)
        firsts = positions.gather(1, torch.searchsorted(ordered, indices))
        merged = torch.zeros_like(vectors, dtype=torch.float64)
        merged.scatter_add_(1, firsts[:, :, None].expand_as(vectors), vectors.double())
        return cls(indices, merged, table_rows)

    @property
    def width(self) -> int:
        return self.table_rows * self.vectors.shape[2]

    @property
    def squared_norms(self) -> Tensor:
        return _squared_lengths(self.vectors.flatten(1))

    def select(self, examples: Tensor) -> Self:
        indices, vectors = (it.index_select(0, examples) for it in (self.indices, self.vectors))
        return replace(self, indices=indices, vectors=vectors)

    def add(self, total: Tensor, scales: Tensor) -> None:
        scaled = self.vectors * scales[:, None, None]
        total.view(self.table_rows, -1).index_add_(0, self.indices.flatten(), scaled.flatten(0, 1))


def _add_kernel(total: Tensor, kernel: Tensor) -> None:
    """Add a kernel that has its input channels last to a flat weight, which has them second."""
    in_order = kernel.movedim(-1, 1)
    total.view(in_order.shape).add_(in_order)


def _squared_lengths(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1)
    return lengths.square()
