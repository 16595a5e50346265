from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum


class Heart(blindsum.Task):
    def model(self) -> nn.Module:
        return nn.Linear(13, 1)

    def data(self, path: Path) -> TensorDataset:
        site = load_file(path)
        return TensorDataset(site["features"], site["labels"])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        features, labels = batch
        logits = model(features)[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        features, labels = batch
        return {"accuracy": (model(features)[:, 0] > 0) == labels.bool()}
