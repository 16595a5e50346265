"""Some of a site's examples, each parted into the input that a test looks for and the rest."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from blindsum.leakage.report import NotApplicableError
from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.model.batches import form, map_tensors, to_device
from blindsum_client.executors.pytorch.training.context import TrainingContext


class InputSample:
    """An example's input is its first tensor. Only examples shaped like the first are kept."""

    def __init__(self, context: TrainingContext, indices: Iterable[int]) -> None:
        read = {}
        for index in indices:
            with contextlib.suppress(*TASK_ERRORS):
                batch = to_device(context.examples.alone(index), context.device)
                if all(tensor.isfinite().all() for tensor in tensors_of(batch)[:1]):
                    read[index] = batch
        forms = [form(batch) for batch in read.values()]
        self.batches = {index: batch for index, batch in read.items() if form(batch) == forms[0]}
        if len(self.batches) < 3:
            raise NotApplicableError("the first site has under three usable examples of one shape")
        firsts = [tensors_of(batch)[:1] for batch in self.batches.values()]
        if not (firsts[0] and firsts[0][0].is_floating_point()):
            raise NotApplicableError(
                "an example's first tensor is not of floating-point numbers, so it cannot be "
                "searched for by gradient descent"
            )
        self.inputs = torch.cat([first for (first,) in firsts]).float()
        self.mean = self.inputs.mean(dim=0)
        self.low, self.high = float(self.inputs.min()), float(self.inputs.max())

    def flat(self) -> torch.Tensor:
        """An input with nothing in it, from which a search starts."""
        return torch.full_like(self.inputs[:1], float(self.mean.mean()))


def tensors_of(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def with_input(batch: Any, guess: torch.Tensor) -> Any:
    places = itertools.count()
    return map_tensors(batch, lambda tensor: tensor if next(places) else guess.to(tensor.dtype))


def cosines(one: torch.Tensor, many: torch.Tensor) -> torch.Tensor:
    return torch.cosine_similarity(one.reshape(1, -1), many.reshape(len(many), -1), dim=1)
