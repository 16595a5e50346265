"""Ghost clipping: a linear layer's gradient for one example, kept as its two factors.

If a layer's input is one vector, that gradient is the outer product of the gradient of its output
with its input. Its norm is the product of theirs, and a weighted sum of many is one matrix product.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from blindsum_common.errors import InputError

# The gradient of a smaller layer is as fast to compute in full.
_LEAST_WEIGHTS = 4096
Hook = Callable[[str, nn.Linear, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class GradientLayout:
    """The layout of one example's gradient in a row of numbers.

    Each tensor has a block: one width if it is stored in full, or two if as its factors.
    """

    blocks: tuple[tuple[int, ...], ...]

    @property
    def widths(self) -> list[int]:
        return [width for block in self.blocks for width in block]

    def norms(self, rows: Tensor) -> Tensor:
        """Return the L2 norm of the gradient that each row stands for."""
        lengths = (
            torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts]).prod(dim=0)
            for parts in self._split(rows)
        )
        return torch.stack([*lengths]).square().sum(dim=0).sqrt()

    def add(self, total: Tensor, scales: Tensor, rows: Tensor) -> None:
        """Add each row's full gradient, times its scale, to the flat vector `total`."""
        start = 0
        for first, *second in self._split(rows):
            size = first.shape[1] * (second[0].shape[1] if second else 1)
            into = total[start : start + size]
            start += size
            if second:
                into.view(first.shape[1], -1).addmm_(first.T * scales, second[0])
            else:
                into.addmv_(first.T, scales)

    def _split(self, rows: Tensor) -> list[list[Tensor]]:
        columns = iter(rows.split(self.widths, dim=1))
        return [[next(columns) for _ in block] for block in self.blocks]


def large_linear_layers(model: nn.Module, trainable: Mapping[str, Tensor]) -> dict[str, nn.Linear]:
    """Return the plain linear layers large enough for ghost clipping, by their weight's name."""
    names = {tensor: name for name, tensor in trainable.items()}
    return {
        names[layer.weight]: layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and layer.weight in names
        and layer.weight.numel() >= _LEAST_WEIGHTS
    }


def factorable(
    layers: Mapping[str, nn.Linear], loss: Callable[[dict[str, Tensor]], Tensor]
) -> dict[str, nn.Linear]:
    """Return the layers whose gradient for one example is a single outer product.

    Such a layer is called once, on one vector, and its weight reaches the loss in no other way.
    """
    vectors: Counter[str] = Counter()

    def detach_weight(name: str, layer: nn.Linear, given: Tensor, _: Tensor) -> Tensor:
        vectors[name] += 1 if given.numel() == layer.in_features else 2
        return functional.linear(given, layer.weight.detach(), layer.bias)

    weights = {name: torch.zeros_like(it.weight, requires_grad=True) for name, it in layers.items()}
    with _hooked(layers, detach_weight):
        found = loss(weights)
    others: Any = [None] * len(weights)
    if found.requires_grad:
        others = torch.autograd.grad(found, [*weights.values()], allow_unused=True)
    unshared = [name for name, other in zip(weights, others, strict=True) if other is None]
    return {name: layers[name] for name in unshared if vectors[name] == 1}


@contextlib.contextmanager
def tapped(
    layers: Mapping[str, nn.Linear], zeros: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Record each layer's input, one factor of its gradient, in the dictionary yielded.

    `zeros` are added to the layers' outputs, so that their gradient is the other factor.
    """
    inputs: dict[str, Tensor] = {}

    def tap(name: str, layer: nn.Linear, given: Tensor, output: Tensor) -> Tensor:
        if name in inputs:
            raise InputError(f"The layer of {name} is used a varying number of times.")
        inputs[name] = given.detach().reshape(layer.in_features).clone()
        return output + zeros[name].to(output.dtype)

    with _hooked(layers, tap):
        yield inputs
    for name, layer in layers.items():
        inputs.setdefault(name, zeros[name].new_zeros(layer.in_features))


@contextlib.contextmanager
def _hooked(layers: Mapping[str, nn.Linear], hook: Hook) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():

            def after(it: Any, given: Any, named: Any, output: Tensor, name: str = name) -> Tensor:
                return hook(name, it, given[0] if given else named["input"], output)

            stack.enter_context(layer.register_forward_hook(after, prepend=True, with_kwargs=True))
        yield
