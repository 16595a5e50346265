"""`job report`: a page of results and methods for some jobs, and an annex for a DPIA."""

from blindsum.reporting.history import JobHistory
from blindsum.reporting.pages import write_report

__all__ = ["JobHistory", "write_report"]
