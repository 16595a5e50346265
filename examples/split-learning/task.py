from torch import Tensor, nn

import blindsum


class Pixels(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        """A numeric column gives two inputs: its value, and whether it is missing."""
        return inputs[:, ::2].reshape(-1, 1, 8, 8)


class Digits(blindsum.SplitTask):
    def bottom(self, party: str, inputs: int, width: int) -> nn.Module:
        convolution = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(Pixels(), *convolution, nn.Flatten(), nn.Linear(256, width))

    def top(self, width: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, outputs))
