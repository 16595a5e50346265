"""What every computation at a site works with."""

from dataclasses import dataclass

import torch
from torch import nn

from blindsum.job.spec import Job
from blindsum.task import Task
from blindsum_client.training.examples import Examples
from blindsum_client.training.failures import Skipped
from blindsum_client.training.weights import Weights


@dataclass(frozen=True, eq=False)
class Workbench:
    job: Job
    task: Task
    model: nn.Module
    weights: Weights
    examples: Examples
    device: torch.device
    skipped: Skipped

    @property
    def chunk(self) -> int:
        """How many examples to pass through the model at once, where the job does not say."""
        return 128 if self.examples.table is None else 8192

    def tolerate(self, error: BaseException, count: int) -> None:
        """Under privacy a failure that data may have caused is not an error."""
        if not self.job.privacy.enabled:
            raise error
        self.skipped.add(error, count)
