"""Checking, without any data, that a task's code fits the job and its unit of privacy."""
