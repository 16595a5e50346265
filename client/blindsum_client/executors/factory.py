"""Choosing a job's executor. Torch and Arrow are imported only for those that need them."""

from collections.abc import Callable
from typing import Any

from blindsum_client.executors.interface import Executor, Setup
from blindsum_common.job.spec import Job


def make_executor(setup: Setup, alter: Callable[[Any], Any] = lambda dataset: dataset) -> Executor:
    """The executor of a site's part in a job. The simulator can `alter` the data that it opens."""
    job = Job.model_validate_json(setup.job)
    if job.task.executor == "tabular":
        from blindsum_client.executors.tabular.executor import TabularExecutor

        return TabularExecutor(setup, alter)
    if job.vertical:
        from blindsum_client.executors.pytorch.split.executor import SplitExecutor

        return SplitExecutor(setup, job, job.vertical)
    from blindsum_client.executors.pytorch.executor import TorchExecutor

    return TorchExecutor(setup, alter)
