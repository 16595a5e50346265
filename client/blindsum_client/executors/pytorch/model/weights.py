"""Moving values between a torch model and the federation's flat vectors."""

from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.torch
import torch
from torch import nn

from blindsum_client.executors.pytorch.model.constraints import padding_rows, reset_fixed_rows
from blindsum_client.executors.pytorch.model.roles import named_tensors
from blindsum_common.arrays import Array, Floats, strides
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.model.spectral import singular_vectors


class Weights:
    """Loads the coordinator's model into a torch model, and reads out what training changed."""

    def __init__(self, model: nn.Module, manifest: Manifest) -> None:
        self._model = model
        self._manifest = manifest
        self.names = {info.name for info in manifest.tensors}
        self.change_length = manifest.weight_count + manifest.buffer_count
        self._received: FlatModel | None = None
        self._first_local: dict[str, torch.Tensor] | None = None
        tensors = named_tensors(model)
        self._fixed_rows = {it.name: it.fixed_rows for it in manifest.tensors if it.fixed_rows}
        self._spectral = {it.name: it.spectral for it in manifest.tensors if it.spectral}
        # The shared weights come first, in the manifest's order.
        self.shared = {info.name: tensors[info.name] for info in manifest.of("weight")}
        self.trainable = self.shared | {
            name: tensor for name, tensor in self.local().items() if tensor.requires_grad
        }

    def receive_model(self, data: Array) -> None:
        """Store the bytes of the global model. `restore` loads them into the torch model."""
        data = np.frombuffer(data, np.uint8)
        if len(data) != FlatModel.size(self._manifest):
            raise InputError("The model's size is not that of its manifest.")
        if self._received is None:
            self._received = FlatModel(self._manifest)
        self._received.data[:] = data

    def receive_frozen(self, data: Array) -> None:
        """Load the frozen tensors, and the initial values of local ones, from safetensors bytes."""
        given = safetensors.torch.load(data.tobytes())
        wanted = {info.name: self._find(info.name) for info in self._manifest.of("frozen", "local")}
        if _forms(given) != _forms(wanted):
            raise InputError("The frozen tensors are not those of the manifest.")
        self._assign(given)
        self._first_local = {info.name: given[info.name] for info in self._manifest.of("local")}

    def hold(self) -> None:
        """Treat the torch model's current values as the model received from the coordinator."""
        self._received = FlatModel(self._manifest)
        self._first_local = {}
        for info, view in self._received.tensors():
            torch.from_numpy(view).copy_(self._find(info.name).detach())
        rows = padding_rows(self._model)
        self._fixed_rows = {name: rows[self._find(name)] for name in self._fixed_rows}

    def restore(self, local: Mapping[str, torch.Tensor] | None) -> None:
        """Reset to the received model, with these local tensors or else their initial values."""
        if self._first_local is None and self._manifest.of("frozen", "local"):
            raise InputError("The frozen tensors have not arrived.")
        with torch.no_grad():
            for tensor, loaded in self._loaded():
                tensor.copy_(loaded)
        self._assign(local or self._first_local or {})
        self._model.zero_grad(set_to_none=True)
        self.hold_padding()
        self.renew_vectors()

    def hold_padding(self) -> None:
        """Reset each embedding's padding rows to their fixed values."""
        for name, rows in self._fixed_rows.items():
            reset_fixed_rows(self._find(name), rows)

    def renew_vectors(self) -> None:
        """Recompute spectral norm's singular vectors from the weights, which costs no privacy."""
        for name, pair in self._spectral.items():
            vectors = singular_vectors(self._find(name).detach().cpu().double().numpy(), pair.dim)
            left, right = map(torch.from_numpy, vectors)
            self._assign({pair.left: left, pair.right: right})

    def local(self) -> dict[str, torch.Tensor]:
        """Return the tensors that never leave the site."""
        return {info.name: self._find(info.name) for info in self._manifest.of("local")}

    def write_change(self, out: Floats) -> None:
        """Write the model's update to `out`: the change in the weights, then in the buffers.

        The change is from the values as they were loaded, so rounding them to a narrower type does
        not count.
        """
        start = 0
        fixed = {self._find(name): rows for name, rows in self._fixed_rows.items()}
        derived = {self._find(n) for it in self._spectral.values() for n in (it.left, it.right)}
        for tensor, loaded in self._loaded():
            change = torch.from_numpy(out[start : start + tensor.numel()])
            now, before = tensor.detach().reshape(-1).cpu(), loaded.reshape(-1)
            for piece in strides(len(change)):
                change[piece].copy_(now[piece]).sub_(before[piece].double())
            if not tensor.requires_grad:
                change[now == before] = 0  # A constant mask may hold infinities.
            for row in fixed.get(tensor, ()):
                change.view(tensor.shape)[row.index] = 0
            if tensor in derived:
                change.zero_()
            start += tensor.numel()

    def _loaded(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each weight and buffer, with its received value converted to the tensor's type."""
        if self._received is None:
            raise InputError("The model has not arrived.")
        for info, view in self._received.tensors():
            tensor, values = self._find(info.name), torch.from_numpy(view)
            yield (
                tensor,
                (values if tensor.is_floating_point() else values.round()).to(tensor.dtype),
            )

    def _assign(self, values: Mapping[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self._find(name).copy_(value)

    def _find(self, name: str) -> torch.Tensor:
        """Look a tensor up by name. It is not cached, since a layer may replace its buffer."""
        path, _, last = name.rpartition(".")
        tensor: torch.Tensor = getattr(self._model.get_submodule(path), last)
        return tensor


def _forms(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
