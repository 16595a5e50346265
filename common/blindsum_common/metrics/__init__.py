"""Validation metrics from a private sum: each example's bounded vector, and reading the total."""

from blindsum_common.metrics.estimates import Estimate, scores_of
from blindsum_common.metrics.scorecard import Scorecard, higher_is_better

__all__ = ["Estimate", "Scorecard", "higher_is_better", "scores_of"]
