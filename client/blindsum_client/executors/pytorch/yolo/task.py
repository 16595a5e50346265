"""Ultralytics' model and loss as a `Task`. Its trainer, and all that comes with it, never runs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blindsum_client.executors.pytorch.model.batches import pick
from blindsum_client.executors.pytorch.yolo.augmenting import augment
from blindsum_client.executors.pytorch.yolo.images import NO_BOX, Example, YoloImages, network_input
from blindsum_client.executors.pytorch.yolo.library import ultralytics
from blindsum_client.executors.pytorch.yolo.matching import CONFIDENCE, f1
from blindsum_client.executors.pytorch.yolo.network import build_detector
from blindsum_common.errors import InputError
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.yolo import YoloTask

_MAX_GRADIENT_NORM = 10.0
_WEIGHT_DECAY = 5e-4
# A site takes few steps in all, so Adam must soon forget the scale of its first gradients.
_BETAS = (0.9, 0.95)
_WARM_UP = 0.1  # As a share of the rounds.
_SUPPRESSED_OVERLAP = 0.7


class Detection(Task):
    """The built-in object detection task. `shapes` are those of the job's tensors."""

    def __init__(
        self, spec: YoloTask, shapes: Mapping[str, Sequence[int]], registered: Path | None = None
    ) -> None:
        ultralytics("nn.tasks")  # Fails at once if Ultralytics is missing.
        self._spec = spec
        self._shapes = shapes
        self._registered = registered  # As in `YoloFolder`.

    def model(self) -> nn.Module:
        model: nn.Module = build_detector(self._spec, self._shapes)
        return model

    def data(self, path: Path) -> YoloImages:
        try:
            return YoloImages(path, self._spec, self._registered)
        except InputError as error:  # The administrator must correct the folder, not its snapshot.
            raise InputError(str(error).replace(str(path), str(self._registered or path))) from None

    def loss(self, model: nn.Module, batch: Example) -> torch.Tensor:
        images = network_input(batch)
        output = _forward(model, images)
        heads = output if model.training else output[1]
        each = (
            _summed_loss(model, pick(heads, n), images, batch.boxes[n : n + 1], batch.labelled[n])
            for n in range(len(images))
        )
        return torch.stack(list(each))

    def metrics(self, model: nn.Module, batch: Example) -> Mapping[str, torch.Tensor]:
        found = ultralytics("utils.nms").non_max_suppression(
            _forward(model, network_input(batch))[0],
            CONFIDENCE,
            _SUPPRESSED_OVERLAP,
            max_time_img=60,  # Past this it would return nothing for the remaining images.
        )
        return {"f1": torch.tensor(list(map(f1, found, batch.boxes, batch.labelled)))}

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer:
        given = list(parameters)
        groups = [
            {"params": [it for it in given if it.dim() > 1], "weight_decay": _WEIGHT_DECAY},
            {"params": [it for it in given if it.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, _BETAS, fused=True)

    def schedule(self, round: int, rounds: int) -> float:
        """Warm up, then decay linearly, so that BatchNorm's statistics catch up at the end."""
        peak = max(_WARM_UP * rounds, 1)
        return min(round / peak, (rounds + 1 - round) / (rounds + 1 - peak))

    def train(
        self, model: nn.Module, batches: Iterable[Example], optimizer: torch.optim.Optimizer
    ) -> None:
        for batch in batches:
            images, boxes = augment(network_input(batch), batch.boxes, self._spec.augment)
            optimizer.zero_grad()
            heads = _forward(model, images)
            _summed_loss(model, heads, images, boxes, batch.labelled[0]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
            optimizer.step()


def _forward(model: nn.Module, images: torch.Tensor) -> Any:
    return model(images.contiguous(memory_format=torch.channels_last))


def _summed_loss(
    model: Any, heads: Any, images: torch.Tensor, boxes: torch.Tensor, labelled: torch.Tensor
) -> torch.Tensor:
    criterion = model.init_criterion()
    # Objects of a class that this site does not label must not be learnt as background.
    criterion.one2many.class_weights = criterion.one2one.class_weights = labelled.view(1, 1, -1)
    real = boxes[..., 0] != NO_BOX
    height, width = images.shape[2:]
    corners = boxes[real][:, 1:] / boxes.new_tensor([width, height, width, height])
    low, high = corners.chunk(2, 1)
    targets = {
        "batch_idx": real.nonzero()[:, 0],
        "cls": boxes[real][:, 0],
        "bboxes": torch.cat([(low + high) / 2, high - low], 1),
    }
    total: torch.Tensor = criterion(heads, targets)[0].sum()
    return total
