from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

import blindsum


class ResNet(blindsum.Task):
    def model(self) -> nn.Module:
        return resnet18(num_classes=10)

    def data(self, path: Path) -> TensorDataset:
        site = load_file(path)
        return TensorDataset(site["images"].expand(-1, 3, -1, -1) / 255, site["labels"])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels, reduction="none")
