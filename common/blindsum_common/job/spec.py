"""A whole job file, validated."""

from typing import Any, Self

from pydantic import model_validator

from blindsum_common.job.checks import settings_problem
from blindsum_common.job.kinds import KINDS, AnyTask
from blindsum_common.settings.defaults import task_kind, with_defaults
from blindsum_common.settings.job import JobSettings
from blindsum_common.tasks.vertical import VerticalTask


class Job(JobSettings):
    """A job with its defaults filled in, whose settings are known to go together."""

    task: AnyTask

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        task = raw.get("task")
        if isinstance(task, dict) and (kind := KINDS.get(task_kind(task))):
            raw = kind.section.defaults(raw)
        return with_defaults(raw)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problem := settings_problem(self):
            raise ValueError(problem)
        return self

    @property
    def vertical(self) -> VerticalTask | None:
        return self.task if isinstance(self.task, VerticalTask) else None


def default_job(epsilon: float = 3.0) -> Job:
    """A table job with the default settings, for figures that should not depend on any one job."""
    task = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": 0, "max": 1}}}
    settings = {"name": "default", "dataset": "any", "task": task, "privacy": {"epsilon": epsilon}}
    return Job.model_validate(settings)
