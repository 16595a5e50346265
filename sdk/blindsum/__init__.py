"""Federated training, private by default.

The public Python interface is what `__all__` lists. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING

from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.tasks.api import SplitTask, Task

if TYPE_CHECKING:
    from blindsum.api.federation import Federation, connect
    from blindsum.api.job import Job, Progress
    from blindsum.api.local import LocalFederation, local_federation
    from blindsum.api.preparing import Draft, draft, plan
    from blindsum.api.results import Results, load_results, report
    from blindsum.api.table import Table
    from blindsum.jobs.errors import JobFailedError, WaitTimeoutError
    from blindsum.models.fitted import load_model
    from blindsum.planning.plan import Plan
    from blindsum.reporting.pages import Report
    from blindsum.simulation import simulate
    from blindsum_client.connection.channel import UnreachableError
    from blindsum_common.results.summary import Summary

__all__ = [
    "BlindsumError",
    "Draft",
    "Federation",
    "InputError",
    "Job",
    "JobFailedError",
    "LocalFederation",
    "Plan",
    "Progress",
    "Report",
    "Results",
    "SplitTask",
    "Summary",
    "Table",
    "Task",
    "UnreachableError",
    "WaitTimeoutError",
    "connect",
    "draft",
    "load_model",
    "load_results",
    "local_federation",
    "plan",
    "report",
    "simulate",
]

# A task's code imports this package in a site's worker, which must not load gRPC or a coordinator.
# So these names are imported when they are first used.
_NAMES_BY_MODULE = {
    "blindsum.api.federation": ("Federation", "connect"),
    "blindsum.api.job": ("Job", "Progress"),
    "blindsum.api.local": ("LocalFederation", "local_federation"),
    "blindsum.api.preparing": ("Draft", "draft", "plan"),
    "blindsum.api.results": ("Results", "load_results", "report"),
    "blindsum.api.table": ("Table",),
    "blindsum.jobs.errors": ("JobFailedError", "WaitTimeoutError"),
    "blindsum.models.fitted": ("load_model",),
    "blindsum.planning.plan": ("Plan",),
    "blindsum.reporting.pages": ("Report",),
    "blindsum.simulation": ("simulate",),
    "blindsum_client.connection.channel": ("UnreachableError",),
    "blindsum_common.results.summary": ("Summary",),
}


def __getattr__(name: str) -> object:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'blindsum' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
