"""A model without torch: a manifest of tensors, and one flat vector of those that train."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from blindsum.arrays import Array, Floats, Singles

MAX_VALUES = 2**31

DType: TypeAlias = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]
TensorRole: TypeAlias = Literal["weight", "buffer", "frozen", "local"]


class TensorInfo(BaseModel):
    """Weights are optimised and buffers averaged. Frozen and local tensors are only sent out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    shape: tuple[Annotated[int, Field(ge=0, le=MAX_VALUES)], ...] = Field(max_length=32)
    dtype: DType
    role: TensorRole
    tied: tuple[str, ...] = ()  # Other names of the same tensor.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    tensors: tuple[TensorInfo, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [name for tensor in self.tensors for name in (tensor.name, *tensor.tied)]
        if len(set(names)) < len(names):
            raise ValueError("two tensors have one name")
        if self.tensors and not self.weight_count:
            raise ValueError("the model has no trainable weights to share")
        if sum(tensor.size for tensor in self.tensors) > MAX_VALUES:
            raise ValueError(f"the model is over the limit of {MAX_VALUES:,} values")
        return self

    def of(self, *roles: TensorRole) -> list[TensorInfo]:
        return [tensor for tensor in self.tensors if tensor.role in roles]

    @functools.cached_property
    def weight_count(self) -> int:
        return sum(tensor.size for tensor in self.of("weight"))

    @functools.cached_property
    def buffer_count(self) -> int:
        return sum(tensor.size for tensor in self.of("buffer"))

    def spans(self, role: TensorRole) -> Iterator[tuple[TensorInfo, slice]]:
        """Where each tensor of a role lies in that role's flat vector."""
        start = 0
        for tensor in self.of(role):
            yield tensor, slice(start, start + tensor.size)
            start += tensor.size


class FlatModel:
    """What travels each round: buffers as float64, so counters stay exact, then float32 weights."""

    def __init__(self, manifest: Manifest, data: Array | None = None) -> None:
        split = 8 * manifest.buffer_count
        self.manifest = manifest
        self.data = np.empty(self.size(manifest), np.uint8) if data is None else data
        if self.data.dtype != np.uint8 or self.data.shape != (self.size(manifest),):
            raise ValueError("these bytes are not a model of this manifest")
        self.buffers: Floats = self.data[:split].view("<f8")
        self.weights: Singles = self.data[split:].view("<f4")

    @staticmethod
    def size(manifest: Manifest) -> int:
        return 8 * manifest.buffer_count + 4 * manifest.weight_count

    @classmethod
    def from_tensors(cls, manifest: Manifest, tensors: Mapping[str, Array]) -> Self:
        model = cls(manifest)
        for info, view in model.tensors():
            if np.shape(tensors[info.name]) != info.shape:  # NumPy would broadcast it.
                raise ValueError(f"{info.name} does not have the shape {info.shape}")
            view[...] = tensors[info.name]
        return model

    def tensors(self) -> Iterator[tuple[TensorInfo, Array]]:
        """Shaped views of the weights and buffers."""
        for info, span in self.manifest.spans("weight"):
            yield info, self.weights[span].reshape(info.shape)
        for info, span in self.manifest.spans("buffer"):
            yield info, self.buffers[span].reshape(info.shape)
