"""Running BatchNorm and InstanceNorm on fixed statistics, under record or person privacy.

In eval mode such a layer is an affine map of each example alone, so a pretrained model can keep it.
Its statistics are frozen tensors of the job, like every buffer under these units of privacy.

The layer's class is swapped for a subclass that is always in eval mode. Its tensors, their names,
its hooks and its own `forward` stay as they are. The guarantee does not rest on this: each example
is computed alone, on copies of the tensors, whatever a layer does.
"""

from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

Norm: TypeAlias = _BatchNorm | _InstanceNorm


def _constant(value: bool) -> property:
    """Return an attribute that ignores writes, and hides any entry in the object's dictionary."""
    return property(lambda _: value, lambda _, __: None)


class FixedStatistics:
    """A mixin for a normalisation layer that always uses its stored statistics."""

    training = _constant(False)
    track_running_stats = _constant(True)

    def _apply_instance_norm(self: Any, values: torch.Tensor) -> torch.Tensor:
        """InstanceNorm's own kernel writes its statistics back, rounded, even in eval mode."""
        return functional.batch_norm(
            values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def has_statistics(layer: Norm) -> bool:
    """Return whether the layer keeps statistics that would travel with the job, frozen.

    A lazy layer has none that count, since it changes its class when it first runs.
    """
    if isinstance(layer, LazyModuleMixin) or not layer.track_running_stats:
        return False
    stored = layer.state_dict(keep_vars=True)
    return all(
        name in stored and not stored[name].requires_grad
        for name in ("running_mean", "running_var")
    )


def fix_statistics(model: nn.Module) -> None:
    """Fix for good the statistics of each normalisation layer that its author put in eval mode.

    That is one in eval mode now, or one that the model's own `train` method keeps in it.
    """
    layers = [it for it in model.modules() if isinstance(it, Norm) and has_statistics(it)]
    _fix_those_in_eval_mode(layers)
    if any(layer.training for layer in layers):
        model.train()
        _fix_those_in_eval_mode(layers)


def _fix_those_in_eval_mode(layers: list[Norm]) -> None:
    for layer in layers:
        if not (layer.training or isinstance(layer, FixedStatistics)):
            kind = type(layer)
            names = {"__module__": kind.__module__}
            layer.__class__ = type(kind.__name__, (FixedStatistics, kind), names)
