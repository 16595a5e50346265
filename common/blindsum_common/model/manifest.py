"""A model without torch: a manifest of tensors, and one flat vector of those that train."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from blindsum_common.arrays import Array, Floats, Singles

MAX_VALUES = 2**31

DType: TypeAlias = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]
TensorRole: TypeAlias = Literal["weight", "buffer", "frozen", "local"]


class FixedRow(BaseModel):
    """A row of a table that never changes: an embedding's padding."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    index: int = Field(ge=0)
    values: tuple[FiniteFloat, ...] = ()  # Empty for zeros.


class SpectralVectors(BaseModel):
    """The buffers that hold a weight's leading singular vectors, with its rows along `dim`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    left: str
    right: str
    dim: int = Field(ge=0)


class TensorInfo(BaseModel):
    """A manifest's entry for one tensor.

    By `role`, weights are optimised and buffers are averaged. Frozen and local tensors are sent to
    the sites and never come back, and each site may change its own local ones.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    shape: tuple[Annotated[int, Field(ge=0, le=MAX_VALUES)], ...] = Field(max_length=32)
    dtype: DType
    role: TensorRole
    tied: tuple[str, ...] = ()  # Other names of the same tensor.
    # The flat model knows nothing of these two. They are applied wherever it becomes tensors again:
    # at each site, and in the export. So no noise, optimiser or compression can get round them.
    fixed_rows: tuple[FixedRow, ...] = ()
    spectral: SpectralVectors | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for row in self.fixed_rows:
            rows, width = self.shape if len(self.shape) == 2 else (0, 0)
            if row.index >= rows or len(row.values) not in (0, width):
                raise ValueError(f"a fixed row does not fit {self.name}")
        return self

    @model_serializer(mode="wrap")
    def _omit_unset(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `fixed_rows` and `spectral` when unset, since a manifest may be very long."""
        rare = ("fixed_rows", "spectral")
        return {key: value for key, value in handler(self).items() if value or key not in rare}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize


class Manifest(BaseModel):
    """The names, shapes, types and roles of a model's tensors, without their values."""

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
        shapes = {name: it.shape for it in self.tensors for name in (it.name, *it.tied)}
        for tensor in self.tensors:
            if (pair := tensor.spectral) is None:
                continue
            rows = tensor.shape[pair.dim] if pair.dim < len(tensor.shape) and tensor.size else 0
            found = shapes.get(pair.left), shapes.get(pair.right)
            if not rows or found != ((rows,), (tensor.size // rows,)):
                raise ValueError(f"the singular vectors of {tensor.name} do not fit it")
        return self

    def of(self, *roles: TensorRole) -> list[TensorInfo]:
        """Return the tensors that have any of these roles, in order."""
        return [tensor for tensor in self.tensors if tensor.role in roles]

    @functools.cached_property
    def weight_count(self) -> int:
        return sum(tensor.size for tensor in self.of("weight"))

    @functools.cached_property
    def buffer_count(self) -> int:
        return sum(tensor.size for tensor in self.of("buffer"))

    def spans(self, role: TensorRole) -> Iterator[tuple[TensorInfo, slice]]:
        """Yield each tensor of a role, with its slice of that role's flat vector."""
        start = 0
        for tensor in self.of(role):
            yield tensor, slice(start, start + tensor.size)
            start += tensor.size


class FlatModel:
    """A model's buffers and weights in one array of bytes, as they are sent each round.

    The buffers come first, as float64 so that counters stay exact. The weights are float32.
    """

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
        """Return the length in bytes of a model with this manifest."""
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
        """Yield each weight and buffer, with a writable view of its values in its own shape."""
        for info, span in self.manifest.spans("weight"):
            yield info, self.weights[span].reshape(info.shape)
        for info, span in self.manifest.spans("buffer"):
            yield info, self.buffers[span].reshape(info.shape)


NO_MODEL = Manifest(tensors=())
