"""The tables and figures that each kind of job has, or a remark on why it has none."""

import csv
from collections.abc import Iterator

from blindsum.reporting.description import description_exhibits
from blindsum.reporting.evaluation import evaluation_exhibits
from blindsum.reporting.exhibits import Exhibit, Remark
from blindsum.reporting.history import JobHistory
from blindsum.reporting.regression import regression_exhibits
from blindsum.reporting.survival import survival_exhibits
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.algorithms.regression.algorithm import ModelAlgorithm
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.errors import InputError
from blindsum_common.job.kinds import algorithm_of


def exhibits_of(history: JobHistory) -> list[Exhibit]:
    """A job's results. One that trains has none of these, but plots of its rounds."""
    summary = history.summary
    if history.job.task.has_model:
        return []
    if history.denial:
        text = "There are no tables or figures, since the coordinator did not send the results."
        return [Remark(f"{text} {history.denial}")]
    if not history.tables and summary.state != "finished":
        return [Remark("There are no results." if summary.ended else "There are no results yet.")]
    try:
        return [*_exhibits(history)]
    except (ValueError, LookupError, csv.Error):
        raise InputError(
            f"A table in the results of {summary.id} is missing, or was changed. Fetch them again "
            "with `blindsum job fetch`, or run the simulation again."
        ) from None


def _exhibits(history: JobHistory) -> Iterator[Exhibit]:
    task, algorithm = history.job.task, algorithm_of(history.job)
    if isinstance(task, DescribeTask):
        yield from description_exhibits(history, task)
    if isinstance(task, EvaluateTask):
        yield from evaluation_exhibits(history, task)
    if isinstance(task, SurvivalTask):
        yield from survival_exhibits(history, task)
    if isinstance(algorithm, ModelAlgorithm) and len(algorithm.terms):
        if ESTIMATES_FILE in history.tables or history.summary.state == "finished":
            yield from regression_exhibits(history, algorithm)
        else:
            yield Remark("There are no hazard ratios, since the fit has not finished.")
