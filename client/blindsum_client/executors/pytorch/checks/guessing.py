"""Guessing the form of a task's examples from its model and its loss, without any data.

The model's first layers suggest the input, and its output suggests the targets. The loss then
shows how many columns it wants, or which keys, by how it fails without them.
"""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.checks.dry_run import DryRun
from blindsum_client.executors.pytorch.checks.synthetic import POOL_SIZE, plain_pools

_FIRST_LAYERS, _MOST_COLUMNS = 2, 5
# A length that no batch has, so that nothing broadcasts by chance.
_LENGTH = 7
_SIDES = {1: (16, 32, 64, 100, 128, 256), 2: (8, 16, 28, 32, 64), 3: (8, 16, 32)}


def guesses(dry: DryRun, seconds: float) -> Iterator[Any]:
    """Yield guessed batches of one example on which the loss does not raise, likeliest first.

    Raises TimeoutError if the search takes more than `seconds`.
    """
    deadline = time.monotonic() + seconds
    for given, output in _inputs(dry):
        targets = _targets(given, output)
        keys: list[str] | None = None
        count = 1
        while count <= _MOST_COLUMNS:
            try:
                for others in itertools.product(targets, repeat=count - 1):
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    columns = [given, *others]
                    single = columns if keys is None else dict(zip(keys, columns, strict=True))
                    if _loss_accepts(dry, single):
                        yield single
                break
            except _AbsentError as absent:
                if isinstance(absent.key, str):
                    keys = [*(keys or []), absent.key]
                count = count + 1 if keys is None else len(keys)
        if count == 1 and keys is None:
            yield given


class _AbsentError(BaseException):
    """The loss asked for a key or position that the guessed batch lacks.

    It derives from BaseException so that no `except Exception` in a task's code catches it.
    """

    def __init__(self, key: str | int) -> None:
        self.key = key


class _Columns(list[torch.Tensor]):
    """A batch as a list, which reports any key or position that it lacks."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, int) and index >= len(self)):
            raise _AbsentError(index)
        return super().__getitem__(index)


class _Named(dict[str, torch.Tensor]):
    """A batch as a dictionary, which reports any key that it lacks."""

    def __missing__(self, key: object) -> torch.Tensor:
        raise _AbsentError(key) if isinstance(key, str) else KeyError(key)


def _loss_accepts(dry: DryRun, single: Any) -> bool:
    """Return whether the loss runs on a batch of this form.

    Raises _AbsentError if the loss asks for a key or position that the batch lacks.
    """
    batch = next(plain_pools(single)).batch(range(POOL_SIZE // 2))
    watched = _Named(batch) if isinstance(batch, dict) else _Columns(batch)
    try:
        dry.on_copy(lambda: dry.call(dry.task.loss, watched, True))
    except TASK_ERRORS as error:
        message = str(error)
        short = (
            message.startswith("not enough values to unpack") and f"got {len(single)})" in message
        )
        if short and isinstance(single, list):
            raise _AbsentError(len(single)) from None
        return False
    return True


def _inputs(dry: DryRun) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield guessed inputs that the model accepts, each with the model's output."""
    seen = set()
    known = (nn.Linear, _ConvNd, nn.Embedding, nn.EmbeddingBag, nn.RNNBase)
    layers = (layer for layer in dry.model.modules() if isinstance(layer, known))
    for layer in itertools.islice(layers, _FIRST_LAYERS):
        dtype = next(layer.parameters()).dtype
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            dtype = torch.int64
        for shapes in _shapes(layer):
            for shape in shapes:
                given = torch.ones((1, *shape), dtype=dtype)
                if (output := _output(dry, given)) is not None:
                    if (shape, dtype) not in seen:
                        seen.add((shape, dtype))
                        yield given, output
                    break


def _shapes(layer: nn.Module) -> list[Sequence[tuple[int, ...]]]:
    """Return the input shapes that suit a layer, as lists of alternatives.

    Only the first shape of each list that the model accepts is used.
    """
    if isinstance(layer, _ConvNd):
        rank = len(layer.kernel_size)
        return [[(layer.in_channels, *[side] * rank) for side in _SIDES[rank]]]
    if isinstance(layer, nn.Linear | nn.RNNBase):
        width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
        return [[(width,)], [(_LENGTH, width)]]
    return [[(_LENGTH,)], [()], [(_LENGTH, _LENGTH)]]


def _output(dry: DryRun, given: torch.Tensor) -> torch.Tensor | None:
    """Return the model's first output for one input, or None if it fails or gives no batch."""
    batch = torch.cat([given] * 3)
    try:
        output, _ = dry.on_copy(lambda: dry.call(lambda model, it: model(it), batch, True))
    except TASK_ERRORS:
        return None
    while isinstance(output, Mapping | list | tuple) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    fits = isinstance(output, torch.Tensor) and output.shape[:1] == (3,)
    return output[:1] if fits else None


def _targets(given: torch.Tensor, output: torch.Tensor) -> list[torch.Tensor]:
    """Return the usual forms of target for a model with this input and output."""
    shape, float_type = tuple(output.shape[1:]), output.dtype
    forms = [
        ((), torch.int64),
        ((), float_type),
        (shape, float_type),
        (tuple(given.shape[1:]), given.dtype),
        (shape[1:], torch.int64),  # A class for each pixel.
        (shape[:-1], torch.int64),  # A class for each token.
        (shape[1:], float_type),
        (shape[:-1], float_type),
        ((1,) * max(len(shape), 1), float_type),
    ]
    return [torch.ones((1, *shape), dtype=dtype) for shape, dtype in dict.fromkeys(forms)]
