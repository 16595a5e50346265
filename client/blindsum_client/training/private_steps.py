"""Training under record or person privacy: one clipped sum, or a round of DP-SGD."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.optim import Optimizer

from blindsum.privacy.randomness import secret_generator
from blindsum_client.training.optimising import constrained, proximal
from blindsum_client.training.units import Padding, Units
from blindsum_client.training.workbench import Workbench
from blindsum_client.work import LocalNoise

# The sum of these units' gradients, each clipped to this bound, on one rank or several.
Clipper: TypeAlias = Callable[[Units, float], torch.Tensor]


def sampled_gradient(
    clipper: Clipper, units: Units, rate: float, bound: float, padding: Padding
) -> torch.Tensor:
    return clipper(units.sample(rate, padding), bound)


def noisy_descent(
    bench: Workbench,
    clipper: Clipper,
    units: Units,
    optimizer: Optimizer,
    noise: LocalNoise,
    bound: float,
    padding: Padding,
) -> None:
    """The optimiser sees only noisy sums, so whatever it makes of them is post-processing."""
    trainable = list(bench.weights.trainable.values())
    sizes = [tensor.numel() for tensor in trainable]
    with proximal(bench), constrained(bench):
        for _ in range(noise.steps):
            total = sampled_gradient(clipper, units, noise.rate, bound, padding)
            draw = secret_generator().normal(0.0, noise.sigma * bound, len(total))
            total += torch.from_numpy(draw).to(total.device)
            total /= noise.expected_units
            for tensor, part in zip(trainable, total.split(sizes), strict=True):
                tensor.grad = torch.empty_like(tensor).copy_(part.view(tensor.shape))
            optimizer.step()
