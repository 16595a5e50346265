"""The built-in task for tables: a linear model or a small network on the job's columns."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration
from blindsum_client.executors.pytorch.table_data import Batch, TableData
from blindsum_common.arrays import Floats
from blindsum_common.job.spec import Job
from blindsum_common.tabular.network import layer_widths
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import noise_in_means
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.table import TableTask

# Of a row's inputs, with the bias's 1.
_TYPICAL_NORM = 2.7
# For a numeric target: the parts of the clip that the last bias and the other weights get. Their
# squares add up to 1. The weights' errors are clipped sooner, since noise costs them more.
_CLIP_FOR_BIAS, _CLIP_FOR_WEIGHTS, _ROOM_FOR_WEIGHTS = 0.6, 0.8, 0.15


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
    return gain * _shortening(task)


def _shortening(task: TableTask) -> float:
    """The last layer of an MLP lengthens the gradients of those before it."""
    return 0.6 if task.model == "mlp" else 1.0


def unclipped_error(noise: float) -> float:
    """How large a numeric error counts in full towards the mean, in units of the network's output.

    Clipping a skewed target's large errors lowers every prediction, while room for them shortens
    all other gradients. This is about where that bias falls below the noise in the model's mean.
    """
    return float(max(noise, 1e-6) ** -0.6)


class TableModel(Task):
    def __init__(
        self,
        task: TableTask,
        job: Job,
        *,
        person: str | None,
        registration: Registration | None,
        content_key: bytes | None = None,
    ) -> None:
        """With a `content_key`, the table is read with a hash of each row."""
        self._task = task
        self._person = person
        self._registration = registration
        self._content_key = content_key
        self._clip = job.privacy.clip if job.privacy.per_example else None
        # One plain step a round is too few to make up for shorter gradients.
        training = job.training
        self._adapts = training.is_local or training.server_optimizer in ("adam", "yogi")
        self.standardise(None, 0.0)

    def standardise(self, total: Floats | None, noise: float) -> None:
        """Scale every later batch, of any dataset of this task, by the opened statistics."""
        self.preprocessing = Preprocessing.from_statistics(self._task, total, noise)
        noise = noise_in_means(self._task, total, noise)
        self._gain = self._bias_gain = loss_gain(self._task, noise)
        if self._task.classes is None:
            bounds = self.preprocessing.scale_target(np.array(self._task.outcome.bounds))
            self._low, self._high = bounds.tolist()
            if self._clip and self._adapts:
                room, most = unclipped_error(noise), max(-self._low, self._high)
                self._bias_gain = min(self._gain, 1 / min(room, most))
                room = min(room * _ROOM_FOR_WEIGHTS, most)
                self._gain = min(self._gain, _shortening(self._task) / room)

    def model(self) -> nn.Module:
        return build_network(self._task)

    def data(self, path: Path) -> TableData:
        rows = read_registered(
            path, self._registration, self._task, person=self._person, content_key=self._content_key
        )
        return TableData(rows, self)

    def persons(self, dataset: TableData, column: str) -> list[int | None] | None:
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
        weight = torch.rsqrt(1 + features.square().sum(dim=1))
        if self._task.classes is not None:
            return self._gain * weight * _log_loss(self._logits(outputs), target)
        output = outputs[:, 0]
        if self._clip is None:  # Equal weights then give least squares itself.
            return self._huber(output, target, self._gain, math.inf) / _TYPICAL_NORM
        # In the last bias's gradient all rows weigh equally, and few errors are clipped. So the
        # errors average to zero, whatever clipping does to the other weights.
        *_, bias = model.parameters()
        moved = bias - bias.detach()
        of_weights = self._huber(output - moved, target, self._gain, self._clip)
        of_bias = self._huber(output.detach() + moved, target, self._bias_gain, self._clip)
        return _CLIP_FOR_WEIGHTS * weight * of_weights + _CLIP_FOR_BIAS * of_bias

    def _huber(
        self, output: torch.Tensor, target: torch.Tensor, gain: float, limit: float
    ) -> torch.Tensor:
        """A loss whose slope is `gain` times the error, up to `limit`.

        The error is that of the prediction as it is used, within the target's bounds.
        """
        prediction = output.clamp(self._low, self._high)
        slope = (gain * (prediction - target)).clamp(-limit, limit)
        return slope * (output - target - slope / (2 * gain))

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
            low, high = self._low, self._high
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
