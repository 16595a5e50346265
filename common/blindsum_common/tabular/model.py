"""The built-in model for tables, in NumPy: each row's gradient and validation scores."""

import math
from collections.abc import Mapping

import numpy as np

from blindsum_common.arrays import Array, Floats, without_tiny
from blindsum_common.privacy.query import Batch, Block, Outer
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import noise_in_means
from blindsum_common.tasks.table import TableTask

# Of a row's inputs, with the bias's 1.
TYPICAL_NORM = 2.7
# For a numeric target: the parts of the clip that the last bias and the other weights get. Their
# squares add up to 1. The weights' errors are clipped sooner, since noise costs them more.
CLIP_FOR_BIAS, CLIP_FOR_WEIGHTS = 0.6, 0.8
_ROOM_FOR_WEIGHTS = 0.15
# A lower log-probability is a probability of zero in all but the time that it takes to compute.
_LEAST_LOG = -100.0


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


class TableModel:
    """A table task's network and loss, scaled by the opened statistics.

    A row's loss is its log loss or squared error, over the norm of its inputs (with the bias's 1).
    That norm is a factor of the gradient's. Dividing it out, by a weight that does not depend on
    the target, fits the gradient to the clip without the bias that clipping would bring.

    With class weights, the loss is that of the weighted probabilities, times the weight of the
    row's class. The two cancel at the optimum, so the model's own probabilities stay calibrated.
    """

    def __init__(self, task: TableTask, job: JobSettings, total: Floats | None, noise: float):
        self.task = task
        self.preprocessing = Preprocessing.from_statistics(task, total, noise)
        self.clip = job.privacy.clip if job.privacy.per_example else None
        noise = noise_in_means(task, total, noise)
        self.gain = self.bias_gain = loss_gain(task, noise)
        if task.classes is not None:
            if task.class_weights and self.clip:
                # Clipping would undo the largest weights alone, and so bias the probabilities.
                longest_error = 1.0 if len(task.classes) == 2 else math.sqrt(2)
                self.gain = min(self.gain, self.clip * _shortening(task) / longest_error)
            return
        bounds = self.preprocessing.scale_target(np.array(task.outcome.bounds))
        self.low, self.high = bounds.tolist()
        # One plain step a round is too few to make up for shorter gradients.
        adapts = job.training.is_local or job.training.server_optimizer in ("adam", "yogi")
        if self.clip and adapts:
            room, most = unclipped_error(noise), max(-self.low, self.high)
            self.bias_gain = min(self.gain, 1 / min(room, most))
            room = min(room * _ROOM_FOR_WEIGHTS, most)
            self.gain = min(self.gain, _shortening(task) / room)

    def descent(self, tensors: Mapping[str, Array], rows: Batch) -> list[Block]:
        """Each row's negative gradient, by backpropagation, in the order of the tensors."""
        *inputs, outputs = self._activations(tensors, rows)
        slopes, bias_slopes = self._slopes(inputs[0], outputs, rows.target)
        blocks: list[Block] = [Outer(-slopes, inputs[-1]), -bias_slopes]
        for layer in range(len(inputs) - 1, 0, -1):
            slopes = without_tiny(slopes) @ tensors[f"{2 * layer}.weight"] * (inputs[layer] > 0)
            blocks = [Outer(-slopes, inputs[layer - 1]), -slopes, *blocks]
        return blocks

    def scores(self, tensors: Mapping[str, Array], rows: Batch) -> dict[str, Array]:
        """What `Scorecard.rows` needs. A squared error is in units of the target's range."""
        outputs = self._activations(tensors, rows)[-1]
        if self.task.classes is None:
            squared = np.square(self._errors(outputs, rows.target) / (self.high - self.low))
            return {"loss": squared, "squared_error": squared}
        logs, classes = self.preprocessing.log_probabilities(outputs), rows.target.astype(np.int64)
        loss = -logs[np.arange(len(logs)), classes]
        return {
            "loss": loss,
            "log_loss": loss,
            "correct": self.preprocessing.predicted_classes(logs) == classes,
            # With two classes, the network's output is the log odds less those of the prior.
            "score": outputs[:, 0] * self.preprocessing.output_scale,
            "positive": rows.target,
        }

    def _activations(self, tensors: Mapping[str, Array], rows: Batch) -> list[Floats]:
        """Each layer's inputs, and then the network's outputs."""
        found = [self.preprocessing.features(rows.values).astype(np.float64)]
        for layer in range(0, len(tensors), 2):
            if layer:
                found[-1] = without_tiny(np.maximum(found[-1], 0.0))
            found.append(found[-1] @ tensors[f"{layer}.weight"].T + tensors[f"{layer}.bias"])
        return found

    def _slopes(self, features: Floats, outputs: Floats, target: Floats) -> tuple[Floats, Floats]:
        """The loss's derivative by the outputs: for the weights, and for the last bias."""
        weight = 1 / np.sqrt(1 + np.square(features).sum(axis=1, keepdims=True))
        if self.task.classes is not None:
            logs = self.preprocessing.weighted(self.preprocessing.log_probabilities(outputs))
            errors, classes = np.exp(np.maximum(logs, _LEAST_LOG)), target.astype(np.int64)
            errors[np.arange(len(errors)), classes] -= 1
            if class_weights := self.preprocessing.class_weights:
                weight *= np.array(class_weights)[classes, None]
            scale = self.gain * self.preprocessing.output_scale
            slopes = scale * weight * errors[:, -outputs.shape[1] :]
            return slopes, slopes
        errors = self._errors(outputs, target)[:, None]
        if self.clip is None:  # Equal weights then give least squares itself.
            slopes = self.gain * errors / TYPICAL_NORM
            return slopes, slopes
        # In the last bias's gradient all rows weigh equally, and few errors are clipped. So the
        # errors average to zero, whatever clipping does to the other weights.
        return (
            CLIP_FOR_WEIGHTS * weight * (self.gain * errors).clip(-self.clip, self.clip),
            CLIP_FOR_BIAS * (self.bias_gain * errors).clip(-self.clip, self.clip),
        )

    def _errors(self, outputs: Floats, target: Floats) -> Floats:
        """The errors of the predictions as they are used, within the target's bounds."""
        predictions: Floats = outputs[:, 0].clip(self.low, self.high)
        return predictions - self.preprocessing.scale_target(target)
