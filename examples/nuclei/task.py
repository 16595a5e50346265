from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import blindsum

CROP = 64


def block(inputs: int, outputs: int) -> nn.Module:
    first, second = (nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
    for layer in first, second:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16)])
        self.bottom = block(16, 16)
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = images.contiguous(memory_format=torch.channels_last), []
        for layer in self.down:
            skips.append(layer(features))
            features = functional.max_pool2d(skips[-1], 2)
        features = self.bottom(features)
        for layer in self.up:
            larger = functional.interpolate(features, scale_factor=2)
            features = layer(torch.cat([larger, skips.pop()], dim=1))
        return self.head(features)[:, 0]


def read(path: Path) -> tuple[Tensor, Tensor]:
    """An image, scaled by its own pixels alone, and its mask."""
    image = torch.tensor(np.asarray(Image.open(path).convert("RGB"))).permute(2, 0, 1).float()
    mask = np.asarray(Image.open(path.parent.parent / "masks" / path.name).convert("L")) > 127
    return (image - image.mean()) / (image.std() + 1), torch.tensor(mask)


def crop(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    top, left = (int(torch.randint(size - CROP + 1, ())) for size in mask.shape)
    rows, columns = slice(top, top + CROP), slice(left, left + CROP)
    return image[:, rows, columns], mask[rows, columns]


class Nuclei(blindsum.Task):
    def model(self) -> nn.Module:
        return UNet()

    def data(self, path: Path) -> list[tuple[Tensor, Tensor]]:
        return [read(file) for file in sorted(path.glob("images/*.png"))]

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, masks = batch
        if model.training:  # Validation sees whole images.
            images, masks = map(torch.stack, zip(*map(crop, images, masks), strict=True))
        losses = functional.binary_cross_entropy_with_logits(
            model(images), masks.float(), reduction="none"
        )
        return losses.mean(dim=(1, 2))

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, masks = batch
        found = model(images) > 0
        shared, sizes = (found & masks).sum(dim=(1, 2)), found.sum((1, 2)) + masks.sum((1, 2))
        return {"dice": torch.where(sizes > 0, 2 * shared / sizes, 1.0)}

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, learning_rate)

    def schedule(self, round: int, rounds: int) -> float:
        return min(1.0, 3 * (rounds - round + 1) / rounds)
