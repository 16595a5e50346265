"""A score for each site, from the groups that it was in, and suspending those that stay low."""

import statistics

import numpy as np

from blindsum_common.algorithms.training.state import ContributionScore, Progress
from blindsum_common.arrays import Floats
from blindsum_common.settings.job import JobSettings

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


def with_scores(
    job: JobSettings, progress: Progress, scored: list[tuple[list[str], float]]
) -> Progress:
    """Give each group's score to all its members. At most `tolerate` sites are ever suspended."""
    known, suspended = dict(progress.contributions), list(progress.suspended)
    for group, score in scored:
        for site in group:
            own = known.get(site, ContributionScore())
            mean = own.score + (score - own.score) / min(own.rounds + 1, _REMEMBERED_ROUNDS)
            known[site] = own.model_copy(update={"score": mean, "rounds": own.rounds + 1})
    sites = sorted((site for group, _ in scored for site in group), key=lambda s: known[s].score)
    typical = statistics.median([known[site].score for site in sites] or [0.0])
    for site in sites:
        own = known[site]
        low_rounds = own.low_rounds + 1 if own.score < _LOW * typical else 0
        known[site] = own.model_copy(update={"low_rounds": low_rounds})
        overdue = low_rounds >= (job.aggregation.suspend_after or np.inf)
        room = len(suspended) < job.aggregation.tolerate
        if overdue and room and own.rounds >= _LEAST_ROUNDS and site not in suspended:
            suspended.append(site)
    return progress.but(contributions=known, suspended=tuple(suspended))
