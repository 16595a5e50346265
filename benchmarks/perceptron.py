"""Learning curves of a small perceptron on a tenth of Fashion-MNIST, dealt to ten sites."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fashion import files
from harness import JOBS, module, simulate, watching
from safetensors.numpy import save_file
from torch import Tensor

JOB = JOBS / "perceptron" / "job.toml"
SITES = 10
ROWS = 6_000  # The first training images, which the sites share.
HELD_OUT = 10_000  # The last training images, which choose every setting.


@dataclass(frozen=True)
class Curves:
    """Accuracy after each round."""

    held_out: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)


class Federation:
    def __init__(self, source: Path, folder: Path) -> None:
        images, labels = files.read(source, "train")
        self.images, self.labels = images[:ROWS], labels[:ROWS]
        self._folder = folder
        self._held_out = _tensors(images[-HELD_OUT:], labels[-HELD_OUT:])
        self._test = _tensors(*files.read(source, "t10k"))
        self._model = module(JOB.parent / "task.py").Perceptron().model()

    def deal(
        self, shares: Sequence[np.ndarray], slow: Collection[int] = (), delay: float = 0.0
    ) -> dict[str, Path]:
        """A site for each share of row numbers. A slow one waits `delay` seconds for each row."""
        sites = {}
        for n, rows in enumerate(shares):
            sites[f"site{n}"] = path = self._folder / f"site{n}-{delay}.safetensors"
            wait = np.array([delay if n in slow else 0.0])
            save_file(
                {"images": self.images[rows], "labels": self.labels[rows], "delay": wait}, path
            )
        return sites

    def train(self, sites: Mapping[str, Path], training: Mapping[str, Any]) -> Curves:
        curves = Curves()

        def score(weights: dict[str, Tensor]) -> None:
            self._model.load_state_dict(weights)
            curves.held_out.append(self._accuracy(*self._held_out))
            curves.test.append(self._accuracy(*self._test))

        with watching(score):
            simulate(JOB, sites, {f"training.{key}": value for key, value in training.items()})
        return curves

    @torch.no_grad()
    def _accuracy(self, images: Tensor, labels: Tensor) -> float:
        return (self._model(images).argmax(dim=1) == labels).double().mean().item()


def _tensors(images: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.tensor(images) / 255, torch.tensor(labels)
