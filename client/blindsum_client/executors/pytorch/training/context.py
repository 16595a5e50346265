"""What every computation on a torch task works with."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch import nn

from blindsum_client.executors.failures import Skipped
from blindsum_client.executors.pytorch.model.generators import TaskGenerators
from blindsum_client.executors.pytorch.model.index_guard import IndexGuard
from blindsum_client.executors.pytorch.model.weights import Weights
from blindsum_client.executors.pytorch.training.examples import Examples
from blindsum_client.executors.pytorch.training.slots import UNBOUNDED
from blindsum_common.job.spec import Job
from blindsum_common.privacy.padding import most_sampled
from blindsum_common.settings.training import DEFAULT_BATCH_SIZE
from blindsum_common.tasks.api import Task

_LARGEST_CHUNK = 256
# How many values of gradients to hold at once, and how many activations beside each.
_CPU_VALUES, _GPU_VALUES = 2**22, 2**27
_ACTIVATIONS_FOR_A_VALUE = 8
# If fewer gradients than this can be held, a batch's empty slots cost more than a loop's calls.
_FEWEST_SLOTS = 4


@dataclass(frozen=True, eq=False)
class TrainingContext:
    """One site's task, model and examples, on their device."""

    job: Job
    task: Task
    model: nn.Module
    weights: Weights
    examples: Examples
    device: torch.device
    skipped: Skipped

    @functools.cached_property
    def generators(self) -> TaskGenerators:
        """The random generators that the task's code keeps for itself."""
        return TaskGenerators(self.task, self.model, self.examples.dataset)

    @property
    def chunk(self) -> int:
        """How many examples to pass through the model at once, outside local steps."""
        return min(self.job.training.batch_size or DEFAULT_BATCH_SIZE, _LARGEST_CHUNK)

    def slots(self, width: int, activations: int) -> int:
        """The largest batch under record or person privacy, by the values held for an example.

        One means a loop. `width` is that of a gradient, or of the factors that stand for it.
        """
        held = _CPU_VALUES if self.device.type == "cpu" else _GPU_VALUES
        whole_gradient = sum(tensor.numel() for tensor in self.weights.trainable.values())
        gradients = max(held, whole_gradient) // max(width, 1)
        if gradients < _FEWEST_SLOTS:
            return 1
        passes = max(_ACTIVATIONS_FOR_A_VALUE * held // max(activations, 1), _FEWEST_SLOTS)
        return min(self.chunk, gradients, passes)

    def seats(self, most_units: int, rate: float = 1.0) -> int:
        """The seats for a Poisson sample at this rate, from a public bound on all the units.

        A person may have any number of examples, so only records can be given a number of seats.
        """
        if self.job.privacy.unit != "record" or not most_units:
            return UNBOUNDED
        return most_sampled(most_units, rate)

    def guarded(self) -> contextlib.AbstractContextManager[object]:
        """Under privacy, keep one example from ending all work on a GPU."""
        if self.job.privacy.enabled and self.device.type == "cuda":
            return IndexGuard()  # type: ignore[no-untyped-call]
        return contextlib.nullcontext()

    def tolerate(self, error: BaseException, count: int) -> None:
        """Raise a task's error, or under privacy only count it, since data may have caused it."""
        if not self.job.privacy.enabled:
            raise error
        self.skipped.add(error, count)
