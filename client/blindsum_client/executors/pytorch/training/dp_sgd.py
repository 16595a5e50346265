"""A round of local steps under record or person privacy: DP-SGD (Abadi et al. 2016)."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.optim import Optimizer

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import enforcing_constraints, proximal
from blindsum_client.executors.units import Units
from blindsum_common.privacy.randomness import secret_generator

# The sum of these units' gradients, each clipped to this bound, on one rank or several.
Clipper: TypeAlias = Callable[[Units, float], torch.Tensor]


def dp_sgd(
    context: TrainingContext,
    clipper: Clipper,
    units: Units,
    optimizer: Optimizer,
    noise: LocalNoise,
    bound: float,
) -> None:
    """Take the steps. The optimiser sees only noisy sums, so all it does is post-processing."""
    trainable = list(context.weights.trainable.values())
    sizes = [tensor.numel() for tensor in trainable]
    with proximal(context), enforcing_constraints(context):
        for _ in range(noise.steps):
            total = clipper(units.sample(noise.rate), bound)
            draw = secret_generator().normal(0.0, noise.sigma * bound, len(total))
            total += torch.from_numpy(draw).to(total.device)
            total /= noise.expected_units
            for tensor, part in zip(trainable, total.split(sizes), strict=True):
                tensor.grad = torch.empty_like(tensor).copy_(part.view(tensor.shape))
            optimizer.step()
