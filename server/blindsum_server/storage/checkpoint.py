"""All that a job needs to go on from a finished round, as one safetensors file."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import safetensors.numpy
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.storage.files import replacing, storing
from blindsum_common.transport.public_input import Patch

# The model, the best one, and in float64 two moments and an average.
_MODELS_IN_A_CHECKPOINT = 8
_BLOCK = 256 * 1024


class Contribution(BaseModel):
    score: float = 0.0
    rounds: int = 0
    low_rounds: int = 0  # In a row.


class Progress(BaseModel):
    version: Literal[1] = 1
    round: int = 0
    last_number: int = 0
    clip: float = 0.0
    averaged: int = 0  # How many rounds are in the average.
    ranges: dict[int, list[float]] = Field(default_factory=dict)  # By kind of sum.
    expected_norm: float = 0.0  # Of the next total of training, for a narrow ring.
    step: float = 0.0  # The norm of the last change in the weights.
    signal: list[float] = Field(default_factory=list)  # See `monitor.note_signal`.
    least_loss: float | None = None
    rounds_done: dict[str, int] = Field(default_factory=dict)  # By site.
    best_score: float | None = None  # Signed so that higher is better.
    best_noise: float = 0.0
    evaluations: int = 0
    evaluations_since_best: int = 0  # In a row, and each clearly worse than it.
    skipped: int = 0  # Rounds in which too few groups opened.
    contributions: dict[str, Contribution] = Field(default_factory=dict)
    suspended: list[str] = Field(default_factory=list)
    reputations: dict[str, float] = Field(default_factory=dict)  # RFFL's.


@dataclass
class Checkpoint:
    progress: Progress
    model: FlatModel
    optimiser: dict[str, Array] = field(default_factory=dict)
    average: Floats | None = None  # Of the weights, over the last rounds.
    statistics: Floats | None = None  # A table's moments, after the deviation of their noise.
    histories: dict[str, Array] = field(default_factory=dict)  # FoolsGold's, by site.
    coding: dict[str, Array] = field(default_factory=dict)  # What picks the next projection.
    patches: tuple[Patch, ...] = ()  # Not stored: after a restart, sites get the whole model.

    def result(self) -> FlatModel:
        """The model that the job would end with now."""
        if self.average is None:
            return self.model
        model = FlatModel(self.model.manifest, self.model.data.copy())
        model.weights[:] = self.average
        return model


class JobFolder:
    """A file is written before the database names it, and deleted after it no longer does."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.frozen = path / "frozen.safetensors"
        self._manifest = manifest

    def save(self, checkpoint: Checkpoint) -> None:
        optional = {"average": checkpoint.average, "statistics": checkpoint.statistics}
        tensors = {name: array for name, array in optional.items() if array is not None}
        tensors |= {f"optimiser.{name}": array for name, array in checkpoint.optimiser.items()}
        tensors |= {f"history.{site}": array for site, array in checkpoint.histories.items()}
        tensors |= {f"coding.{name}": array for name, array in checkpoint.coding.items()}
        self._write("round", checkpoint.progress, {"model": checkpoint.model.data, **tensors})

    def save_best(self, progress: Progress, model: FlatModel) -> None:
        self._write("best", progress, {"model": model.data})

    def load(self, round: int, kind: Literal["round", "best"] = "round") -> Checkpoint:
        path = self._file(kind, round)
        try:
            with safe_open(path, "numpy") as file:
                progress = Progress.model_validate_json(file.metadata()["progress"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, ValueError) as error:
            raise BlindsumError(f"The checkpoint {path.name} cannot be read: {error}") from None

        def under(prefix: str) -> dict[str, Array]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        return Checkpoint(
            progress,
            FlatModel(self._manifest, tensors["model"]),
            under("optimiser."),
            tensors.get("average"),
            tensors.get("statistics"),
            under("history."),
            under("coding."),
        )

    def needed(self, round: int, best_round: int | None) -> list[Path]:
        if not self._manifest.tensors:
            return []
        best = [self._file("best", best_round)] if best_round else []
        return [self._file("round", round), *best, *filter(Path.exists, [self.frozen])]

    def prune(self, round: int, best_round: int | None) -> None:
        """Later rounds stay: a standby may have written them while this coordinator was frozen."""
        for path in set(self.path.iterdir()).difference(self.needed(round, best_round)):
            number = path.stem.rpartition("-")[2]
            if path.name.startswith(".") or not number.isdecimal() or int(number) <= round:
                path.unlink(missing_ok=True)

    def require_room(self, sites: int) -> None:
        """Raises StorageError unless a round's uploads, and then its checkpoints, would fit."""
        models = max(sites, _MODELS_IN_A_CHECKPOINT)
        with storing(self.path), tempfile.TemporaryFile(dir=self.path) as file:
            for _ in range(models * FlatModel.size(self._manifest) // _BLOCK + 2):
                file.write(bytes(_BLOCK))

    def _file(self, kind: str, round: int) -> Path:
        return self.path / f"{kind}-{round}.safetensors"

    def _write(self, kind: str, progress: Progress, tensors: dict[str, Array]) -> None:
        try:
            with replacing(self._file(kind, progress.round)) as temporary:
                metadata = {"progress": progress.model_dump_json()}
                safetensors.numpy.save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise StorageError(
                f"Cannot write to {self.path}: {error}. If its disk is full, free some space."
            ) from None
        except FileNotFoundError:
            if not self.path.is_dir():
                raise
            # A standby took over while this one was frozen, and pruned the unfinished file.
            raise StorageError(f"Another coordinator is writing to {self.path}.") from None
