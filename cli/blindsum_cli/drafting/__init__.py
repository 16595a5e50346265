"""Drafting a job file from a sample or a data dictionary, and making up rows that fit a job."""

from blindsum_cli.drafting.draft import draft_job
from blindsum_cli.drafting.made_up import sample_rows
from blindsum_cli.drafting.parties import draft_vertical

__all__ = ["draft_job", "draft_vertical", "sample_rows"]
