from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum


class Fashion(blindsum.Task):
    def model(self) -> nn.Module:
        first = nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
        second = nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
        head = nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)
        return nn.Sequential(*first, *second, *head)

    def data(self, path: Path) -> TensorDataset:
        site = load_file(path)
        return TensorDataset(site["images"] / 255, site["labels"])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels, reduction="none")

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": model(images).argmax(dim=1) == labels}
