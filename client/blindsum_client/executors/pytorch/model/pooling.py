"""Making max pooling fast, and telling the settings under which it is unsafe.

Pooling can take a quarter of a small convolutional network's time. Torch's CPU kernel vectorises
only with the channels last in memory. In that layout it is about three times as fast, with both
copies, and gives the same values.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

# With fewer channels there is too little to vectorise.
_FEWEST_CHANNELS = 8


def may_miss_the_input(padding: Any, dilation: Any) -> bool:
    """Whether a window could lie wholly in the padding.

    Torch then gives it an index outside the input, so its gradient goes to another example.
    """
    return bool(((np.array(padding) > 0) & (np.array(dilation) > 1)).any())


@contextlib.contextmanager
def fast_max_pooling(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this context, give each `MaxPool2d` its input with the channels last."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules() if device.type == "cpu" else ():
            if type(layer) is nn.MaxPool2d and not layer.return_indices:
                stack.enter_context(layer.register_forward_pre_hook(_channels_last))
                stack.enter_context(layer.register_forward_hook(_channels_first, prepend=True))
        yield


def _channels_last(_: nn.Module, given: tuple[Any, ...]) -> torch.Tensor | None:
    if not given or given[0].dim() != 4 or given[0].shape[1] < _FEWEST_CHANNELS:
        return None
    # `vmap` does not take `memory_format`.
    images: torch.Tensor = given[0].movedim(1, -1).contiguous().movedim(-1, 1)
    return images


def _channels_first(_: nn.Module, given: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
    """Return to the usual layout, since the task may take a `view` of the output."""
    return output.contiguous()
