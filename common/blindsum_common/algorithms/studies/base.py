"""What the jobs that estimate something from a table have in common."""

import csv
import io
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

from blindsum_common.algorithms.base import (
    ArrayAlgorithm,
    Arrays,
    BudgetSpentError,
    Findings,
    Step,
    TooFewSitesError,
)
from blindsum_common.results.summary import Summary
from blindsum_common.settings.job import ExecutorName, JobSettings, TaskSection
from blindsum_common.tabular.reading.cells import spreadsheet_safe

Cell: TypeAlias = str | float | None


class StudyTask(TaskSection):
    """The `[task]` table of a job that estimates something, and trains no model."""

    executor: ClassVar[ExecutorName] = "tabular"
    has_model: ClassVar[bool] = False
    most_sums: ClassVar[int] = 1  # Each is one round.

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Read every row at every site. Of `[training]`, only the timeout has a meaning."""
        if not isinstance(training := raw.get("training", {}), dict):
            return raw
        fixed = {
            "rounds": cls.most_sums,
            "validation": 0,
            "participation": 1,
            "algorithm": "fedsgd",
        }
        return raw | {"assess": "never", "training": training | fixed}

    def problem(self, job: JobSettings) -> str | None:
        privacy = job.privacy
        if privacy.unit == "site":
            return 'estimates need counts of rows. Set privacy.unit = "record", "person" or "none"'
        if privacy.noise_multiplier is not None:
            return "this kind of job takes privacy.epsilon, in place of noise_multiplier"
        if job.aggregation.rule != "mean" or job.compression.active:
            return "robust rules and compression are for training. Remove them from this job"
        return None


TaskT = TypeVar("TaskT", bound=StudyTask)


class StudyAlgorithm(ArrayAlgorithm, Generic[TaskT]):
    """An algorithm whose results are estimates with 95% intervals, for sampling and noise."""

    @property
    def task(self) -> TaskT:
        return cast(TaskT, self.job.task)

    @abstractmethod
    def methods(self, summary: Summary) -> str:
        """Some sentences on the statistical method, for a paper. Privacy is described elsewhere."""

    def without(self, state: Arrays, step: Step, why: TooFewSitesError) -> tuple[Arrays, Findings]:
        if isinstance(why, BudgetSpentError):
            raise BudgetSpentError(
                "a sum failed after sites had paid for it, and the job's epsilon does not cover "
                "another. Submit the job again"
            )
        raise why


def csv_file(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    """A table of results. Text is safe in a spreadsheet, and a number that is unknown is empty."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *([*map(_cell, it)] for it in rows)])
    return text.getvalue().encode()


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    return f"{value:.10g}" if value is not None and math.isfinite(value) else ""
