"""The interface between a model's author and the federation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Task(ABC):
    """A model, a way to read one site's data, and a loss.

    Batches are what `collate` makes of the dataset's examples, already on the model's device.
    """

    @abstractmethod
    def model(self) -> torch.nn.Module:
        """Build the model. The federation sets its weights."""

    @abstractmethod
    def data(self, path: Path) -> torch.utils.data.Dataset[Any]:
        """Open the file or folder that the site registered, as a dataset with a length."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """Return one loss for each example of the batch."""

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch from a list of the dataset's examples, keeping every one.

        None means the batch that a `DataLoader` would make, or the list itself if the examples are
        objects that torch does not know. Record and person privacy pass one example at a time.
        """
        return None

    def metrics(self, model: torch.nn.Module, batch: Any) -> Mapping[str, torch.Tensor]:
        """Return one value for each example, under each name in the job's `[task.metrics]`."""
        return {}

    def histograms(self, batch: Any) -> Mapping[str, torch.Tensor]:
        """Return each example's bin, from 0, under each name in the job's `[task.histograms]`."""
        return {}

    def made_up_example(self) -> Any:
        """Return any item with the shapes and types of the dataset's. Its values are not used.

        With it, record and person privacy can try the loss before any site opens its data.
        """
        return None

    def persons(self, dataset: Any, column: str) -> Sequence[Hashable | None] | None:
        """Return the person of each example, from the column that the dataset's owner named.

        Needed when the privacy unit is `person`. Examples whose person is None are left out.
        """
        return None

    def optimizer(
        self, parameters: Iterable[torch.nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer | None:
        """Build the optimiser for local steps. None means plain SGD."""
        return None

    def schedule(self, round: int, rounds: int) -> float:
        """Return the factor on the local learning rate in a global round, counted from 1."""
        return 1.0

    def train(
        self, model: torch.nn.Module, batches: Iterable[Any], optimizer: torch.optim.Optimizer
    ) -> None:
        """Run one round of local training. Record and person privacy refuse an override."""
        for batch in batches:
            optimizer.zero_grad()
            self.loss(model, batch).float().mean().backward()
            optimizer.step()


class SplitTask:
    """The modules of a vertical job. Override either, or both.

    Each party's bottom maps its own columns to `width` numbers. Their sum goes into the top.
    """

    def bottom(self, party: str, inputs: int, width: int) -> torch.nn.Module | None:
        """Build a party's module from [batch, inputs] to [batch, width].

        None means the built-in module.
        """
        return None

    def top(self, width: int, outputs: int) -> torch.nn.Module | None:
        """Build the module from [batch, width] to a logit for each class, or to one number.

        None means the built-in module.
        """
        return None
