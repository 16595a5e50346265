"""All that a job needs in order to go on from a finished round, as one safetensors file."""

import json
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from blindsum_common.algorithms.base import Saved, Snapshot
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.results.summary import Summary
from blindsum_common.storage.files import replacing, storing

_VERSION = "2"
# Version 1 has one JSON object for both parts of a checkpoint, and numbers the queries from 1.
_VERSION_1_QUERIES = (
    "statistics",
    "training",
    "evaluation",
    "final evaluation",
    "histograms",
    "distances",
)
# The model, the best one, and in float64 two moments and an average.
_MODELS_IN_A_CHECKPOINT = 8
_BLOCK = 256 * 1024


class Checkpoint(NamedTuple):
    """An algorithm's state, and as JSON what the coordinator has learnt from the job's sums."""

    snapshot: Snapshot
    history: str = "{}"


class JobFolder:
    """A job's checkpoints.

    A file is written before the database names it, and deleted after it no longer does.
    """

    def __init__(self, path: Path, study: Study) -> None:
        self.path = path
        self.frozen = path / "frozen.safetensors"
        self._study = study

    def save(self, round: int, checkpoint: Checkpoint) -> None:
        self._write(self._file("round", round), checkpoint)

    def save_best(self, round: int, snapshot: Snapshot) -> None:
        self._write(self._file("best", round), Checkpoint(snapshot))

    def load(self, round: int, kind: Literal["round", "best"] = "round") -> Checkpoint:
        path = self._file(kind, round)
        try:
            with safe_open(path, "numpy") as file:
                metadata = _migrated(file.metadata())
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, ValueError) as error:
            raise BlindsumError(f"The checkpoint {path.name} cannot be read: {error}") from None
        return Checkpoint(Snapshot(arrays, metadata["state"]), metadata["history"])

    def saved(self, summary: Summary, latest: Snapshot, best: Snapshot | None = None) -> Saved:
        """Put snapshots together with the rest of what an algorithm is restored from."""
        frozen = np.fromfile(self.frozen, np.uint8) if self.frozen.exists() else None
        return Saved(summary, latest, frozen, best)

    def needed(self, round: int, best_round: int | None) -> list[Path]:
        """The files that the job needs after this round. A vertical job's are at its parties."""
        if self._study.job.vertical:
            return []
        best = [self._file("best", best_round)] if best_round else []
        return [self._file("round", round), *best, *filter(Path.exists, [self.frozen])]

    def prune(self, round: int, *best_rounds: int | None) -> None:
        """Delete all but this round's files, the last one's, and these best models.

        The last round's may be in use by a fetch. Later rounds stay, since a standby may have
        written them.
        """
        kept = {self._file("round", round - 1)}
        kept.update(path for best in best_rounds for path in self.needed(round, best))
        for path in set(self.path.iterdir()) - kept:
            number = path.stem.rpartition("-")[2]
            if path.name.startswith(".") or not number.isdecimal() or int(number) <= round:
                path.unlink(missing_ok=True)

    def require_room(self, sites: int) -> None:
        """Raises StorageError unless a round's uploads, and then its checkpoints, would fit."""
        models = max(sites, _MODELS_IN_A_CHECKPOINT)
        with storing(self.path), tempfile.TemporaryFile(dir=self.path) as file:
            for _ in range(models * FlatModel.size(self._study.manifest) // _BLOCK + 2):
                file.write(bytes(_BLOCK))

    def _file(self, kind: str, round: int) -> Path:
        return self.path / f"{kind}-{round}.safetensors"

    def _write(self, path: Path, checkpoint: Checkpoint) -> None:
        snapshot = checkpoint.snapshot
        metadata = {"version": _VERSION, "state": snapshot.fields, "history": checkpoint.history}
        # safetensors writes an array's memory as it lies.
        arrays = {name: np.asarray(it, order="C") for name, it in snapshot.arrays.items()}
        try:
            with replacing(path) as temporary:
                safetensors.numpy.save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise StorageError(
                f"Cannot write to {self.path}: {error}. If its disk is full, free some space."
            ) from None
        except FileNotFoundError:
            if not self.path.is_dir():
                raise
            # A standby took over while this one was frozen, and pruned the unfinished file.
            raise StorageError(f"Another coordinator is writing to {self.path}.") from None


def _migrated(metadata: dict[str, str]) -> dict[str, str]:
    if "progress" in metadata:
        history = json.loads(metadata["progress"])
        ranges = history["ranges"].items()
        history["ranges"] = {_VERSION_1_QUERIES[int(kind) - 1]: it for kind, it in ranges}
        return {"state": metadata["progress"], "history": json.dumps(history)}
    if metadata.get("version") != _VERSION:
        raise ValueError("a newer Blindsum wrote it. Upgrade this one.")
    return metadata
