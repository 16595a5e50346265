"""The shape and first weights of a table model, without torch."""

import math
from itertools import pairwise
from typing import Final

import numpy as np

from blindsum.arrays import Singles
from blindsum.job.table import TableTask

ACTIVATION: Final = "tanh"


def input_width(task: TableTask) -> int:
    """An input for each number and each category, and one for each column being missing."""
    return sum(max(len(column.categories or []), 1) + 1 for column in task.columns.values())


def output_width(task: TableTask) -> int:
    """One output for a number or for two classes, else one for each class."""
    return 1 if task.classes is None or len(task.classes) == 2 else len(task.classes)


def layer_widths(task: TableTask) -> list[int]:
    return [input_width(task), *(task.hidden if task.model == "mlp" else []), output_width(task)]


def initial_tensors(task: TableTask, seed: int) -> dict[str, Singles]:
    """The state dict of an `nn.Sequential` of linear layers with an activation between each two."""
    generator = np.random.default_rng(seed)
    tensors = {}
    for layer, (inputs, outputs) in enumerate(pairwise(layer_widths(task))):
        spread = 1 / math.sqrt(inputs) if task.model == "mlp" else 0.0
        weight = generator.normal(0.0, spread, (outputs, inputs))
        tensors[f"{2 * layer}.weight"] = weight.astype(np.float32)
        tensors[f"{2 * layer}.bias"] = np.zeros(outputs, np.float32)
    return tensors
