"""The `[task]` table of a job of kind `regression`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from blindsum_common.algorithms.regression.fitting import MOST_SUMS
from blindsum_common.algorithms.regression.terms import MOST_TERMS, Terms
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.algorithms.studies.grouping import MOST_GROUPS
from blindsum_common.settings.columns import (
    Bound,
    Column,
    Groups,
    Schema,
    Value,
    check_either,
    match_key,
)
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.toml import AnyCase


class ModelTask(StudyTask):
    """What regression and survival have in common: the covariates of a model."""

    most_sums: ClassVar[int] = MOST_SUMS

    columns: dict[str, Column] = Field(default_factory=dict, max_length=MOST_TERMS)
    reference: dict[str, Value] = Field(default_factory=dict)

    @property
    def terms(self) -> Terms:
        return Terms(self.columns, self.reference)

    def check_columns(self, *outcomes: str) -> None:
        """Raise ValueError unless the columns give terms, and none of them is an outcome."""
        seen: set[str] = set()
        for name in (*outcomes, *self.columns):
            if match_key(name) in seen:
                raise ValueError(
                    f"{name!r} is an outcome or is listed twice (case and spaces do not count); "
                    "name it once"
                )
            seen.add(match_key(name))
        for name, column in self.columns.items():
            if column.scale == "log":
                raise ValueError(
                    f"{name!r} has a scale, but a coefficient is for one unit of its column. "
                    "Remove it, and take the logarithm under [data.derive]"
                )
        if self.columns and not self.terms.list:
            raise ValueError("a column with one category gives no term. List its others")


class RegressionTask(ModelTask):
    """Logistic regression of two classes, or linear or Poisson regression of a number."""

    kind: Annotated[Literal["regression"], AnyCase]
    target: str = Field(min_length=1)
    classes: Groups | None = None
    min: Bound | None = None
    max: Bound | None = None
    missing: list[Value] = Field(default_factory=list)
    family: Annotated[Literal["logistic", "linear", "poisson"], AnyCase] | None = None
    site_intercepts: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_either(self.classes, "classes", self.min, self.max)
        if self.classes is not None and len(self.classes) != 2:
            raise ValueError(
                "logistic regression needs two classes, the event last. Merge them, as in "
                "classes = { good = [3, 4], poor = [1, 2] }"
            )
        if self.family and (self.family == "logistic") != (self.classes is not None):
            needs = "classes = [...]" if self.family == "logistic" else "min and max"
            raise ValueError(f'family = "{self.family}" needs {needs} for the target')
        if self.family == "poisson" and (self.min or 0) < 0:
            raise ValueError('family = "poisson" is for counts, so min cannot be below 0')
        if not self.columns:
            raise ValueError("a regression needs covariates. List them under [task.columns]")
        self.check_columns(self.target)
        return self

    @property
    def outcome(self) -> Column:
        return Column(min=self.min, max=self.max, categories=self.classes, missing=self.missing)

    @property
    def described(self) -> Mapping[str, Column]:
        return {**self.columns, self.target: self.outcome}

    @property
    def shows_sites(self) -> bool:
        return self.site_intercepts

    def schema_at(self, site: str) -> Schema:
        return self

    def problem(self, job: JobSettings) -> str | None:
        if self.site_intercepts and len(job.sites or []) > MOST_GROUPS:
            return f"task.site_intercepts is for up to {MOST_GROUPS} sites; remove it"
        return super().problem(job)
