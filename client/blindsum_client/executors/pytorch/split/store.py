"""A party's part of a vertical job's model: a safetensors file for each of the last two rounds."""

from pathlib import Path

import safetensors.torch
import torch

from blindsum_client.executors.interface import WorkError
from blindsum_common.storage.files import replacing

_FORMAT = "1"


def newest_part(folder: Path) -> Path | None:
    return max(folder.glob("part-*.safetensors"), key=lambda it: int(it.stem[5:]), default=None)


def save_part(folder: Path, round: int, tensors: dict[str, torch.Tensor], task: str) -> None:
    """Save a round's tensors, and delete all other rounds but the one before.

    That one stays because the coordinator may never record this one.
    """
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(_path(folder, round)) as temporary:
        safetensors.torch.save_file(copies, temporary, {"format": _FORMAT, "task": task})
    kept = {_path(folder, round), _path(folder, round - 1)}
    for path in set(folder.glob("part-*.safetensors")) - kept:
        path.unlink()


def load_part(folder: Path, round: int | None, task: str) -> dict[str, torch.Tensor]:
    """Load the tensors saved for a round, or the newest if `round` is None.

    Raises WorkError if they are missing, or were saved for another `task`.
    """
    path = newest_part(folder) if round is None else _path(folder, round)
    if path is None or not path.exists():
        raise WorkError(
            "checkpoint",
            f"{folder} lacks this party's part of the model. Restore it, or train again.",
        )
    with safetensors.safe_open(path, "pt") as file:
        if file.metadata() != {"format": _FORMAT, "task": task}:
            raise WorkError(
                "checkpoint", f"{path} is of a job with another [task], or of a newer Blindsum."
            )
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def _path(folder: Path, round: int) -> Path:
    return folder / f"part-{round}.safetensors"
