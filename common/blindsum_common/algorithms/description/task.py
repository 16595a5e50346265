"""The `[task]` table of a job that describes a cohort."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from blindsum_common.algorithms.description.queries import Layout
from blindsum_common.algorithms.studies.base import StudyTask
from blindsum_common.algorithms.studies.grouping import group_column
from blindsum_common.settings.columns import Column, PlainSchema, Schema, match_key
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.toml import AnyCase, fold

FEASIBILITY_EPSILON = 0.1
MOST_COLUMNS = 200
MOST_VALUES = 1_000_000  # In one sum.


class DescribeTask(StudyTask):
    """A description of some columns. With none but `by`'s, it is a feasibility count."""

    most_sums: ClassVar[int] = 3

    kind: Annotated[Literal["describe"], AnyCase]
    columns: dict[str, Column] = Field(default_factory=dict)
    by: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.columns) > MOST_COLUMNS:
            raise ValueError(f"a job describes up to {MOST_COLUMNS} columns. Split it into several")
        seen = set()
        for name in self.columns:
            if not (key := match_key(name)):
                raise ValueError("a column in [task.columns] has no name. Name it, or remove it")
            if key in seen:
                raise ValueError(
                    f"the column {name!r} is listed twice (case and spaces do not count). "
                    "Remove one"
                )
            seen.add(key)
        group_column(self.by, self.columns)
        return self

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """A feasibility count takes a small epsilon, unless the file sets one."""
        raw = super().defaults(raw)
        columns, privacy = raw["task"].get("columns", {}), raw.get("privacy", {})
        if not (isinstance(columns, dict) and isinstance(privacy, dict)):
            return raw
        by = match_key(raw["task"].get("by") or "")
        describes = any(match_key(name) != by for name in columns)
        if describes or fold(privacy.get("unit")) == "none":
            return raw
        return raw | {"privacy": {"epsilon": FEASIBILITY_EPSILON} | privacy}

    def problem(self, job: JobSettings) -> str | None:
        if (values := self.layout(job).longest_sum) > MOST_VALUES:
            return (
                f"this description needs {values:,} values in one sum, over the limit of "
                f"{MOST_VALUES:,}. Use fewer groups, columns or categories"
            )
        return super().problem(job)

    def schema_at(self, site: str) -> Schema:
        return PlainSchema(self.columns)

    @property
    def shows_sites(self) -> bool:
        return self.by is not None and group_column(self.by, self.columns) is None

    def layout(self, job: JobSettings) -> Layout:
        return Layout(self.columns, self.by, job.sites, job.privacy)
