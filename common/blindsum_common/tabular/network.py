"""A table model's network without torch: its shape, first weights and outputs."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Final

import numpy as np

from blindsum_common.arrays import Floats, Singles, without_tiny
from blindsum_common.model.manifest import Manifest, TensorInfo
from blindsum_common.tasks.table import TableTask

ACTIVATION: Final = "relu"
# The norm of each output's first weights in an MLP.
_HEAD_NORM = 2.5


def input_width(task: TableTask) -> int:
    """An input for each number and each category, and one for each column being missing."""
    return sum(max(len(column.categories or []), 1) + 1 for column in task.columns.values())


def output_width(task: TableTask) -> int:
    """One output for a number or for two classes, else one for each class."""
    return 1 if task.classes is None or len(task.classes) == 2 else len(task.classes)


def layer_widths(task: TableTask) -> list[int]:
    return [input_width(task), *(task.hidden if task.model == "mlp" else []), output_width(task)]


def table_manifest(task: TableTask) -> Manifest:
    """The tensors of an `nn.Sequential` of linear layers with a ReLU between each two."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (inputs, outputs) in enumerate(pairwise(layer_widths(task))):
        shapes[f"{2 * layer}.weight"] = outputs, inputs
        shapes[f"{2 * layer}.bias"] = (outputs,)
    infos = (TensorInfo(name=k, shape=v, dtype="float32", role="weight") for k, v in shapes.items())
    return Manifest(tensors=tuple(infos))


def initial_tensors(task: TableTask, seed: int) -> dict[str, Singles]:
    """The network's first weights.

    A linear model starts at zero. An MLP starts near zero in its first layer and large in its
    last, so that most of a clipped gradient goes to learning features and few are left to chance.
    """
    generator = np.random.default_rng(seed)
    widths = layer_widths(task)
    spreads = [0.0]
    if task.model == "mlp":
        middle = [math.sqrt(2 / inputs) for inputs in widths[1:-2]]
        spreads = [0.04, *middle, _HEAD_NORM / math.sqrt(widths[-2])]
    tensors = {}
    for layer, ((inputs, outputs), spread) in enumerate(
        zip(pairwise(widths), spreads, strict=True)
    ):
        weight = generator.normal(0.0, spread, (outputs, inputs))
        tensors[f"{2 * layer}.weight"] = weight.astype(np.float32)
        tensors[f"{2 * layer}.bias"] = np.zeros(outputs, np.float32)
    return tensors


def forward(tensors: Mapping[str, Singles], features: Singles) -> Floats:
    """The outputs of the network that has this state dict."""
    outputs = features.astype(np.float64)
    for layer in range(0, len(tensors), 2):
        if layer:
            outputs = without_tiny(np.maximum(outputs, 0.0))
        outputs = outputs @ tensors[f"{layer}.weight"].T + tensors[f"{layer}.bias"]
    return outputs
