import time
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import Dataset

import blindsum


class Images(Dataset[tuple[Tensor, Tensor]]):
    """The file's `delay`, in seconds for each example, stands in for a slow machine."""

    def __init__(self, path: Path) -> None:
        site = load_file(path)
        self._examples = list(zip(site["images"] / 255, site["labels"], strict=True))
        self._delay = site["delay"].item()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self._delay:
            time.sleep(self._delay)
        return self._examples[index]


class Perceptron(blindsum.Task):
    def model(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def data(self, path: Path) -> Images:
        return Images(path)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels, reduction="none")
