"""Drafting a job file from a sample or a data dictionary, and making up rows that fit a job."""

from blindsum.drafting.draft import draft_job
from blindsum.drafting.parties import draft_vertical
from blindsum.drafting.studies.draft import Question, draft_study
from blindsum.drafting.studies.evaluation import draft_evaluation
from blindsum.drafting.synthetic import sample_rows

__all__ = [
    "Question",
    "draft_evaluation",
    "draft_job",
    "draft_study",
    "draft_vertical",
    "sample_rows",
]
