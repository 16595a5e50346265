"""What stays at a site between rounds: local tensors, and the optimiser's state."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel

from blindsum_common.errors import InputError
from blindsum_common.model.manifest import Manifest
from blindsum_common.storage.files import private_folder, replacing

_FORMAT = "1"
# A coordinator that is killed can lose two rounds: the one in progress, and the one being saved.
_ROUNDS_KEPT = 3


@dataclass(frozen=True)
class LocalTrainingState:
    """The state that a site keeps from one round: its local tensors and optimiser state."""

    local: dict[str, torch.Tensor]
    optimizer: dict[int, dict[str, Any]]

    @classmethod
    def copy_of(
        cls, local: Mapping[str, torch.Tensor], optimizer: Mapping[int, Mapping[str, Any]]
    ) -> Self:
        """Copy live tensors and optimiser state to the CPU, so that training cannot change them."""
        return cls(
            {name: _copy(tensor) for name, tensor in local.items()},
            {
                index: {key: _copy(value) for key, value in state.items()}
                for index, state in optimizer.items()
            },
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return every tensor, under the name that it has in the saved file."""
        return {f"local/{name}": tensor for name, tensor in self.local.items()} | {
            f"optimizer/{index}/{key}": value
            for index, state in self.optimizer.items()
            for key, value in state.items()
            if isinstance(value, torch.Tensor)
        }

    def has_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in self.tensors().values())


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu().contiguous().clone()
    if value is None or isinstance(value, int | float | str):
        return value
    raise InputError(
        f"training.keep_optimizer_state cannot keep a {type(value).__name__}. "
        "Use an optimiser whose state is tensors and numbers."
    )


class Origin(BaseModel):
    """What a saved round says of its job, so that it can be exported after the job has ended."""

    job: dict[str, Any]
    tied: dict[str, tuple[str, ...]]  # Each local tensor's other names in the state dict.

    @classmethod
    def of(cls, job: str | bytes, manifest: Manifest) -> Self:
        return cls(job=json.loads(job), tied={it.name: it.tied for it in manifest.of("local")})


class LocalStateStore:
    """Stores a safetensors file for each of the last few rounds whose update was released."""

    def __init__(self, folder: Path, origin: Origin | None = None) -> None:
        """`origin` is saved with each round."""
        self._folder = folder
        self._origin = origin

    def origin(self, round: int) -> Origin | None:
        """Load the origin of a saved round. The first release saved none."""
        with safetensors.safe_open(self._path(round), "pt") as file:
            text = (file.metadata() or {}).get("origin")
        return None if text is None else Origin.model_validate_json(text)

    def newest(self, up_to: int) -> LocalTrainingState | None:
        """Load the state of the latest saved round that is not after `up_to`, if there is one."""
        rounds = [round for round in self.rounds() if round <= up_to]
        if not rounds:
            return None
        path = self._path(rounds[-1])
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise InputError(f"{path} was written by another version of Blindsum.")
            plain = json.loads(metadata["optimizer"])
            kept = LocalTrainingState({}, {int(index): state for index, state in plain.items()})
            for name in file.keys():  # noqa: SIM118
                section, _, rest = name.partition("/")
                if section == "local":
                    kept.local[rest] = file.get_tensor(name).clone()
                else:
                    index, _, key = rest.partition("/")
                    kept.optimizer[int(index)][key] = file.get_tensor(name).clone()
        return kept

    def save(self, round: int, kept: LocalTrainingState) -> None:
        """Save a round's state, and delete all but the last few rounds up to it."""
        plain = {
            index: {k: v for k, v in state.items() if not isinstance(v, torch.Tensor)}
            for index, state in kept.optimizer.items()
        }
        private_folder(self._folder)
        with replacing(self._path(round)) as temporary:
            metadata = {"format": _FORMAT, "optimizer": json.dumps(plain)}
            if self._origin:
                metadata["origin"] = self._origin.model_dump_json()
            safetensors.torch.save_file(kept.tensors(), temporary, metadata)
        # Any later round dates from before the coordinator rolled back to this one.
        wanted = [each for each in self.rounds() if each <= round][-_ROUNDS_KEPT:]
        for each in set(self.rounds()) - set(wanted):
            self._path(each).unlink()

    def rounds(self) -> list[int]:
        """Return the saved rounds, in order."""
        files = self._folder.glob("kept-*.safetensors")
        return sorted(int(file.stem.removeprefix("kept-")) for file in files)

    def _path(self, round: int) -> Path:
        return self._folder / f"kept-{round}.safetensors"
