from pathlib import Path

import timm
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum

SIDE = 56  # Twice that of the images. The network was trained on 224, which costs 16 times as much.
MEAN, SPREAD = 0.45, 0.226  # ImageNet's, so that nothing is measured on a site's images.


def network(pretrained: bool) -> nn.Module:
    """A ResNet-18 in which only a new head and the last stage's scales and shifts are trained."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=10)
    model.requires_grad_(False)
    for layer in model.layer4.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(True)
    for tensor in model.fc.parameters():
        nn.init.zeros_(tensor).requires_grad_(True)
    return model.eval()  # Record privacy keeps the statistics of a BatchNorm in eval mode fixed.


def logits(model: nn.Module, images: Tensor) -> Tensor:
    larger = nn.functional.interpolate((images / 255 - MEAN) / SPREAD, SIDE, mode="bilinear")
    model.eval()  # Without record privacy, the statistics would otherwise be trained.
    return model(larger.expand(-1, 3, -1, -1))


class Clothes(blindsum.Task):
    def model(self) -> nn.Module:
        return network(pretrained=False)  # A site downloads nothing: the job brings the weights.

    def data(self, path: Path) -> TensorDataset:
        site = load_file(path)
        return TensorDataset(site["images"], site["labels"])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(logits(model, images), labels, reduction="none")

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        return {"accuracy": logits(model, images).argmax(dim=1) == labels}
