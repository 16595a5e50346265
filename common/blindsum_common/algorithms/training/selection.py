"""Judging a checkpoint against the best so far, by more than the error of their scores."""

import math
from statistics import NormalDist

from blindsum_common.algorithms.training.state import Progress
from blindsum_common.metrics import Estimate


def with_score(
    progress: Progress, estimate: Estimate, *, higher_is_better: bool
) -> tuple[Progress, bool]:
    """Count an evaluation, and say whether it has the best score so far.

    `evaluations_since_best` counts those in a row that were clearly worse than the best.
    """
    if estimate.value is None:
        return progress, False
    score = estimate.value if higher_is_better else -estimate.value
    earlier = max(progress.evaluations, 1)
    progress = progress.but(evaluations=progress.evaluations + 1)
    if progress.best_score is None or score > progress.best_score:
        return progress.but(
            best_score=score, best_noise=estimate.noise, evaluations_since_best=0
        ), True
    # Both are of the same units, so their sampling errors largely cancel. One stands for the rest.
    error = math.hypot(estimate.noise, progress.best_noise, estimate.sampling)
    # The best of many noisy scores flatters its model, so the margin grows with their number.
    margin = NormalDist().inv_cdf(1 - 0.025 / earlier) * error
    clearly_worse = progress.best_score - score > margin
    in_a_row = progress.evaluations_since_best + 1 if clearly_worse else 0
    return progress.but(evaluations_since_best=in_a_row), False
