"""The narrower copy of a model that a site trains under `submodel`."""

import copy
import operator
import re

import torch
from torch import fx, nn
from torch.nn.modules.conv import _ConvNd

from blindsum_client.executors.failures import TASK_ERRORS, summary
from blindsum_common.compression.submodel import layers, submodel_error
from blindsum_common.model.manifest import Manifest

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Steps that treat all units or channels alike, however many there are.
_PLAIN_MODULES = ("activation", "dropout", "pooling", "padding")
_PLAIN_CALLS = re.compile(
    "relu_?|leaky_relu|elu|gelu|silu|tanh|sigmoid|(log_)?softmax|dropout([123]d)?|flatten|float"
    "|(adaptive_)?(max|avg)_pool[123]d|add|sub|mul|truediv"
)


def require_sequential_model(model: nn.Module, manifest: Manifest) -> None:
    """Trace the model, and raise InputError unless it is a plain chain of layers.

    The manifest's shapes alone do not show a skip connection, or a size written into the code.
    """
    wanted = [layer.weight.name for layer in layers(manifest)]
    try:
        nodes = fx.Tracer().trace(model).nodes
    except TASK_ERRORS as error:
        raise submodel_error(f"its forward pass cannot be traced ({summary(error)})") from None
    called: list[str] = []
    for node in nodes:
        if node.op in ("placeholder", "output") or _is_size(node):
            continue
        module = model.get_submodule(str(node.target)) if node.op == "call_module" else None
        straight = sum(not _is_size(given) for given in node.all_input_nodes) == 1
        grouped = isinstance(module, _ConvNd) and module.groups != 1
        if straight and type(module) in _LAYERS and not grouped:
            called.append(f"{node.target}.weight")
        elif not straight or (0 < len(called) < len(wanted) and not _is_plain(node, module)):
            raise submodel_error(
                f"its step {node.name!r} joins branches or depends on a layer's width"
            )
    if called != wanted:
        raise submodel_error(
            "its layers do not run once each, in the order in which they are defined"
        )


def narrow_copy(model: nn.Module, narrow: Manifest) -> nn.Module:
    """Return a copy of the model with zeroed parameters of the shapes in `narrow`."""
    model = copy.deepcopy(model)
    for info in narrow.tensors:
        path, _, last = info.name.rpartition(".")
        layer = model.get_submodule(path)
        whole: torch.Tensor = getattr(layer, last)
        setattr(layer, last, nn.Parameter(whole.new_zeros(info.shape)))
        if isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
    return model


def _is_size(node: fx.Node) -> bool:
    """Return whether a traced step only reads a tensor's shape."""
    if node.target is operator.getitem:
        return _is_size(node.all_input_nodes[0])
    return node.target == "size" or (node.target is getattr and node.args[1] == "shape")


def _is_plain(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether a traced step works on any number of units or channels."""
    if module is not None:
        family = type(module).__module__.removeprefix("torch.nn.modules.")
        alike = family in _PLAIN_MODULES and not isinstance(module, nn.GLU)
        return alike or type(module) in (nn.Flatten, nn.Identity)
    name = str(getattr(node.target, "__name__", node.target))
    if name in ("view", "reshape"):
        return node.args[2:] == (-1,) and isinstance(node.args[1], fx.Node)
    return bool(_PLAIN_CALLS.fullmatch(name))
