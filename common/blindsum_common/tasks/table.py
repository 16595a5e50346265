"""The `[task]` table of a job of kind `table`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, PlainValidator, Tag, model_validator

from blindsum_common.settings.columns import (
    MAX_CATEGORIES,
    MAX_COLUMNS,
    Bound,
    Column,
    Groups,
    Schema,
    Value,
    check_either,
    match_key,
)
from blindsum_common.settings.job import ExecutorName, JobSettings, TaskSection
from blindsum_common.settings.toml import AnyCase, fold, is_unset
from blindsum_common.tasks.start import Start
from blindsum_common.text import listing

MAX_CLASSES = 1_000
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1_000


def _check_class_weights(value: object) -> object:
    if value is None or (value := fold(value)) == "balanced":
        return value
    if not isinstance(value, dict) or not value:
        raise ValueError('should be "balanced", or a weight by class, such as { yes = 5 }')
    for label, weight in value.items():
        if type(weight) not in (int, float) or not _LEAST_WEIGHT <= weight <= _MOST_WEIGHT:
            raise ValueError(
                f"the weight of {label!r} should be a number from {_LEAST_WEIGHT} to "
                f"{_MOST_WEIGHT:,}, without quotes"
            )
    return {str(label): float(weight) for label, weight in value.items()}


def _form_of_start(value: object) -> str:
    is_resolved = isinstance(value, Start) or (isinstance(value, dict) and "inputs" in value)
    return "<resolved>" if is_resolved else "<reference>"


ClassWeights = Annotated[
    Literal["balanced"] | dict[str, float] | None, PlainValidator(_check_class_weights)
]
# A job file has the reference. What is submitted has the `Start` that it was resolved to.
StartingPoint = Annotated[
    Annotated[str, Field(min_length=1), Tag("<reference>")] | Annotated[Start, Tag("<resolved>")],
    Discriminator(_form_of_start),
]


class Target(TaskSection):
    """What is predicted from a table, and the hidden layers of an MLP that predicts it."""

    target: str = Field(min_length=1)
    classes: Groups | None = None
    min: Bound | None = None
    max: Bound | None = None
    missing: list[Value] = Field(default_factory=list)
    hidden: list[Annotated[int, Field(ge=1, le=4096)]] = Field(
        default_factory=lambda: [32], min_length=1, max_length=8
    )

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        check_either(self.classes, "classes", self.min, self.max)
        if self.classes is not None and not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"classes must list from 2 to {MAX_CLASSES:,} classes")
        return self

    def check_columns(self, columns: dict[str, Column], *ids: str) -> None:
        if sum(len(column.groups) for column in columns.values()) > MAX_CATEGORIES:
            raise ValueError(f"over {MAX_CATEGORIES:,} categories in all; leave out rare ones")
        seen = {*map(match_key, (self.target, *ids))}
        for name in columns:
            if match_key(name) in seen:
                role, place = (" or the id", "its party") if ids else ("", "[task.columns]")
                raise ValueError(
                    f"{name!r} is the target{role} or is listed twice (case and spaces do not "
                    f"count); remove it from {place}"
                )
            seen.add(match_key(name))

    @property
    def outcome(self) -> Column:
        """The target, described like any other column."""
        return Column(min=self.min, max=self.max, categories=self.classes, missing=self.missing)

    @property
    def metric_names(self) -> list[str]:
        if self.classes is None:
            return ["loss", "rmse"]
        return ["loss", "accuracy", "auc"] if len(self.classes) == 2 else ["loss", "accuracy"]


class TableTask(Target):
    """A linear model or a small network that predicts one column of a table from others."""

    executor: ClassVar[ExecutorName] = "tabular"

    kind: Annotated[Literal["table"], AnyCase] = "table"
    model: Annotated[Literal["linear", "mlp"], AnyCase] = "linear"
    columns: dict[str, Column] = Field(min_length=1, max_length=MAX_COLUMNS)
    max_unknown: float | None = Field(None, ge=0, le=1)
    rarest_share: float | None = Field(None, gt=0, le=0.5)
    class_weights: ClassWeights = Field(None, exclude_if=is_unset)
    start: StartingPoint | None = Field(None, exclude_if=is_unset)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_columns(self.columns)
        if self.class_weights and self.classes is None:
            raise ValueError("class_weights needs classes; remove it for a numeric target")
        if isinstance(self.class_weights, dict):
            self.listed_weights(self.class_weights)
        return self

    def listed_weights(self, by_label: Mapping[str, float]) -> list[float]:
        """Return weights in the order of the classes. A class that is not named weighs 1."""
        labels = [*self.outcome.groups]
        keys = [*map(match_key, labels)]
        weights: dict[int, float] = {}
        for label, weight in by_label.items():
            if match_key(label) not in keys:
                raise ValueError(
                    f"class_weights names {label!r}, which is no class; use "
                    f"{listing([*map(repr, labels)], 10)}"
                )
            index = labels.index(label) if label in labels else keys.index(match_key(label))
            if index in weights:
                raise ValueError(f"class_weights names the class {label!r} twice; remove one")
            weights[index] = weight
        return [weights.get(index, 1.0) for index in range(len(labels))]

    @property
    def described(self) -> Mapping[str, Column]:
        return {**self.columns, self.target: self.outcome}

    def schema_at(self, site: str) -> Schema:
        return self

    def problem(self, job: JobSettings) -> str | None:
        if job.training.keep_local:
            return 'training.keep_local needs task.kind = "python"; or remove it'
        return None
