"""A round of local steps under record or person privacy: DP-SGD (Abadi et al. 2016)."""

from collections.abc import Callable

import numpy as np
import torch
from torch.optim import Optimizer

from blindsum_client.executors.interface import LocalNoise
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.optimising import enforcing_constraints, proximal
from blindsum_common.privacy.randomness import secret_generator


def dp_sgd(
    context: TrainingContext,
    clipped_sum: Callable[[float], torch.Tensor],
    optimizer: Optimizer,
    noise: LocalNoise,
    bound: float,
) -> None:
    """Take the steps. The optimiser sees only noisy sums, so all it does is post-processing.

    `clipped_sum` samples units at a rate, and adds up their gradients, each clipped to `bound`.
    """
    trainable = list(context.weights.trainable.values())
    sizes = [tensor.numel() for tensor in trainable]
    generator, draw = secret_generator(), np.empty(sum(sizes))
    with proximal(context), enforcing_constraints(context):
        for _ in range(noise.steps):
            total = clipped_sum(noise.rate)
            generator.standard_normal(out=draw)
            total.add_(torch.from_numpy(draw).to(total.device), alpha=noise.sigma * bound)
            total /= noise.expected_units
            for tensor, part in zip(trainable, total.split(sizes), strict=True):
                tensor.grad = torch.empty_like(tensor).copy_(part.view(tensor.shape))
            optimizer.step()
