"""The state of a job that trains, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from blindsum_common.algorithms.base import Snapshot, Step
from blindsum_common.arrays import Array, Floats
from blindsum_common.compression.base import RoundCodec
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.transport.public_input import Patch


class ContributionScore(BaseModel):
    """How well the groups that a site was in agreed with the others."""

    model_config = ConfigDict(frozen=True)

    score: float = 0.0
    rounds: int = 0
    low_rounds: int = 0  # In a row.


class Progress(BaseModel):
    """The part of the state that is stored as JSON."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    round: int = 0
    clip: float = 0.0
    averaged: int = 0  # How many rounds are in the average.
    least_ranges: tuple[float, ...] = ()  # For the next sum of updates, by segment.
    step: float = 0.0  # The norm of the last change in the weights.
    signal: tuple[float, ...] = ()  # See `monitor.signal_in`.
    least_loss: float | None = None
    best_score: float | None = None  # Signed so that higher is better.
    best_noise: float = 0.0
    evaluations: int = 0
    evaluations_since_best: int = 0  # In a row, and each clearly worse than it.
    skipped: int = 0  # Rounds in which too few groups opened.
    contributions: Mapping[str, ContributionScore] = Field(default_factory=dict)
    suspended: tuple[str, ...] = ()
    reputations: Mapping[str, float] = Field(default_factory=dict)  # RFFL's.
    due: str = ""  # The evaluation that comes next, if one does.
    stopped: str = ""  # Why training ended early.

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class TrainingState:
    """All that training needs in order to take its next step."""

    progress: Progress
    model: FlatModel
    optimiser: Mapping[str, Array] = field(default_factory=dict)
    average: Floats | None = None  # Of the weights, over the last rounds.
    statistics: Floats | None = None  # A table's moments, after the deviation of their noise.
    # Until skew is assessed: their noise, the number of sites in their sum, and then the counts.
    histograms: Floats | None = None
    histories: Mapping[str, Array] = field(default_factory=dict)  # FoolsGold's, by site.
    codec_memory: Mapping[str, Array] = field(default_factory=dict)  # Picks the next projection.

    # The rest is not in a snapshot. It comes from the job's summary, or is done without.
    frozen: Array | None = None
    patches: tuple[Patch, ...] = ()  # After a restart, sites get the whole model.
    assessed: bool = False
    in_round: bool = False  # Whether the round that has been trained waits for its evaluation.
    metrics_round: int | None = None
    peak_round: int | None = None

    def result(self) -> FlatModel:
        """The model that the job would end with now."""
        if self.average is None:
            return self.model
        model = FlatModel(self.model.manifest, self.model.data.copy())
        model.weights[:] = self.average
        return model

    def snapshot(self) -> Snapshot:
        optional = {
            "average": self.average,
            "statistics": self.statistics,
            "histograms": self.histograms,
        }
        arrays = {name: array for name, array in optional.items() if array is not None}
        arrays |= {f"optimiser.{name}": array for name, array in self.optimiser.items()}
        arrays |= {f"history.{site}": array for site, array in self.histories.items()}
        arrays |= {f"coding.{name}": array for name, array in self.codec_memory.items()}
        return Snapshot({"model": self.model.data, **arrays}, self.progress.model_dump_json())

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, manifest: Manifest) -> Self:
        arrays = snapshot.arrays

        def under(prefix: str) -> dict[str, Array]:
            return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

        return cls(
            Progress.model_validate_json(snapshot.fields),
            FlatModel(manifest, arrays["model"]),
            under("optimiser."),
            arrays.get("average"),
            arrays.get("statistics"),
            arrays.get("histograms"),
            under("history."),
            under("coding."),
        )


@dataclass(frozen=True, kw_only=True)
class TrainingStep(Step):
    """A sum of model updates, with the public draws by which it is compressed."""

    codec: RoundCodec
    random: np.random.Generator
