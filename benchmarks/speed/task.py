from pathlib import Path
from typing import Any

import torch
import workload
from torch import Tensor, nn

import blindsum


class Step(blindsum.Task):
    def __init__(self, size: int) -> None:
        self.size = size

    def model(self) -> nn.Module:
        return nn.ParameterDict({"vector": nn.Parameter(torch.zeros(self.size))})

    def data(self, path: Path) -> Any:
        self.step = torch.from_numpy(workload.step_of(int(path.read_text()), self.size))
        return [0]

    def loss(self, model: Any, batch: Any) -> Tensor:
        return -(model["vector"] @ self.step).expand(len(batch))

    def train(self, model: Any, batches: Any, optimizer: Any) -> None:
        model["vector"].data += self.step
