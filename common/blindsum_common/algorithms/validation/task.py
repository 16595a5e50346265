"""The `[task]` table of a job of kind `evaluate`, with the model that travels in it."""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.algorithms.studies.grouping import MOST_GROUPS, group_column
from blindsum_common.arrays import Singles
from blindsum_common.errors import InputError
from blindsum_common.settings.aggregation import MAX_MEMBERS
from blindsum_common.settings.columns import Column, Schema, match_key
from blindsum_common.settings.data import with_data
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.toml import AnyCase, Name, Section
from blindsum_common.tabular.network import table_manifest
from blindsum_common.tabular.preprocessing import Preprocessing

MOST_WEIGHTS = 500_000
MOST_THRESHOLDS = 20


class Trained(Section):
    """A model, and who trained it or any model that it started from.

    Sites cannot check who did, and no guarantee rests on it.
    """

    preprocessing: Preprocessing
    # Every tensor as little-endian float32, in base64. Empty in a job's published settings.
    weights: str = Field("", max_length=6 * MOST_WEIGHTS)
    dataset: Name
    sites: list[Name] = Field(max_length=MAX_MEMBERS)
    validation: float = Field(ge=0, le=0.9)
    # Why the units that were held out cannot be found again, if they cannot.
    split_lost: Literal["", "simulated", "not simulated", "earlier release"] = ""

    @staticmethod
    def encoded(preprocessing: Preprocessing, tensors: Mapping[str, Singles]) -> str:
        """A model's tensors in the form of `weights`."""
        names = [info.name for info in table_manifest(preprocessing.task).tensors]
        values = np.concatenate([tensors[name].ravel() for name in names])
        if len(values) > MOST_WEIGHTS:
            raise InputError(
                f"The model has {len(values):,} weights, and a job can carry {MOST_WEIGHTS:,}. "
                "Let each site fetch it and run `blindsum evaluate`, or train a smaller one."
            )
        return base64.b64encode(values.astype("<f4").tobytes()).decode()

    @cached_property
    def _values(self) -> bytes:
        try:
            return base64.b64decode(self.weights, validate=True)
        except ValueError:
            return b""

    def tensors(self) -> dict[str, Singles]:
        """Decode the weights. Raises InputError unless they are those of the model's network."""
        infos = table_manifest(self.preprocessing.task).tensors
        sizes = [info.size for info in infos]
        if len(self._values) != 4 * sum(sizes):
            raise InputError("The job's weights do not fit its model. Submit its file again.")
        pieces = np.split(np.frombuffer(self._values, "<f4"), np.cumsum(sizes)[:-1])
        return {it.name: piece.reshape(it.shape) for it, piece in zip(infos, pieces, strict=True)}

    @property
    def why_none_held_out(self) -> str:
        """Why the sites that trained the model have nothing to score. Empty if they have."""
        if not self.validation:
            return "the model, or one that it started from, was trained with validation = 0"
        return {
            "": "",
            "simulated": "the model was trained in a simulation, which holds out other units "
            "than real sites do",
            "not simulated": "the model was trained at real sites, and only they know which "
            "units they held out",
            "earlier release": "the model was trained by an earlier release, whose held-out "
            "units cannot be found again",
        }[self.split_lost]


@dataclass(frozen=True)
class _Schema:
    columns: Mapping[str, Column]
    target: str
    outcome: Column

    @property
    def described(self) -> Mapping[str, Column]:
        return {**self.columns, self.target: self.outcome}


class EvaluateTask(StudyTask):
    """Scores of a finished table model, on units that did not train it."""

    kind: Annotated[Literal["evaluate"], AnyCase]
    model: str = Field(min_length=1, max_length=1000)  # The id of its job, once it is resolved.
    by: str | None = None
    columns: dict[str, Column] = Field(default_factory=dict)  # For `by`, if the model lacks it.
    thresholds: list[float] | None = None
    trained: Trained = Field(repr=False)  # The SDK fills it in.

    @model_validator(mode="before")
    @classmethod
    def _require_model(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and "trained" not in raw:
            raise ValueError(
                "a job of this kind is for `job submit`, `job plan`, `simulate` and `client "
                'check`, and needs model = "a job\'s id or a results folder"'
            )
        return raw

    @model_validator(mode="after")
    def _check(self) -> Self:
        model = self.trained.preprocessing.task
        known = {match_key(name) for name in model.described}
        for name, column in self.columns.items():
            if column.missing:  # The model's expressions would read those cells as NULL.
                raise ValueError(
                    f"remove `missing` from {name!r}. A value that is in none of its categories "
                    'is in the group "missing"'
                )
            if match_key(name) in known:
                raise ValueError(
                    f"the model already describes {name!r}, so remove it from [task.columns]. "
                    "For other groups of its values, derive a column under [data.derive]"
                )
            if len(self.columns) > 1 or match_key(name) != match_key(self.by or ""):
                raise ValueError("[task.columns] should give the categories of `by`, and no more")
        if self.by and match_key(self.by) == match_key(model.target):
            raise ValueError(f"by = {self.by!r} is the model's target. Name another column")
        group_column(self.by, self.schema_at("").columns)
        if problem := thresholds_problem(self.thresholds, len(model.outcome.groups)):
            raise ValueError(problem)
        return self

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Hold out the model's own share, so that each site's coins pick the same units."""
        raw = super().defaults(raw)
        trained = raw["task"].get("trained")
        if not (isinstance(trained, dict) and isinstance(raw.get("training"), dict)):
            return raw
        share = 0 if trained.get("split_lost") else trained.get("validation", 0)
        return raw | {"training": raw["training"] | {"validation": share}}

    def schema_at(self, site: str) -> Schema:
        """The model's columns and then `by`, with the model's own derivations and cohort."""
        model = self.trained.preprocessing.task
        columns = _Schema({**model.columns, **self.columns}, model.target, model.outcome)
        return with_data(columns, self.trained.preprocessing.data)

    @property
    def shows_sites(self) -> bool:
        return self.by is not None and group_column(self.by, self.schema_at("").columns) is None

    def separates_sites(self, job: JobSettings) -> bool:
        """Sites that trained and sites that did not are summed apart, and either may be one."""
        trainers = self.trainers(job)
        if self.shows_sites or job.sites is None:
            return self.shows_sites or bool(trainers)
        return 0 < len(trainers.intersection(job.sites)) < len(job.sites)

    def trainers(self, job: JobSettings) -> frozenset[str]:
        """The sites at which this job's dataset trained the model."""
        return frozenset(self.trained.sites if job.dataset == self.trained.dataset else ())

    def caveats(self, job: JobSettings) -> list[str]:
        """What the submitter should know of the rows that will be scored, before any is read."""
        found, cohort = [], self.trained.preprocessing.data.where
        if cohort and job.data.where not in (None, cohort):
            found.append(f"Rows must pass both data.where and the model's own filter: {cohort}")
        trainers = self.trainers(job)
        if job.training.validation and trainers.intersection(job.sites or trainers):
            found.append(
                "A site that trained finds its held-out units by their person's ID, or else by "
                "their cells. If those have changed since, it also scores rows that trained."
            )
        return found

    def problem(self, job: JobSettings) -> str | None:
        sites, why = job.sites or [], self.trained.why_none_held_out
        if not math.isclose(job.training.validation, 0 if why else self.trained.validation):
            return "training.validation should be that of the model"
        if job.sites is not None and len(sites) < job.min_sites:
            return (
                f"sites names {len(sites)}, but a sum needs {job.min_sites}. To validate at one "
                'site, name it beside others, such as those that trained, and set task.by = "site".'
                f" Each site then has figures of its own{job.advice_for(len(sites))}"
            )
        if why and sites and self.trainers(job).issuperset(sites):
            return f"all these sites trained the model, and {why}. Add a site that did not train"
        if self.shows_sites and len(sites) > MOST_GROUPS:
            return f'by = "site" takes up to {MOST_GROUPS} sites. List some in sites = [...]'
        return super().problem(job)


def thresholds_problem(thresholds: list[float] | None, classes: int) -> str | None:
    """Say what is wrong with the thresholds that were asked for, for a model of so many classes."""
    if thresholds and classes != 2:
        return "thresholds are for a model of two classes. Remove them"
    if len(thresholds or []) > MOST_THRESHOLDS:
        return f"give at most {MOST_THRESHOLDS} thresholds"
    if not all(1e-6 <= threshold <= 1 - 1e-6 for threshold in thresholds or []):
        return "a threshold is a probability between 0 and 1, such as 0.2"
    return None


def without_weights(job: dict[str, Any]) -> dict[str, Any]:
    """A job's settings as members may see them who may not fetch the model that it evaluates."""
    if "trained" not in job["task"]:
        return job
    return job | {"task": job["task"] | {"trained": job["task"]["trained"] | {"weights": ""}}}
