from itertools import pairwise
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum


class Perceptron(blindsum.Task):
    def __init__(self, hidden: list[int]) -> None:
        self.widths = [784, *hidden, 10]

    def model(self) -> nn.Module:
        layers = [it for pair in pairwise(self.widths) for it in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *layers[:-1])

    def data(self, path: Path) -> TensorDataset:
        site = load_file(path)
        return TensorDataset(site["images"] / 255, site["labels"])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"accuracy": model(batch[0]).argmax(dim=1) == batch[1]}
