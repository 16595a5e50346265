"""The folder of a job's checkpoints: writing them, finding a whole one, and deleting old ones."""

import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from blindsum_common.algorithms.base import Saved, Snapshot
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.results.summary import Summary
from blindsum_common.storage.files import private_folder, replacing, require_room
from blindsum_server.storage.checkpoint import Checkpoint
from blindsum_server.storage.checkpoint_index import CheckpointIndex, Entry, StoredFile

# The model, the best one, and in float64 two moments and an average.
_MODELS_IN_A_CHECKPOINT = 8
_BLOCK = 256 * 1024
# The kind, the round, and then the serial number with a random suffix, which the first ones lack.
_NAME = re.compile(r"(?:round|best)-\d+(?:-(?P<serial>\d+)-[0-9a-f]+)?\.safetensors")


class Loaded(NamedTuple):
    """The newest checkpoint that is whole, and what was wrong with any later ones."""

    entry: Entry
    checkpoint: Checkpoint
    saved: Saved  # Its summary is as of that checkpoint.
    faults: list[str]


class JobFolder:
    """A job's files, each written before the index names it and deleted after it no longer does."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.has_frozen = bool(manifest.of("frozen", "local"))
        self._manifest = manifest

    def create(self, first: Snapshot, frozen: bytes | None) -> CheckpointIndex:
        """Write what a new job starts from."""
        private_folder(self.path)
        index = CheckpointIndex()
        if frozen:
            stored = self._write(index.frozen.name, lambda path: path.write_bytes(frozen))
            index = CheckpointIndex(frozen=stored)
        return self.save(index, 0, Checkpoint(first))

    def save(
        self,
        index: CheckpointIndex,
        rounds: int,
        checkpoint: Checkpoint,
        best: Snapshot | None = None,
        mid_round: bool = False,
    ) -> CheckpointIndex:
        """Write a checkpoint and any new best model. They count once the new index is stored."""
        ending = f"{rounds + mid_round}-{index.serial + 1}-{secrets.token_hex(4)}.safetensors"
        best_file = index.entries[-1].best if index.entries else None
        if best:
            best_file = self._write(f"best-{ending}", Checkpoint(best).write)
        file = self._write(f"round-{ending}", checkpoint.write)
        return index.extended(Entry(rounds=rounds, file=file, best=best_file, mid_round=mid_round))

    def load(self, index: CheckpointIndex, summary: Summary, *, mid_round: bool) -> Loaded:
        """Read the newest whole checkpoint. Without `mid_round`, it is of a finished round."""
        frozen = None
        if self.has_frozen:
            if fault := self.fault(index.frozen):
                raise self._unusable([fault])
            frozen = np.fromfile(self.path / index.frozen.name, np.uint8)
        faults = []
        for entry in reversed(index.entries):
            if entry.mid_round and not mid_round:
                continue
            if fault := self.fault(entry.file):
                faults.append(fault)
                continue
            checkpoint = self.read(entry.file)
            saved = Saved(checkpoint.summary(summary, entry.rounds), checkpoint.snapshot, frozen)
            return Loaded(entry, checkpoint, saved, faults)
        raise self._unusable(faults)

    def read(self, file: StoredFile) -> Checkpoint:
        return Checkpoint.read(self.path / file.name)

    def fault(self, file: StoredFile) -> str | None:
        """Say so if a file is missing or damaged. Raises StorageError if that cannot be told."""
        path = self.path / file.name
        try:
            with safe_open(path, "numpy"):
                if not file.digest or _digest(path) == file.digest:
                    return None
        except FileNotFoundError:
            if not path.exists():  # safetensors reports a lack of permission in the same way.
                return f"{file.name} is missing"
            raise StorageError(f"Cannot read {path}. Check its owner and mode.") from None
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error}. Check its disk.") from None
        except SafetensorError:
            pass
        return f"{file.name} is damaged"

    def prune(self, index: CheckpointIndex) -> None:
        """Delete the checkpoints that a stored index no longer names.

        Those with a later number stay, since a standby may have written them.
        """
        kept = {file.name for file in index.files}
        for path in self.path.iterdir():
            named = _NAME.fullmatch(path.name)
            if named and path.name not in kept and int(named["serial"] or 0) <= index.serial:
                path.unlink(missing_ok=True)

    def remove_unfinished(self) -> None:
        """Delete what an earlier coordinator was in the middle of writing."""
        for path in self.path.glob(".*"):
            path.unlink(missing_ok=True)

    def require_room(self, sites: int) -> None:
        """Raises StorageError unless a round's uploads, and then its checkpoints, would fit."""
        models = max(sites, _MODELS_IN_A_CHECKPOINT)
        require_room(self.path, models * FlatModel.size(self._manifest) + _BLOCK)

    def _write(self, name: str, write: Callable[[Path], object]) -> StoredFile:
        try:
            with replacing(self.path / name) as temporary:
                write(temporary)
                digest = _digest(temporary)
        except SafetensorError as error:
            raise StorageError(
                f"Cannot write to {self.path}: {error}. If its disk is full, free some space."
            ) from None
        except FileNotFoundError:
            if not self.path.is_dir():
                raise
            # A standby took over while this one was frozen, and removed the unfinished file.
            raise StorageError(f"Another coordinator is writing to {self.path}.") from None
        return StoredFile(name=name, digest=digest)

    def _unusable(self, faults: list[str]) -> BlindsumError:
        return BlindsumError(
            f"No checkpoint of the job is whole: {', and '.join(faults)}. The coordinator's "
            f"operator can copy them from a backup, to jobs/{self.path.name} in its folder"
        )


def _digest(path: Path) -> str:
    hasher = blake3()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            hasher.update(block)
    return hasher.hexdigest()
