from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import blindsum


class Points(Dataset[tuple[Tensor, Tensor]]):
    """Made up on request, so that a million devices' data take no memory."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        point = torch.randn(10, generator=torch.Generator().manual_seed(index))
        return point, point.sum()


class Line(blindsum.Task):
    def model(self) -> nn.Module:
        return nn.Linear(10, 1)

    def data(self, path: Path) -> Points:
        return Points(int(path.read_text()))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return (model(batch[0])[:, 0] - batch[1]).square()
