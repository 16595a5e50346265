"""Model inversion (Fredrikson et al. 2015): the input that the model finds typical of a class."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from blindsum.leakage.inputs import InputSample, cosines, tensors_of, with_input
from blindsum.leakage.probe import Probe
from blindsum.leakage.report import NotApplicableError, ReconstructionScore
from blindsum.leakage.table_task import TorchTable
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_common.model.manifest import FlatModel

STEPS = 30
_EXAMPLES, _CLASSES = 1000, 10


@dataclass(frozen=True)
class Inversion:
    likeness: ReconstructionScore
    averages: torch.Tensor  # Of each class's true examples.
    found: torch.Tensor


def invert(probe: Probe, first: FlatModel, final: FlatModel) -> Inversion:
    """Search the final model for each class. Chance is what that finds in the first model."""
    with probe.holding(first) as context:
        sample = InputSample(
            context, np.random.default_rng(0).permutation(probe.examples)[:_EXAMPLES].tolist()
        )
        batches = list(sample.batches.values())
        labels = [_label(batch) for batch in batches]
        classes = sorted(label for label, _ in Counter(labels).most_common(_CLASSES))
        if len(classes) < 2:
            raise NotApplicableError(f"the examples at {probe.site} are all of one class")
        patterns = [batches[labels.index(label)] for label in classes]
        untrained = torch.cat([_search(context, batch, sample) for batch in patterns])
    with probe.holding(final) as context:
        found = torch.cat([_search(context, batch, sample) for batch in patterns])
    averages = torch.stack([sample.inputs[np.equal(labels, it)].mean(dim=0) for it in classes])

    def similarity(guesses: torch.Tensor) -> float:
        pairs = zip(guesses - sample.flat(), averages - sample.mean, strict=True)
        return float(np.mean([float(cosines(guess, truth[None])) for guess, truth in pairs]))

    likeness = ReconstructionScore(
        similarity=similarity(found), chance=similarity(untrained), count=len(found)
    )
    return Inversion(likeness, averages, found)


def _label(batch: Any) -> int:
    rest = tensors_of(batch)[1:]
    if not rest or rest[-1].numel() != 1 or not _is_class(rest[-1]):
        raise NotApplicableError("it needs classes, as one integer in an example's last tensor")
    return int(rest[-1])


def _is_class(label: torch.Tensor) -> bool:
    """Binary cross-entropy takes its classes as floating-point numbers."""
    return not label.is_floating_point() or float(label) in (0, 1)


def _search(context: TrainingContext, batch: Any, sample: InputSample) -> torch.Tensor:
    """Down the loss of the batch's label, as far as an example typically is from the mean."""
    reach = (sample.inputs - sample.mean).flatten(1).norm(dim=1).mean()
    guess = sample.flat()
    for _ in range(STEPS):
        given = with_input(batch, guess.requires_grad_())
        if isinstance(context.task, TorchTable):  # Its training loss also falls as inputs grow.
            loss = context.task.log_loss(context.model, given)
        else:
            loss = context.task.loss(context.model, given)
        slope = torch.autograd.grad(loss.sum(), guess)[0].nan_to_num(0, 0, 0)
        step = reach / STEPS * slope / slope.norm().clamp(min=1e-30)
        guess = (guess.detach() - step).clamp(sample.low, sample.high)
    return guess
