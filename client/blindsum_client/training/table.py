"""The built-in task for tables: a linear model or a small network on the job's columns."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from blindsum.arrays import Floats, Indices
from blindsum.histograms import table_bins
from blindsum.job.table import TableTask
from blindsum.table.network import layer_widths
from blindsum.table.preprocessing import Preprocessing, noise_in_means, row_statistics
from blindsum.task import Task
from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration
from blindsum_client.tables.rows import Rows
from blindsum_client.training.units import BLANK

Batch = tuple[torch.Tensor, torch.Tensor]


def build_network(task: TableTask) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(layer_widths(task)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def loss_gain(task: TableTask, noise: float) -> float:
    """About how long the gradient of an error of one unit should be, for a clip of 1.

    Clipping weighs surprising examples less than others, which makes probabilities too extreme
    and pulls numbers to the median; but gradients short of the clip waste signal. So with many
    rows little is clipped, and more as the `noise_in_means` grows.
    """
    quiet, noisy = (0.35, 1.2) if task.classes is None else (1.2, 3.0)
    gain = quiet + (noisy - quiet) * noise / (noise + 0.06)
    # The last layer of an MLP lengthens the gradients of those before it.
    return gain * 0.6 if task.model == "mlp" else gain


class TableModel(Task):
    def __init__(
        self, task: TableTask, *, person: str | None, registration: Registration | None
    ) -> None:
        self._task = task
        self._person = person
        self._registration = registration
        self.standardise(None, 0.0)

    def standardise(self, total: Floats | None, noise: float) -> None:
        """Scale every later batch, of any dataset of this task, by the opened statistics."""
        self.preprocessing = Preprocessing.from_statistics(self._task, total, noise)
        self._gain = loss_gain(self._task, noise_in_means(self._task, total, noise))

    def model(self) -> nn.Module:
        return build_network(self._task)

    def data(self, path: Path) -> "TableData":
        rows = read_registered(path, self._registration, self._task, person=self._person)
        return TableData(rows, self)

    def persons(self, dataset: "TableData", column: str) -> list[int | None] | None:
        if dataset.rows.persons is None:
            return None
        return [None if p < 0 else p for p in dataset.rows.persons[dataset.usable].tolist()]

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The log loss or squared error, over the norm of the row's inputs (with the bias's 1).

        That norm is a factor of the gradient's. Dividing it out, by a weight that does not depend
        on the target, fits the gradient to the clip without the bias that clipping would bring.
        """
        features, target = batch
        outputs: torch.Tensor = model(features)
        if self._task.classes is None:
            loss = (outputs[:, 0] - target).square() / 2
        else:
            loss = _log_loss(self._logits(outputs), target)
        return self._gain * loss * torch.rsqrt(1 + features.square().sum(dim=1))

    @property
    def scores(self) -> list[str]:
        """The names of the loss and of all that `metrics` gives."""
        if self._task.classes is None:
            return ["loss", "squared_error"]
        return ["loss", "log_loss", "correct"] + ["score", "positive"] * (
            len(self._task.classes) == 2
        )

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        """What `Scorecard.rows` needs. A squared error is in units of the target's range."""
        features, target = batch
        outputs = model(features)
        if self._task.classes is None:
            bounds = np.array(self._task.outcome.bounds)
            low, high = self.preprocessing.scale_target(bounds).tolist()
            error = (outputs[:, 0].clamp(low, high) - target) / (high - low)
            return {"squared_error": error.square()}
        logits = self._logits(outputs)
        metrics = {
            "log_loss": _log_loss(logits, target),
            "correct": (logits.argmax(dim=1) == target).to(logits.dtype),
        }
        if len(self._task.classes) == 2:
            # The network's own output is the log odds less those of the prior.
            score = outputs[:, 0] * self.preprocessing.output_scale
            metrics |= {"score": score, "positive": target.to(logits.dtype)}
        return metrics

    def _logits(self, outputs: torch.Tensor) -> torch.Tensor:
        centre = torch.tensor(
            self.preprocessing.output_centre, dtype=outputs.dtype, device=outputs.device
        )
        logits = outputs * self.preprocessing.output_scale + centre
        return functional.pad(logits, (1, 0)) if len(centre) == 1 else logits


def _log_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return -logits.log_softmax(dim=1).gather(1, target[:, None])[:, 0]


class TableData(torch.utils.data.Dataset[Batch]):
    """The rows of a site's table that have a usable target, encoded as they are asked for.

    `rows` is the whole table, and `usable` gives each example's place in it. The index `BLANK`
    gives a row with nothing in it, for padding.
    """

    def __init__(self, rows: Rows, owner: TableModel) -> None:
        self.rows = rows
        self.usable: Indices = np.flatnonzero(~np.isnan(rows.target))
        self._owner = owner
        self._places = np.append(self.usable, 0)  # The last is for `BLANK`.
        self._values = rows.values if len(rows) else np.zeros((1, rows.values.shape[1]))

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, index: int) -> Batch:
        features, target = self.take(np.array([index]))
        return features[0], target[0]

    def take(self, indices: Indices) -> Batch:
        """These examples as one batch: features, and class indices or scaled numbers."""
        preprocessing, (values, target) = self._owner.preprocessing, self._cells(indices)
        features = torch.from_numpy(preprocessing.features(values))
        if preprocessing.task.classes is None:
            return features, torch.from_numpy(preprocessing.scale_target(target)).float()
        return features, torch.from_numpy(target).long()

    def statistics(self, indices: Indices) -> Floats:
        return row_statistics(self._owner.preprocessing.task, *self._cells(indices))

    def bins(self, indices: Indices) -> Indices:
        task, (values, target) = self._owner.preprocessing.task, self._cells(indices)
        columns = [task.outcome, *task.columns.values()]
        return np.column_stack([*map(table_bins, columns, [target, *values.T])])

    def _cells(self, indices: Indices) -> tuple[Floats, Floats]:
        """A blank row costs the same steps as any other: it is read, and then overwritten."""
        blank, places = indices == BLANK, self._places[indices]
        values = np.where(blank[:, None], np.nan, self._values[places])
        return values, np.where(blank, 0.0, self.rows.target[places] if len(self.rows) else 0.0)
