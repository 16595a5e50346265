"""Turning a failure into what may leave the site: a rule or a kind, never values or tracebacks."""

from blindsum_client.executors.interface import FailureKind, WorkError
from blindsum_client.policy.rules import RefusalError
from blindsum_common.errors import ProtocolError, StorageError
from blindsum_common.runtime.log import Log
from blindsum_common.v1.sum_pb2 import Reason

NO_ROOM = Reason(rule="storage", detail="the site cannot write to its disk, which may be full")
_MIXES_EXAMPLES = (
    "the loss or a metric depends on other examples of the batch, or a layer keeps state. Compute "
    "each example's value from it alone, and see `blindsum simulate` for the cause"
)
_KINDS: dict[FailureKind, str] = {
    "data": "the dataset cannot be read",
    "empty ids": "some rows have no ID",
    "duplicate ids": "an ID is in more than one row",
    "similar ids": "some IDs differ only in case, spaces or leading zeros",
    "rounded ids": "some IDs are floating-point numbers too long to be exact",
    "checkpoint": "this party's part of the model is missing, or is of another job",
    "persons": "the task does not say whose each example is (Task.persons)",
    "model": "the model does not match the job, or differential privacy cannot cover it",
    "batch": _MIXES_EXAMPLES,
    "rows": _MIXES_EXAMPLES,
    "import": "the task's code cannot be loaded",
    "task": "the task raised an error",
    "memory": "the task ran out of memory",
    "not finite": "the update was not finite",
    "timeout": "the task took longer than training.timeout",
    "crash": "the worker process ended",
}


def report_failure(error: Exception, log: Log, event: str) -> Reason:
    """Log a failure in full at the site, and return the reason that the coordinator may see."""
    if isinstance(error, WorkError):
        log.warning(f"{event}: {error}", **({"exception": error.trace} if error.trace else {}))
        return Reason(rule=error.kind, detail=f"{_KINDS[error.kind]}; the site's log has more")
    if isinstance(error, RefusalError | ProtocolError):
        rule = error.rule if isinstance(error, RefusalError) else "protocol"
        remedy = error.remedy if isinstance(error, RefusalError) else ""
        message = f"{event} ({rule}): {error}"
        log.warning(f"{message}. {remedy}" if remedy else message)
        return Reason(rule=rule, detail=str(error))
    if isinstance(error, StorageError):
        log.error(f"{event}: {error}")
        return NO_ROOM
    log.error(f"{event}: {error}", exc_info=error)
    return Reason(rule="site", detail="the site had a failure of its own; its log has more")
