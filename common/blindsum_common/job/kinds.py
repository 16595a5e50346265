"""The closed list of kinds of job: what each may say under `[task]`, and its algorithm.

A site takes a job's queries from this list, and never from the coordinator.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import Discriminator, Tag

from blindsum_common.algorithms.base import Algorithm
from blindsum_common.algorithms.description.algorithm import Description
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.algorithms.regression.algorithm import Regression
from blindsum_common.algorithms.regression.task import RegressionTask
from blindsum_common.algorithms.survival.algorithm import Survival
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.training.algorithm import FederatedTraining
from blindsum_common.algorithms.validation.algorithm import Validation
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.model.manifest import NO_MODEL, Manifest
from blindsum_common.privacy.query import Query
from blindsum_common.settings.defaults import task_kind
from blindsum_common.settings.job import JobSettings, TaskSection
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import TableTask
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.tasks.yolo import YoloTask


class Kind(NamedTuple):
    """A kind of job."""

    section: type[TaskSection]
    algorithm: type[Algorithm[Any]] | None


KINDS = {
    "table": Kind(TableTask, FederatedTraining),
    "python": Kind(PythonTask, FederatedTraining),
    "yolo": Kind(YoloTask, FederatedTraining),
    "regression": Kind(RegressionTask, Regression),
    "survival": Kind(SurvivalTask, Survival),
    "describe": Kind(DescribeTask, Description),
    "evaluate": Kind(EvaluateTask, Validation),
    "vertical": Kind(VerticalTask, None),  # Its parties exchange embeddings, and add no sums.
}

AnyTask: TypeAlias = Annotated[
    Annotated[TableTask, Tag("<table>")]
    | Annotated[PythonTask, Tag("<python>")]
    | Annotated[YoloTask, Tag("<yolo>")]
    | Annotated[RegressionTask, Tag("<regression>")]
    | Annotated[DescribeTask, Tag("<describe>")]
    | Annotated[SurvivalTask, Tag("<survival>")]
    | Annotated[EvaluateTask, Tag("<evaluate>")]
    | Annotated[VerticalTask, Tag("<vertical>")],
    Discriminator(
        lambda task: f"<{task_kind(task)}>",
        custom_error_type="kind",
        custom_error_message=f"kind should be one of {', '.join(map(repr, KINDS))}",
    ),
]


def algorithm_of(
    job: JobSettings, manifest: Manifest = NO_MODEL, digest: bytes = b""
) -> Algorithm[Any] | None:
    """A job's algorithm. Without the manifest, only its privacy cost and its names are right."""
    make = KINDS[task_kind(job.task)].algorithm
    return make(job, manifest, digest) if make else None


def queries_of(
    job: JobSettings, manifest: Manifest = NO_MODEL, digest: bytes = b""
) -> dict[str, Query]:
    """All that a job may ask of a site, by name."""
    algorithm = algorithm_of(job, manifest, digest)
    return {query.name: query for query in algorithm.queries()} if algorithm else {}


def output_files() -> list[str]:
    """Every file that some algorithm can put in a results folder."""
    algorithms = filter(None, (kind.algorithm for kind in KINDS.values()))
    return list(dict.fromkeys(name for it in algorithms for name in it.result_files))
