"""`job report`: a page of plots with a model card, and an annex for a DPIA."""

from blindsum.reporting.history import JobHistory
from blindsum.reporting.pages import write_report

__all__ = ["JobHistory", "write_report"]
