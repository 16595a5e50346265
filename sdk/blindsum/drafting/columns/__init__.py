"""Judging from a sample what each column is, and how a job should describe it."""
