"""Drafting the jobs that train nothing: descriptions, regressions, survival and evaluations."""
