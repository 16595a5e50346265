"""The structure of a batch: tensors inside tuples, lists and mappings, or any other objects."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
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
    return _map(batch, _is_column, function)


def _is_column(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return bool(part) and isinstance(part[0], str | bytes)
    return isinstance(part, torch.Tensor)


def _map(batch: Any, wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """Return the batch with `function` applied to its outermost parts that are `wanted`."""
    if wanted(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = {key: _map(value, wanted, function) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return mapped
        same_type = copy.copy(batch)
        same_type.update(mapped)
        return same_type
    if isinstance(batch, list | tuple):
        items = [_map(item, wanted, function) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def count_elements(batch: Any) -> int:
    """Count the elements of all tensors in a batch."""
    sizes: list[int] = []
    map_columns(batch, lambda c: sizes.append(c.numel() if isinstance(c, torch.Tensor) else 0))
    return sum(sizes)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and those of its objects that have a `to` method, to the device."""
    if device.type == "cpu":
        return batch
    return _map(batch, lambda part: callable(getattr(part, "to", None)), lambda it: it.to(device))


def is_stackable(batch: Any) -> bool:
    """Return whether a batch is only tensors in plain containers, so that `form` tells all else."""
    if type(batch) in (dict, OrderedDict, defaultdict):
        return all(map(is_stackable, batch.values()))
    if type(batch) in (list, tuple) or (isinstance(batch, tuple) and hasattr(batch, "_fields")):
        return all(map(is_stackable, batch))
    return isinstance(batch, torch.Tensor)


def stack(batches: Sequence[Any]) -> Any:
    """Join stackable batches of one form along a new first dimension."""
    tensors: list[list[torch.Tensor]] = [[] for _ in batches]
    for batch, found in zip(batches, tensors, strict=True):
        map_columns(batch, found.append)
    alike = zip(*tensors, strict=True)
    return map_tensors(batches[0], lambda _: torch.stack(next(alike)))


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


def contents(batch: Any, within: tuple[Any, ...] = ()) -> Iterator[bytes]:
    """Yield the bytes of each value in a batch, by which two processes can compare batches.

    An object's values are those that pickle would save, since its `repr` may show none of them, or
    its address. `within` holds what the batch is a part of, to which it may refer back.
    """
    parts: Sequence[Any] = ()
    if isinstance(batch, torch.Tensor):
        values = batch.detach().to_dense().cpu().flatten()
        yield ascii((batch.shape, batch.dtype)).encode()
        yield (
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
    elif isinstance(batch, np.ndarray):
        parts = (
            batch.shape,
            batch.dtype.str,
            batch.tolist() if batch.dtype.hasobject else batch.tobytes(),
        )
    elif isinstance(batch, bytes | bytearray):
        yield bytes(batch)
    elif batch is None or isinstance(batch, str | int | float | complex | np.generic):
        yield ascii(batch).encode()
    elif isinstance(batch, type | FunctionType | BuiltinFunctionType):
        yield batch.__qualname__.encode()
    elif any(batch is outer for outer in within):
        yield b"..."
    elif isinstance(batch, set | frozenset):
        parts = sorted(b"".join(contents(item, (*within, batch))) for item in batch)
    elif isinstance(batch, Mapping):
        parts = [*batch.items()]
    elif isinstance(batch, list | tuple):
        parts = batch
    else:
        saved = batch.__reduce_ex__(4)  # Its fourth and fifth entries are iterators, or None.
        parts = [*saved[:3], *([*items] for items in saved[3:5] if items)]
    for part in parts:
        yield from contents(part, (*within, batch))
