"""All that a job needs to go on from a finished round, as one safetensors file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import safetensors.numpy
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from blindsum.arrays import Array, Floats
from blindsum.errors import BlindsumError
from blindsum.files import replacing
from blindsum.manifest import FlatModel, Manifest


class Progress(BaseModel):
    version: Literal[1] = 1
    round: int = 0
    last_number: int = 0
    clip: float = 0.0
    averaged: int = 0  # How many rounds are in the average.
    ranges: dict[int, list[float]] = Field(default_factory=dict)  # By kind of sum.
    rounds_done: dict[str, int] = Field(default_factory=dict)  # By site.
    best_score: float | None = None  # Signed so that higher is better.
    evaluations_since_best: int = 0


@dataclass
class Checkpoint:
    progress: Progress
    model: FlatModel
    optimiser: dict[str, Array] = field(default_factory=dict)
    average: Floats | None = None  # Of the weights, over the last rounds.
    statistics: Floats | None = None  # A table's moments, after the deviation of their noise.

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
        prefix = "optimiser."
        return Checkpoint(
            progress,
            FlatModel(self._manifest, tensors["model"]),
            {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)},
            tensors.get("average"),
            tensors.get("statistics"),
        )

    def prune(self, round: int, best_round: int | None) -> None:
        kept = {self.frozen, self._file("round", round), self._file("best", best_round or 0)}
        for path in set(self.path.iterdir()) - kept:
            path.unlink(missing_ok=True)

    def _file(self, kind: str, round: int) -> Path:
        return self.path / f"{kind}-{round}.safetensors"

    def _write(self, kind: str, progress: Progress, tensors: dict[str, Array]) -> None:
        with replacing(self._file(kind, progress.round)) as temporary:
            safetensors.numpy.save_file(
                tensors, temporary, {"progress": progress.model_dump_json()}
            )
