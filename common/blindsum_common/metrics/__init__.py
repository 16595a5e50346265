"""Validation metrics as a private sum: a bounded vector for each example, and reading the total."""

from blindsum_common.metrics.estimates import Estimate, scores_of
from blindsum_common.metrics.scorecard import Scorecard, higher_is_better

__all__ = ["Estimate", "Scorecard", "higher_is_better", "scores_of"]
