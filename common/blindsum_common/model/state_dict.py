"""Between a submitted or exported state dict and the coordinator's flat model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, deserialize

from blindsum_common.arrays import Array
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.model.spectral import singular_vectors


def read_initial(manifest: Manifest, path: Path) -> tuple[FlatModel, bytes | None]:
    """The first model, and a safetensors file of the tensors that are only sent out, if any."""
    _load_types(manifest)
    try:
        tensors = safetensors.numpy.load_file(path)
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The initial weights are not a safetensors file: {error}") from None
    found = {name: (tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()}
    if found != {info.name: (info.shape, info.dtype) for info in manifest.tensors}:
        raise InputError("The initial weights do not have the manifest's names, shapes and types.")
    model = FlatModel.from_tensors(manifest, tensors)
    if not (np.isfinite(model.weights).all() and np.isfinite(model.buffers).all()):
        raise InputError("The initial weights or buffers are not all finite. Check the model.")
    fixed = {info.name: tensors[info.name] for info in manifest.of("frozen", "local")}
    return model, safetensors.numpy.save(fixed) if fixed else None


def read_fixed(manifest: Manifest, data: bytes) -> dict[str, Array]:
    """The tensors in the file that `read_initial` made. `safetensors.numpy.load` lacks bfloat16."""
    _load_types(manifest)
    found = dict(deserialize(data))
    return {
        info.name: np.frombuffer(found[info.name]["data"], info.dtype).reshape(info.shape)
        for info in manifest.of("frozen", "local")
    }


def state_dict(model: FlatModel, fixed: Mapping[str, Array]) -> dict[str, Array]:
    """Every tensor in its own type, under each of its names, so that strict loading works."""
    _load_types(model.manifest)
    tensors = dict(fixed)
    for info, view in model.tensors():
        whole = "float" not in info.dtype
        tensors[info.name] = np.asarray(np.rint(view) if whole else view).astype(
            info.dtype, copy=False
        )
    firsts = {name: it.name for it in model.manifest.tensors for name in (it.name, *it.tied)}
    for info in model.manifest.tensors:
        if info.fixed_rows:
            tensors[info.name] = table = tensors[info.name].copy()
            for row in info.fixed_rows:
                table[row.index] = row.values or 0
        if pair := info.spectral:
            vectors = singular_vectors(tensors[info.name], pair.dim)
            for name, vector in zip((pair.left, pair.right), vectors, strict=True):
                tensors[firsts[name]] = vector.astype(tensors[firsts[name]].dtype)
    return {name: tensors[first] for name, first in firsts.items()}


def _load_types(manifest: Manifest) -> None:
    """Teach NumPy the name bfloat16, which takes a second, only for a model that has the type."""
    if any(info.dtype == "bfloat16" for info in manifest.tensors):
        import ml_dtypes  # noqa: F401
