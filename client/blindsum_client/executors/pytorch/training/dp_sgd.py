"""Training under record or person privacy: one clipped sum, or a round of DP-SGD."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.optim import Optimizer

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import constrained, proximal
from blindsum_client.executors.units import Padding, Units
from blindsum_common.privacy.randomness import secret_generator

# The sum of these units' gradients, each clipped to this bound, on one rank or several.
Clipper: TypeAlias = Callable[[Units, float], torch.Tensor]


def sampled_gradient(
    clipper: Clipper, units: Units, rate: float, bound: float, padding: Padding
) -> torch.Tensor:
    return clipper(units.sample(rate, padding), bound)


def noisy_descent(
    context: TrainingContext,
    clipper: Clipper,
    units: Units,
    optimizer: Optimizer,
    noise: LocalNoise,
    bound: float,
    padding: Padding,
) -> None:
    """The optimiser sees only noisy sums, so whatever it makes of them is post-processing."""
    trainable = list(context.weights.trainable.values())
    sizes = [tensor.numel() for tensor in trainable]
    with proximal(context), constrained(context):
        for _ in range(noise.steps):
            total = sampled_gradient(clipper, units, noise.rate, bound, padding)
            draw = secret_generator().normal(0.0, noise.sigma * bound, len(total))
            total += torch.from_numpy(draw).to(total.device)
            total /= noise.expected_units
            for tensor, part in zip(trainable, total.split(sizes), strict=True):
                tensor.grad = torch.empty_like(tensor).copy_(part.view(tensor.shape))
            optimizer.step()
