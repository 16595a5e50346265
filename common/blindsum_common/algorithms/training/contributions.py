"""A score for each site, from the groups that it was in, and suspending those that stay low."""

import statistics

import numpy as np

from blindsum_common.arrays import Floats
from blindsum_common.job.spec import Job
from blindsum_server.storage.checkpoint import Contribution, Progress

_REMEMBERED_ROUNDS = 30
# Where the typical group agrees with the median less than this, a round counts against none.
_LEAST_AGREEMENT = 0.02
# A score is low under this share of the median site's.
_LOW = 0.5
# Before this many rounds a site cannot be told from the company that it happened to keep.
_LEAST_ROUNDS = 10


def group_scores(gram: Floats) -> Floats:
    """How near each mean is to their median in direction and length, from 0 to a typical 1."""
    agreement = 2 * gram[-1, :-1] / np.maximum(np.diag(gram)[:-1] + gram[-1, -1], 1e-300)
    typical = float(np.median(agreement))
    return (
        np.clip(agreement / typical, 0, 1)
        if typical > _LEAST_AGREEMENT
        else np.ones(len(agreement))
    )


def record(job: Job, progress: Progress, scored: list[tuple[list[str], float]]) -> None:
    """Give each group's score to all its members. At most `tolerate` sites are ever suspended."""
    known = progress.contributions
    for group, score in scored:
        for site in group:
            own = known.setdefault(site, Contribution())
            own.rounds += 1
            own.score += (score - own.score) / min(own.rounds, _REMEMBERED_ROUNDS)
    sites = sorted((site for group, _ in scored for site in group), key=lambda s: known[s].score)
    for site in sites:
        low = known[site].score < _LOW * statistics.median(known[other].score for other in sites)
        known[site].low_rounds = (known[site].low_rounds + 1) * low
        overdue = known[site].low_rounds >= (job.aggregation.suspend_after or np.inf)
        room = len(progress.suspended) < job.aggregation.tolerate
        if (
            overdue
            and room
            and known[site].rounds >= _LEAST_ROUNDS
            and site not in progress.suspended
        ):
            progress.suspended.append(site)
