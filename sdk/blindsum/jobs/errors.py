"""The errors of a job that did not finish."""

from blindsum_common.errors import BlindsumError
from blindsum_common.results.summary import Summary
from blindsum_common.text import printable


class JobFailedError(BlindsumError):
    """A job failed or was cancelled. `summary` has its state, its spending and any refusals."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        return f"The job {self.summary.state}: {printable(self.summary.detail)}."


class WaitTimeoutError(BlindsumError, TimeoutError):
    """A job had not ended when the time to wait for it ran out. The job goes on."""
