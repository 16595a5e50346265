"""Ghost clipping: which layers' gradients are kept as two factors, and how those are captured.

For one example, the gradient of a linear, convolutional or embedding layer's weight follows from
the layer's input and the gradient of its output. These are often far smaller than the weight. The
choice is made for each layer from shapes alone, so neither weights nor values have a say in it.

A small convolution's factors are captured too, but then multiplied out. That is faster than the
convolution with a group for each example by which `vmap` would find its gradients.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from blindsum_client.executors.pytorch.training.blocks import (
    Block,
    Kernels,
    OuterProducts,
    TableRows,
)
from blindsum_common.errors import InputError

Convolution: TypeAlias = nn.Conv1d | nn.Conv2d | nn.Conv3d
Layer: TypeAlias = nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d
Hook: TypeAlias = Callable[[str, Tensor, Tensor], Tensor]

# The gradient of a smaller layer is as fast to compute in full.
_LEAST_WEIGHTS = 1024
# Outer products are summed in float64, which beyond this many costs more than writing them out.
_MOST_POSITIONS = 32
# Factors take more work for each value, and only break even at half the size of the gradient.
_LEAST_SAVING = 4
# The most multiplications for one example in a small convolution.
_SMALL_CONVOLUTION = 2**20


@dataclass(frozen=True)
class Ghost:
    """A layer, with the shapes of its input and output for one example."""

    layer: Layer
    input_shape: torch.Size
    output_shape: torch.Size

    @property
    def positions(self) -> int:
        """How many vectors the layer puts out: one for each token, pixel or other place."""
        channels = self.layer.weight.shape[1 if isinstance(self.layer, nn.Embedding) else 0]
        return self.output_shape.numel() // channels

    @property
    def size(self) -> int:
        """How many values the two factors hold."""
        rows, *columns = self.layer.weight.shape
        if isinstance(self.layer, nn.Embedding):
            return self.output_shape.numel()
        return self.positions * (rows + math.prod(columns))

    @property
    def is_cheaper(self) -> bool:
        """Whether the factors cost less than the gradient in full."""
        if self.layer.weight.numel() < _LEAST_WEIGHTS:
            return False
        if self.positions > _MOST_POSITIONS and not isinstance(self.layer, nn.Embedding):
            return False
        return 0 < _LEAST_SAVING * self.size <= self.layer.weight.numel()

    @property
    def is_small_convolution(self) -> bool:
        work = self.positions * self.layer.weight.numel()
        return isinstance(self.layer, Convolution) and 0 < work <= _SMALL_CONVOLUTION

    @property
    def values_held(self) -> int:
        """How many values are kept for each example, from its backward pass until the sum."""
        return self.size if self.is_cheaper else self.layer.weight.numel()

    def block(self, inputs: Tensor, outputs: Tensor, taken: Tensor) -> Block:
        """Return the weight's gradients for the slots that are taken.

        `inputs` are those of a whole batch, and `outputs` are the gradients of its outputs.
        """
        if self.positions == 1:  # Nothing can cancel, so the empty slots need not be kept.
            return self._block(inputs.index_select(0, taken), outputs.index_select(0, taken))
        return self._block(inputs, outputs).select(taken)

    def _block(self, inputs: Tensor, outputs: Tensor) -> Block:
        layer, shape = self.layer, (len(inputs), self.positions, -1)
        if isinstance(layer, nn.Linear):
            return OuterProducts.of(outputs.reshape(shape), inputs.reshape(shape))
        if isinstance(layer, nn.Embedding):
            indices, vectors = inputs.reshape(shape[:2]).long().contiguous(), outputs.reshape(shape)
            if layer.padding_idx is not None:
                padded = indices == layer.padding_idx % len(layer.weight)
                vectors = vectors.masked_fill(padded[:, :, None], 0)
            return TableRows.of(indices, vectors, len(layer.weight))
        _, depth, *kernel = layer.weight.shape
        channels = -1 - len(kernel)
        patches = _patches(layer, inputs.reshape(-1, *inputs.shape[channels:]))
        return (OuterProducts if self.is_cheaper else Kernels).of(
            outputs.movedim(channels, -1).reshape(shape),
            patches.reshape(*shape[:2], *kernel, depth),
        )


def _patches(layer: Convolution, images: Tensor) -> Tensor:
    """Return what the kernel sees, by image, place, place in the kernel, and channel.

    Long runs of memory are several times faster to copy. So the channels go last, and the windows
    are cut along one dimension at a time, each from a copy in which it is a single run.
    """
    kernel = layer.weight.shape[2:]
    strides, dilations = _by_dimension(layer, layer.stride), _by_dimension(layer, layer.dilation)
    patches, last = _padded(layer, images).movedim(1, -1), len(kernel)
    geometry = [*zip(kernel, strides, dilations, strict=True)]
    for size, stride, dilation in reversed(geometry):
        windows = patches.contiguous().unfold(last, dilation * (size - 1) + 1, stride)
        patches = windows[..., ::dilation].movedim(-1, last + 1).movedim(last, 1)
    return patches


def _padded(layer: Convolution, images: Tensor) -> Tensor:
    """Pad as the layer's `forward` does, from the same attributes, since a task may edit them."""
    if layer.padding_mode != "zeros":
        return functional.pad(images, layer._reversed_padding_repeated_twice, layer.padding_mode)
    if layer.padding == "same":
        sizes = zip(layer.weight.shape[2:], _by_dimension(layer, layer.dilation), strict=True)
        totals = [dilation * (size - 1) for size, dilation in sizes]
    else:
        given = 0 if layer.padding == "valid" else layer.padding
        totals = [2 * each for each in _by_dimension(layer, given)]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    return functional.pad(images, sides)


def _by_dimension(layer: Convolution, setting: Any) -> list[int]:
    return [*map(int, np.broadcast_to(setting, layer.weight.dim() - 2))]


def choose(
    model: nn.Module, trainable: Mapping[str, Tensor], loss: Callable[[dict[str, Tensor]], Tensor]
) -> dict[str, Ghost]:
    """Return the layers whose factors are worth capturing, by their weight's name.

    Such a layer is called once, and its weight reaches the loss in no other way. `loss` runs the
    model on one blank example, with the weights that it is given.
    """
    names = {tensor: name for name, tensor in trainable.items()}
    plain: list[Any] = [layer for layer in model.modules() if _is_plain(layer)]
    layers: dict[str, Layer] = {names[it.weight]: it for it in plain if it.weight in names}
    if not layers:
        return {}
    calls: dict[str, list[Ghost]] = {name: [] for name in layers}

    def cut_off_weight(name: str, given: Tensor, output: Tensor) -> Tensor:
        calls[name].append(Ghost(layers[name], given.shape, output.shape))
        return output.detach() + 0 * given.sum()

    weights = {name: torch.zeros_like(it.weight, requires_grad=True) for name, it in layers.items()}
    with _hooked(layers, cut_off_weight):
        found = loss(weights)
    others: Any = [None] * len(weights)
    if found.requires_grad:
        others = torch.autograd.grad(found, [*weights.values()], allow_unused=True)
    unshared = [name for name, other in zip(weights, others, strict=True) if other is None]
    once = {name: calls[name][0] for name in unshared if len(calls[name]) == 1}
    return {
        name: ghost
        for name, ghost in once.items()
        if ghost.is_cheaper or ghost.is_small_convolution
    }


def _is_plain(layer: Any) -> bool:
    """Whether a layer is one of torch's own, with no option that changes its weight's gradient."""
    if type(layer) not in get_args(Layer) or "forward" in vars(layer):
        return False
    return getattr(layer, "groups", 1) == 1 and not getattr(layer, "scale_grad_by_freq", False)


@contextlib.contextmanager
def tapped(ghosts: Mapping[str, Ghost], zeros: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Record each layer's input, one factor of its gradient, in the dictionary yielded.

    `zeros` are added to the layers' outputs, so that their gradient is the other factor.
    """
    inputs: dict[str, Tensor] = {}

    def tap(name: str, given: Tensor, output: Tensor) -> Tensor:
        if name in inputs or given.shape != ghosts[name].input_shape:
            raise InputError(f"The layer of {name} is not used in the same way each time.")
        inputs[name] = given.detach().clone()
        return output + zeros[name].to(output.dtype)

    with _hooked({name: ghost.layer for name, ghost in ghosts.items()}, tap):
        yield inputs
    for name in ghosts.keys() - inputs.keys():
        inputs[name] = zeros[name].new_zeros(ghosts[name].input_shape)


@contextlib.contextmanager
def _hooked(layers: Mapping[str, Layer], hook: Hook) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():

            def after(_: Any, given: Any, named: Any, output: Tensor, name: str = name) -> Tensor:
                return hook(name, given[0] if given else named["input"], output)

            stack.enter_context(layer.register_forward_hook(after, prepend=True, with_kwargs=True))
        yield
