"""The optimiser of a round of local steps, and FedProx's pull towards the global model."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from blindsum_client.executors.pytorch.model.constraints import after_each_step
from blindsum_client.executors.pytorch.training.context import TrainingContext


def make_optimizer(
    context: TrainingContext, round: int, state: dict[int, Any] | None = None
) -> Optimizer:
    """Build the task's optimiser, or SGD, at this round's learning rate and with any `state`."""
    training = context.job.training
    rate = training.learning_rate * float(context.task.schedule(round, training.rounds))
    parameters = cast(list[nn.Parameter], list(context.weights.trainable.values()))
    optimizer = context.task.optimizer(parameters, rate) or torch.optim.SGD(parameters, lr=rate)
    if state:
        # The groups stay as they were just made, since they hold this round's learning rate.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizer


def enforcing_constraints(context: TrainingContext) -> contextlib.AbstractContextManager[None]:
    """After each local step, undo what noise and weight decay did to the layers' constraints."""

    def restore_constraints() -> None:
        context.weights.hold_padding()
        if context.job.privacy.per_example:  # The layer's own power iteration is discarded.
            context.weights.renew_vectors()

    return after_each_step(restore_constraints)


@contextlib.contextmanager
def proximal(context: TrainingContext) -> Iterator[None]:
    """Under FedProx, add mu * (w - w_now) to each shared weight's gradient at every step.

    The hook is on all optimisers, since a task's own loop may bring its own.
    """
    training = context.job.training
    if training.algorithm != "fedprox" or not training.mu:
        yield
        return
    anchors = {weight: weight.detach().clone() for weight in context.weights.shared.values()}

    def pull(optimizer: Optimizer) -> list[torch.Tensor]:
        weights = [w for group in optimizer.param_groups for w in group["params"] if w in anchors]
        for weight in weights:
            term = training.mu * (weight.detach() - anchors[weight])
            weight.grad = term if weight.grad is None else term + weight.grad
        return weights

    def before_step(
        optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            pull(optimizer)
            return None

        def pulled() -> Any:
            loss = closure()
            squares = sum((w.detach() - anchors[w]).float().square().sum() for w in pull(optimizer))
            return None if loss is None else loss + training.mu / 2 * squares

        return args[:1], kwargs | {"closure": pulled}

    with register_optimizer_step_pre_hook(before_step):
        yield
