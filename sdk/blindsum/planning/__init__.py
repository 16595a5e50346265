"""`job plan` for a job that trains nothing: the intervals to expect, from running it in memory."""

from blindsum.planning.rows import Assumed
from blindsum.planning.widths import study_plan_lines

__all__ = ["Assumed", "study_plan_lines"]
