"""Made-up examples of a given form, on which a task's code can be tried without any data."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from blindsum_client.executors.pytorch.model.batches import map_columns
from blindsum_common.arrays import Array

# Enough for two batches in which every example can have one of its own class and one of another.
POOL_SIZE = 12
Column: TypeAlias = torch.Tensor | Sequence[str | bytes]
# Draws an array with a row of the given width for each example of a pool.
_Draw: TypeAlias = Callable[[np.random.Generator, int], Array]


@dataclass(frozen=True)
class ExamplePool:
    """A few examples with the same shapes and types, stored by column, to make batches from.

    `single` is a batch of one example. Only its structure is used, never its values.
    """

    single: Any
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, singles: Sequence[Any]) -> Self:
        """Join batches of one example each into a pool."""
        joined = (
            torch.cat(parts) if isinstance(parts[0], torch.Tensor) else [it[0] for it in parts]
            for parts in zip(*map(_columns, singles), strict=True)
        )
        return cls(singles[0], tuple(joined))

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def batch(self, places: Iterable[int]) -> Any:
        """Return the examples at these positions as a fresh batch, which the task may modify."""
        chosen, columns = list(places), iter(self.columns)

        def take(_: Column) -> Column:
            column = next(columns)
            if isinstance(column, torch.Tensor):
                return column[chosen]
            return [column[place] for place in chosen]

        return map_columns(self.single, take)


class Uncollated(list[Any]):
    """Examples as a dataset gives them, of which a batch has still to be made."""


@dataclass(frozen=True)
class ItemPool:
    """A few examples as a dataset gives them, for a task whose batches are not made of columns."""

    items: Sequence[Any]

    @classmethod
    def like(cls, item: Any) -> Self:
        """Return a pool of copies of an example, with made-up floating-point values.

        All else is kept, since `Task.collate` may rely on valid lengths and indices.
        """
        random = np.random.default_rng(0)

        def redrawn(level: float, value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return torch.tensor(level * random.uniform(0.1, 1, value.shape)).to(value.dtype)
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                return np.asarray(level * random.uniform(0.1, 1, value.shape), value.dtype)
            return value

        return cls([tree_map(partial(redrawn, level), item) for (level,) in _levels(random)])

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, places: Iterable[int]) -> Uncollated:
        """Return deep copies of the examples at these positions.

        A task's code may change a batch's examples in place, as when it pads them to the longest.
        In the dataset's own objects, that would leave one example's data in another.
        """
        with _CloningTensors():
            return Uncollated(copy.deepcopy(self.items[place]) for place in places)


Pool: TypeAlias = ExamplePool | ItemPool


class _CloningTensors(TorchFunctionMode):
    """Makes `deepcopy` clone a tensor. Of a view, it would otherwise copy the whole storage."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def plain_pools(single: Any) -> Iterator[ExamplePool]:
    """Yield pools of values that most code accepts: fractions, labels of 0 and 1, and ones."""
    random, columns = np.random.default_rng(0), _columns(single)
    for fractional, whole in ((_fractions, _flags), (_flags, _flags), (_fractions, _ones)):
        draws = (fractional if _is_fractional(column) else whole for column in columns)
        yield ExamplePool(single, tuple(map(_filled, columns, draws, itertools.repeat(random))))


def variations(pool: ExamplePool, special: Iterable[float]) -> Iterator[ExamplePool]:
    """Yield copies of the pool, each with other values in one column.

    `special` holds the values that the task's code looks for, such as a padding index.
    """
    random = np.random.default_rng(1)
    changes: list[Callable[[torch.Tensor], Column]] = [
        *(_ending_in(value, random) for value in special),
        lambda column: _filled(column, _flags, random),
        lambda column: _filled(column, _signed if _is_fractional(column) else _below(3), random),
        lambda column: _filled(column, _below(10), random),
    ]
    for change, (place, column) in itertools.product(changes, enumerate(pool.columns)):
        if isinstance(column, torch.Tensor):
            columns = *pool.columns[:place], change(column), *pool.columns[place + 1 :]
            yield replace(pool, columns=columns)


def _columns(batch: Any) -> list[Column]:
    found: list[Column] = []
    map_columns(batch, found.append)
    return found


def _is_fractional(column: Column) -> bool:
    return isinstance(column, torch.Tensor) and column.is_floating_point()


def _filled(column: Column, draw: _Draw, random: np.random.Generator) -> Column:
    if not isinstance(column, torch.Tensor):
        names = [f"made-up {number}" for number in random.integers(3, size=POOL_SIZE)]
        return names if isinstance(column[0], str) else [name.encode() for name in names]
    values = torch.from_numpy(draw(random, column[0].numel()))
    return values.reshape(POOL_SIZE, *column.shape[1:]).to(column.dtype)


def _levels(random: np.random.Generator) -> Array:
    """Draw a different scale for each example, or large ones would all have the same mean."""
    return random.permutation(np.linspace(0.1, 0.9, POOL_SIZE))[:, None]


def _fractions(random: np.random.Generator, width: int) -> Array:
    return np.asarray(_levels(random) * random.uniform(0.1, 1, (POOL_SIZE, width)))


def _signed(random: np.random.Generator, width: int) -> Array:
    return np.asarray(4 * _levels(random) * random.standard_normal((POOL_SIZE, width)))


def _flags(random: np.random.Generator, width: int) -> Array:
    if width == 1:  # Each quarter of the pool has both values, in varying patterns.
        mixed = np.array([1, 0, 1, 0, 1, 1, 0, 1, 0, 1, 0, 0])[:, None]
        return mixed if random.integers(2) == 0 else 1 - mixed
    flags = random.random((POOL_SIZE, width)) < _levels(random)
    flags[:, :1] = True  # A mask hides something, but not everything.
    return flags


def _ones(_: np.random.Generator, width: int) -> Array:
    return np.ones((POOL_SIZE, width))


def _below(limit: int) -> _Draw:
    return lambda random, width: random.integers(limit, size=(POOL_SIZE, width))


def _ending_in(value: float, random: np.random.Generator) -> Callable[[torch.Tensor], Column]:
    """Return a function that pads each example with `value`, to a length of its own."""

    def change(column: torch.Tensor) -> Column:
        width = column[0].numel()
        tails = np.arange(width) > _levels(random) * (width - 1)
        hidden = torch.from_numpy(tails if width > 1 else _flags(random, 1) == 1)
        return torch.where(hidden.view(column.shape), torch.tensor(value).to(column.dtype), column)

    return change
