"""The `[task]` table of a job of kind `table`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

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
from blindsum_common.settings.toml import AnyCase

MAX_CLASSES = 1_000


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_columns(self.columns)
        return self

    @property
    def described(self) -> Mapping[str, Column]:
        return {**self.columns, self.target: self.outcome}

    def schema_at(self, site: str) -> Schema:
        return self

    def problem(self, job: JobSettings) -> str | None:
        if job.training.keep_local:
            return 'training.keep_local needs task.kind = "python"; or remove it'
        return None
