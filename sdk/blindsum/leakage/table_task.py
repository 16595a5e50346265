"""A table model as a torch task, since inverting a gradient needs that gradient's derivative.

Sites compute the same loss's gradient in NumPy. A test compares the two.
"""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from blindsum_common.arrays import Floats
from blindsum_common.tabular.model import CLIP_FOR_BIAS, CLIP_FOR_WEIGHTS, TYPICAL_NORM, TableModel
from blindsum_common.tabular.network import layer_widths
from blindsum_common.tasks.api import Task

Example = tuple[torch.Tensor, torch.Tensor]


class EncodedRows(Dataset[Example]):
    """A table's rows as the network's inputs, each with its class or its scaled number."""

    def __init__(self, model: TableModel, values: Floats, target: Floats) -> None:
        self._preprocessing = model.preprocessing
        self._values = values
        self._target = target

    def __len__(self) -> int:
        return len(self._target)

    def __getitem__(self, index: int) -> Example:
        features = torch.from_numpy(self._preprocessing.features(self._values[[index]])[0])
        if self._preprocessing.task.classes is not None:
            return features, torch.tensor(int(self._target[index]))
        return features, torch.tensor(
            np.float32(self._preprocessing.scale_target(self._target[index]))
        )


class TorchTable(Task):
    """The network and the loss of a `TableModel`."""

    def __init__(self, table: TableModel) -> None:
        self._table = table

    def model(self) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(layer_widths(self._table.task)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def data(self, path: Path) -> Dataset[Example]:
        raise TypeError("a table is read by its site's executor, and given as EncodedRows")

    def loss(self, model: nn.Module, batch: Example) -> torch.Tensor:
        table, (features, target) = self._table, batch
        weight = torch.rsqrt(1 + features.square().sum(dim=1))
        if table.task.classes is not None:
            return table.gain * weight * self._weighted_log_loss(model, batch)
        output: torch.Tensor = model(features)[:, 0]
        if table.clip is None:
            return self._huber(output, target, table.gain, math.inf) / TYPICAL_NORM
        *_, bias = model.parameters()
        moved = bias - bias.detach()
        of_weights = self._huber(output - moved, target, table.gain, table.clip)
        of_bias = self._huber(output.detach() + moved, target, table.bias_gain, table.clip)
        return CLIP_FOR_WEIGHTS * weight * of_weights + CLIP_FOR_BIAS * of_bias

    def log_loss(self, model: nn.Module, batch: Example) -> torch.Tensor:
        """A classifier's plain loss, without the weight that training gives each row."""
        return functional.cross_entropy(self._logits(model, batch[0]), batch[1], reduction="none")

    def _weighted_log_loss(self, model: nn.Module, batch: Example) -> torch.Tensor:
        if not (class_weights := self._table.preprocessing.class_weights):
            return self.log_loss(model, batch)
        logits = self._logits(model, batch[0])
        weights = logits.new_tensor(class_weights)
        return functional.cross_entropy(logits + weights.log(), batch[1], weights, reduction="none")

    def _logits(self, model: nn.Module, features: torch.Tensor) -> torch.Tensor:
        scaling = self._table.preprocessing
        outputs: torch.Tensor = model(features)
        logits = outputs * scaling.output_scale + outputs.new_tensor(scaling.output_centre)
        if logits.shape[1] == 1:
            logits = functional.pad(logits, (1, 0))
        return logits

    def _huber(
        self, output: torch.Tensor, target: torch.Tensor, gain: float, limit: float
    ) -> torch.Tensor:
        """A loss whose slope is `gain` times the error of the bounded prediction, up to `limit`."""
        prediction = output.clamp(self._table.low, self._table.high)
        slope = (gain * (prediction - target)).clamp(-limit, limit)
        return slope * (output - target - slope / (2 * gain))
