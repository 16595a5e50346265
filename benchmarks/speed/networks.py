from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum


class Images(blindsum.Task):
    """An MLP or a CNN, on random images of Fashion-MNIST's shape."""

    def __init__(self, network: str) -> None:
        self.network = network

    def model(self) -> nn.Module:
        if self.network == "MLP":
            return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        layers: list[nn.Module] = []
        for shape in ((1, 16, 8, 2, 2), (16, 32, 4, 2)):
            layers += [nn.Conv2d(*shape), nn.Tanh(), nn.MaxPool2d(2, 1)]
        return nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)
        )

    def data(self, path: Path) -> TensorDataset:
        return TensorDataset(torch.rand(4096, 1, 28, 28), torch.randint(10, (4096,)))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
