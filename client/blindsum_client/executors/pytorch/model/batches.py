"""The structure of a batch: tensors inside tuples, lists and mappings."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from blindsum_common.errors import InputError


def map_tensors(batch: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return the batch with `function` applied to each of its tensors."""
    return map_columns(batch, lambda c: function(c) if isinstance(c, torch.Tensor) else c)


def pick(batch: Any, place: int) -> Any:
    """Return one example of a batch, as a batch of one."""
    return map_columns(batch, lambda column: column[place : place + 1])


def map_columns(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Return the batch with `function` applied to each of its columns.

    A column has an entry for each example: it is a tensor, or a sequence of strings.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = {key: map_columns(value, function) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return mapped
        same_type = copy.copy(batch)
        same_type.update(mapped)
        return same_type
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str | bytes):
            return function(batch)
        items = [map_columns(item, function) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def count_elements(batch: Any) -> int:
    """Count the elements of all tensors in a batch."""
    sizes: list[int] = []
    map_columns(batch, lambda c: sizes.append(c.numel() if isinstance(c, torch.Tensor) else 0))
    return sum(sizes)


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else map_tensors(batch, lambda tensor: tensor.to(device))


def form(batch: Any) -> Hashable:
    """Return a hashable description of a batch's structure, shapes and types, but not values.

    Batches of the same form can be stacked without padding or converting any of them.
    """
    if isinstance(batch, torch.Tensor):
        return batch.shape, batch.dtype, batch.layout, batch.device
    if isinstance(batch, Mapping):
        return type(batch), *((key, form(value)) for key, value in batch.items())
    if isinstance(batch, list | tuple):
        return type(batch), *map(form, batch)
    return type(batch).__qualname__


def per_example(values: Any, count: int, what: str) -> torch.Tensor:
    """Return a task's result as a vector, or raise InputError unless it has `count` values."""
    tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(values)
    if tensor.numel() != count:
        found = f"shape {list(tensor.shape)}" if tensor.dim() else "a single number"
        raise InputError(
            f"{what} must give one value for each example, but gave {found} for a batch of "
            f'{count}. Use reduction="none", and average over every dimension but the first.'
        )
    return tensor.reshape(count)


def contents(batch: Any) -> Iterator[bytes]:
    """Yield the bytes of each value in a batch, by which two batches can be compared."""
    if isinstance(batch, torch.Tensor):
        values = batch.detach().to_dense().cpu().flatten()
        yield (
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from contents(item)
    else:
        yield ascii(batch).encode()
