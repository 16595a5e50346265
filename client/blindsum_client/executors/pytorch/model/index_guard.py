"""Checking indices before a kernel sees them.

On a CPU an index out of range raises an error, which costs only the example that brought it. On
CUDA it trips an assertion on the device, after which nothing more can run in the process. One
wrong label would then fail the site, where the coordinator could see it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# These take a tensor, a dimension, and indices along that dimension.
_ALONG_A_DIMENSION = {
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
}
_BY_LIST_OF_INDICES = {"index", "index_put", "_index_put_impl", "_unsafe_index"}
_EMBEDDINGS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}
_CLASS_LOSSES = {"nll_loss_forward", "nll_loss2d_forward"}


class IndexGuard(TorchDispatchMode):
    """A torch mode that raises IndexError before a kernel would assert. It works under `vmap`."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        for values, low, high in _ranges(name, args):
            if not ((values >= low) & (values <= high)).all():
                raise IndexError(f"{name} was given a value outside {low} to {high}")
        return func(*args, **(kwargs or {}))


def _ranges(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Yield each argument that the kernel would check, with its least and greatest valid value."""
    if name in _CLASS_LOSSES:
        scores, target, _, _, ignored = args
        yield target[target != ignored], 0, scores.shape[min(1, scores.dim() - 1)] - 1
    elif name in _EMBEDDINGS:
        yield args[1], 0, len(args[0]) - 1
    elif name in _ALONG_A_DIMENSION:
        size = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -size if name == "index_fill" else 0, size - 1
    elif name in _BY_LIST_OF_INDICES:
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dimension], args[0].shape[dimension] - 1
            dimension += index.dim() if is_mask else 1
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel() - 1
    elif name in ("multi_margin_loss", "multilabel_margin_loss_forward"):
        least = -1 if name.startswith("multilabel") else 0  # There, -1 ends a list of labels.
        yield args[1], least, args[0].shape[-1] - 1
    elif name == "binary_cross_entropy":
        yield args[0], 0, 1
        yield args[1], 0, 1
