"""Federated dropout (Caldas et al. 2018): a narrower network, cut from a chain of layers."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blindsum_common.arrays import Floats
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import FlatModel, Manifest, TensorInfo

_STEPS = 4096


@dataclass(frozen=True)
class Layer:
    """The tensors of one linear or convolutional layer."""

    weight: TensorInfo
    bias: TensorInfo | None = None


def submodel_error(why: str) -> InputError:
    """Return the error for a model that `submodel` cannot narrow."""
    return InputError(
        "submodel needs a plain chain of two or more linear or convolutional layers, but "
        f'{why}. Use compression.method = "topk", which works on any model.'
    )


def layers(manifest: Manifest) -> list[Layer]:
    """Group a manifest's tensors into layers. Raises InputError unless they form a chain."""
    found: list[Layer] = []
    for info in manifest.tensors:
        if info.role != "weight" or info.tied or not info.size:
            raise submodel_error(f"{info.name!r} is not a weight of one layer that trains")
        outputs = found[-1].weight.shape[0] if found else 1
        if len(info.shape) > 1 and not info.shape[1] % outputs:
            found.append(Layer(info))
        elif found and not found[-1].bias and info.shape == (outputs,):
            found[-1] = Layer(found[-1].weight, info)
        else:
            raise submodel_error(f"{info.name!r} does not follow from the layer before it")
    if len(found) < 2:
        raise submodel_error("this model has no hidden layer")
    return found


def narrowed(manifest: Manifest, factor: float) -> Manifest:
    """Return the widest network with at most 1 / `factor` of the weights, or else the narrowest."""
    chain = layers(manifest)

    def keeping(share: int) -> Manifest:
        hidden = [max(layer.weight.shape[0] * share // _STEPS, 1) for layer in chain[:-1]]
        return Manifest(tensors=tuple(_tensors(chain, [*hidden, chain[-1].weight.shape[0]])))

    most = manifest.weight_count / factor
    return keeping(
        bisect.bisect(range(1, _STEPS + 1), most, key=lambda share: keeping(share).weight_count)
    )


def _tensors(chain: Sequence[Layer], widths: Sequence[int]) -> Iterator[TensorInfo]:
    before, kept = 1, 1
    for layer, width in zip(chain, widths, strict=True):
        outputs, inputs, *kernel = layer.weight.shape
        yield layer.weight.model_copy(update={"shape": (width, inputs // before * kept, *kernel)})
        if layer.bias:
            yield layer.bias.model_copy(update={"shape": (width,)})
        before, kept = outputs, width


class Submodel:
    """A random choice of hidden units, which maps between the whole network and a narrow one.

    Weights are scaled up to make up for the inputs that they have lost.
    """

    def __init__(self, whole: Manifest, narrow: Manifest, random: np.random.Generator) -> None:
        self._whole, self._narrow = whole, narrow
        spans = {info.name: span for info, span in whole.spans("weight")}
        places, scales = [], []
        before, kept = 1, np.zeros(1, int)
        for layer, cut in zip(layers(whole), layers(narrow), strict=True):
            outputs, span = layer.weight.shape[0], spans[layer.weight.name]
            units = np.sort(random.choice(outputs, cut.weight.shape[0], replace=False))
            # After a flattening, each channel is a run of inputs.
            grid = np.arange(span.start, span.stop).reshape(outputs, before, -1)
            places.append(grid[np.ix_(units, kept)].ravel())
            scales.append(np.full(cut.weight.size, before / len(kept)))
            if layer.bias:
                places.append(spans[layer.bias.name].start + units)
                scales.append(np.ones(len(units)))
            before, kept = outputs, units
        self._places, self._scales = np.concatenate(places), np.concatenate(scales)

    def cut(self, model: FlatModel) -> FlatModel:
        """Return the narrow model, with the chosen units' weights."""
        narrow = FlatModel(self._narrow)
        narrow.weights[:] = model.weights[self._places] * self._scales
        return narrow

    def expand(self, change: Floats) -> Floats:
        """Map a change in the narrow model to the whole one, with zeros for the other weights."""
        weights = np.zeros(self._whole.weight_count)
        weights[self._places] = change / self._scales
        return weights
