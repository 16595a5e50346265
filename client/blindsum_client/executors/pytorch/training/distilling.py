"""Distillation: a student learns the public set's soft labels, and a teacher gives new ones."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from blindsum_client.executors.failures import TASK_ERRORS, summary
from blindsum_client.executors.pytorch.model.constraints import padding_held
from blindsum_client.executors.pytorch.model.roles import named_tensors, tensor_info
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_common.arrays import Array, Floats, all_finite
from blindsum_common.compression import soft_labels
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest

_BATCH = 128
_LEARNING_RATE = 1e-3


def with_public_set(
    model: nn.Module, network: Manifest, path: Path
) -> tuple[Manifest, dict[str, torch.Tensor]]:
    """Read and check the public inputs at `path`, for a job that distils this model.

    Returns the job's manifest, and the tensors that it adds to the network's: the public inputs and
    soft labels of zero.
    """
    remedy = 'Save the model\'s inputs with safetensors.torch.save_file({"inputs": tensor}, path).'
    try:
        given = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read compression.public, {path}: {error}. {remedy}") from None
    if len(given) != 1:
        raise InputError(f"{path} holds {len(given)} tensors, and should hold one. {remedy}")
    (inputs,) = given.values()
    if not inputs.dim() or len(inputs) < 2 or not inputs.isfinite().all():
        raise InputError(f"{path} should hold two or more inputs, all finite. {remedy}")
    try:
        shape = _predict(model, inputs[:2]).shape
    except TASK_ERRORS as error:
        raise InputError(f"The model fails on {path}: {summary(error)}. {remedy}") from None
    if len(shape) != 2 or shape[0] != 2 or shape[1] < 2:
        raise InputError(
            f"distill needs a classifier that gives a logit for each class, but two inputs gave "
            f'the shape {list(shape)}. Use compression.method = "topk".'
        )
    info = tensor_info([soft_labels.INPUTS], inputs, "frozen")
    extra = {soft_labels.INPUTS: inputs, soft_labels.LABELS: torch.zeros(len(inputs), shape[1])}
    return soft_labels.distill_manifest(network, info, shape[1]), extra


def train_student(
    model: nn.Module, job: Job, fixed: Mapping[str, torch.Tensor], labels: torch.Tensor
) -> None:
    """Reset the model to its initial weights, and train it on the public set's soft labels.

    It uses the job's seed, and reads nothing that is not public.
    """
    device = next(model.parameters()).device
    with torch.no_grad():
        for name, tensor in named_tensors(model).items():
            tensor.copy_(fixed.get(name, tensor))  # A tied tensor is there under one name.
    if not labels.any():  # No round has finished.
        return
    # Noise can take soft labels below zero, and clipping shrinks them.
    targets = functional.normalize(labels.clamp(min=0), p=1).to(device)
    inputs = fixed[soft_labels.INPUTS]
    optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    model.train()
    with seeded(job.seed, device), torch.enable_grad(), padding_held(model):
        for _ in range(job.compression.student_epochs):
            for rows in torch.randperm(len(inputs)).tensor_split(max(len(inputs) // _BATCH, 1)):
                optimizer.zero_grad()
                functional.cross_entropy(_logits(model, inputs[rows]), targets[rows]).backward()
                optimizer.step()


class Distiller:
    """A site's side of distillation.

    The student stands in for the global model, so local training and scoring work as in any job.
    """

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self._fixed: dict[str, torch.Tensor] = {}
        self._labels = torch.zeros(0)
        self._stale = True

    def load(self, name: str, data: Array) -> None:
        """Take a public input: the frozen tensors, or else the current soft labels."""
        self._stale = True
        if name == "frozen":
            self._fixed = safetensors.torch.load(data.tobytes())
            # Whatever is not set from these could be left from training on the site's rows.
            if not self._context.weights.names <= self._fixed.keys():
                raise InputError("The frozen tensors are not those of the manifest.")
        else:
            self._labels = torch.from_numpy(data.view("<f4").copy())

    def refresh(self) -> None:
        """Retrain the student if any input has changed, so that all sites start from one model."""
        if self._stale:
            self._labels = self._labels.reshape(len(self._fixed[soft_labels.INPUTS]), -1)
            train_student(self._context.model, self._context.job, self._fixed, self._labels)
            self._context.weights.hold()
            self._stale = False

    def write_change(self, out: Floats) -> None:
        """Write to `out` the trained model's predictions on the public set, minus the labels."""
        chunks = self._fixed[soft_labels.INPUTS].split(_BATCH)
        try:
            found = torch.cat([_predict(self._context.model, chunk) for chunk in chunks])
            np.copyto(out, (found - self._labels).reshape(-1).numpy())
            if not all_finite(out):
                raise ArithmeticError("the soft labels were not finite")
        except TASK_ERRORS as error:
            self._context.tolerate(error, 1)
            out[:] = 0


@torch.no_grad()
def _predict(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return _logits(model.eval(), inputs).softmax(dim=-1).cpu()


def _logits(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    first = next(model.parameters())
    dtype = first.dtype if inputs.is_floating_point() else inputs.dtype
    logits: torch.Tensor = model(inputs.to(first.device, dtype))
    return logits.float()
