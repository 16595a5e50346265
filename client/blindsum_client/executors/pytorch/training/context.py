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
from blindsum_common.job.spec import Job
from blindsum_common.settings.training import DEFAULT_BATCH_SIZE
from blindsum_common.tasks.api import Task

_LARGEST_CHUNK = 256
# Each call has a fixed cost and each empty slot has another, so small models take more slots.
_FEWEST_SLOTS, _VALUES_FOR_A_CALL = 16, 2**18
# How many values of gradients to hold at once.
_CPU_VALUES, _GPU_VALUES = 2**21, 2**27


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

    def slots(self, width: int) -> int:
        """The size of every batch under record or person privacy, for gradients this wide."""
        most = self.chunk
        if self.device.type != "cpu":
            return max(min(most, _GPU_VALUES // width), 1)
        worthwhile = max(_VALUES_FOR_A_CALL // width, _FEWEST_SLOTS)
        return max(min(most, worthwhile, _CPU_VALUES // width), 1)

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
