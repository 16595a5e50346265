"""One party's modules in a vertical job, and the loss at the label holder."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from blindsum_client.executors.pytorch.model.loading import TaskCode
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.tabular.network import input_width
from blindsum_common.tasks.api import SplitTask
from blindsum_common.tasks.vertical import VerticalTask


def build_part(task: VerticalTask, party: str, code: TaskCode | None) -> nn.ModuleDict:
    """Build a party's modules: `bottom` if it has columns, and `top` if it has the labels.

    Their initial weights are secret, since whoever knows them can invert an embedding.
    """
    part = nn.ModuleDict()
    width = task.width
    inputs = input_width(task.table_of(party))
    with seeded(None, torch.device("cpu")):
        custom = code.construct(code.task_class(SplitTask)) if code else SplitTask()
        if inputs:
            built_in = _layers([inputs, width, width] if task.model == "mlp" else [inputs, width])
            part["bottom"] = _checked(custom.bottom(party, inputs, width), built_in, inputs, width)
        if party == task.label_holder:
            built_in = _layers([width, task.outputs])
            if task.model == "mlp":
                built_in = nn.Sequential(nn.ReLU(), *_layers([*task.hidden, task.outputs]))
            part["top"] = _checked(custom.top(width, task.outputs), built_in, width, task.outputs)
    if not any(weight.requires_grad for weight in part.parameters()):
        raise InputError(f"The modules of {party} have no weights to train. Give them a layer.")
    return part


def split_loss(
    outputs: torch.Tensor, target: torch.Tensor, job: Job, reduction: str = "mean"
) -> torch.Tensor:
    """Return the squared error for a numeric target, or the cross-entropy for classes.

    Under label DP the loss is corrected for the known chance that a label was flipped (Patrini et
    al. 2017), so that the model's probabilities are those of the true labels.
    """
    if target.is_floating_point():
        return functional.mse_loss(outputs[:, 0], target, reduction=reduction)
    if (epsilon := job.privacy.label_epsilon) is None:
        return functional.cross_entropy(outputs, target, reduction=reduction)
    gain = math.expm1(epsilon)
    seen = (1 + gain * outputs.softmax(dim=1)) / (outputs.shape[1] + gain)
    return functional.nll_loss(seen.log(), target, reduction=reduction)


def _layers(widths: list[int]) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _checked(custom: object, built_in: nn.Module, inputs: int, outputs: int) -> nn.Module:
    """Return the custom module, or else the built-in one, after checking its output's shape."""
    module = built_in if custom is None else custom
    if not isinstance(module, nn.Module):
        raise InputError(f"A SplitTask returned {type(module).__name__}, not a torch.nn.Module.")
    with torch.no_grad():
        shape = list(module.eval()(torch.zeros(2, inputs)).shape)
    if shape != [2, outputs]:
        raise InputError(
            f"A module of the SplitTask maps [2, {inputs}] to {shape}. It must give [2, {outputs}]."
        )
    return module
