"""Judging a checkpoint against the best so far, by more than the error of their scores."""

import math
from statistics import NormalDist

from blindsum_common.metrics import Estimate
from blindsum_server.storage.checkpoint import Progress


def note_score(progress: Progress, estimate: Estimate, *, higher_is_better: bool) -> bool:
    """Count an evaluation. Returns whether it has the best score so far.

    `progress.evaluations_since_best` counts those in a row that were clearly worse than the best.
    """
    if estimate.value is None:
        return False
    score = estimate.value if higher_is_better else -estimate.value
    earlier, progress.evaluations = max(progress.evaluations, 1), progress.evaluations + 1
    if progress.best_score is None or score > progress.best_score:
        progress.best_score, progress.best_noise = score, estimate.noise
        progress.evaluations_since_best = 0
        return True
    # Both are of the same units, so their sampling errors largely cancel. One stands for the rest.
    error = math.hypot(estimate.noise, progress.best_noise, estimate.sampling)
    # The best of many noisy scores flatters its model, so the margin grows with their number.
    margin = NormalDist().inv_cdf(1 - 0.025 / earlier) * error
    clearly_worse = progress.best_score - score > margin
    progress.evaluations_since_best = (progress.evaluations_since_best + 1) * clearly_worse
    return False
