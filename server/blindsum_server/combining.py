"""From a round's totals to one update: each group's mean, then the job's rule over those."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from blindsum.arrays import STRIDE, Array, Floats, strides
from blindsum.job.spec import Job
from blindsum.sums import layout, ring
from blindsum_server import rules
from blindsum_server.checkpoint import Checkpoint
from blindsum_server.totals import Total

# The update, for any stretch of the summed vector.
Update: TypeAlias = Callable[[slice], Floats]
# FoolsGold compares the last weights, which in most networks are the output layer's.
_REMEMBERED = 2**16


class Means:
    """Each total over public numbers alone. They are decoded only a piece at a time."""

    def __init__(self, job: Job, totals: list[Total], weight_count: int) -> None:
        self.groups = [total.survivors for total in totals]
        self._job = job
        self._totals = totals
        self._count = weight_count
        self._divisors = np.array([_divisor(job, total) for total in totals])

    def rows(self, span: slice) -> Floats:
        rows = np.stack([ring.reals(total.integers, total.plan, span) for total in self._totals])
        rows /= self._divisors[:, None]
        return rows

    def gram(self) -> Floats:
        """Inner products over the weights, with the coordinate-wise median as a last row."""
        gram = np.zeros((len(self.groups) + 1,) * 2)
        for piece in strides(self._count, size=max(4 * STRIDE // len(gram), 256)):
            rows = self.rows(piece)
            rows = np.vstack([rows, rules.median(rows)])
            gram += rows @ rows.T
        return gram

    def update(self, gram: Floats | None, state: Checkpoint) -> Update:
        """By the job's rule, which may replace its memory in `state`."""
        rule, tolerate = self._job.aggregation.rule, self._job.aggregation.tolerate
        if rule == "median":
            return lambda span: rules.median(self.rows(span))
        if rule == "trimmed_mean":
            return lambda span: rules.trimmed_mean(self.rows(span), tolerate)
        if len(self._totals) == 1 and rule == "mean":
            (only,), (divisor,) = self._totals, self._divisors
            return lambda span: ring.reals(only.integers, only.plan, span) / divisor
        if rule == "mean" or gram is None:
            weights = np.array([_size(total) for total in self._totals], float)
        elif rule == "foolsgold":
            weights = self._foolsgold(state)
        elif rule == "rffl":
            weights = self._rffl(gram[:-1, :-1], state.progress.reputations)
        else:
            kept = 1 if rule == "krum" else len(self.groups) - tolerate
            weights = rules.krum(gram[:-1, :-1], tolerate, kept)
        if rule != "rffl":
            weights /= weights.sum() or 1

        def weighted(span: slice) -> Floats:
            # The rule has not looked at buffers and counters, so it cannot vouch for them.
            unseen = rule != "mean" and span.start >= self._count
            return rules.median(self.rows(span)) if unseen else weights @ self.rows(span)

        return weighted

    def _foolsgold(self, state: Checkpoint) -> Floats:
        """A site's history is the sum of its groups' means. A group counts as its least member."""
        latest = self.rows(slice(max(self._count - _REMEMBERED, 0), self._count))
        histories: dict[str, Array] = dict(state.histories)
        for group, row in zip(self.groups, latest, strict=True):
            histories |= {site: histories.get(site, 0) + row for site in group}
        state.histories = histories
        # Members of one group share this round's mean, which says nothing against them.
        distinct, places = np.unique(
            [histories[s] for g in self.groups for s in g], axis=0, return_inverse=True
        )
        shared = any(len(group) > 1 for group in self.groups)
        rates = iter(
            rules.foolsgold(distinct)[places] if shared else rules.foolsgold(distinct[places])
        )
        return np.array([min(next(rates) for _ in group) for group in self.groups])

    def _rffl(self, gram: Floats, reputations: dict[str, float]) -> Floats:
        """A group's reputation is its least member's, and its cosine counts for all of them.

        They are kept at a mean of 1. Below a third of that a group is left out, as in the paper,
        but its members can earn their way back.
        """
        held = np.array([min(reputations.get(s, 1.0) for s in group) for group in self.groups])
        weights, agreement = rules.rffl(gram, np.where(held < 1 / 3, 0, held))
        sites = [site for group in self.groups for site in group]
        for group, cosine in zip(self.groups, agreement, strict=True):
            for site in group:
                earned = (1 - rules.RFFL_MEMORY) * len(sites) * cosine
                reputations[site] = max(
                    rules.RFFL_MEMORY * reputations.get(site, 1.0) + earned, 0.0
                )
        mean = float(np.mean([reputations[site] for site in sites]))
        reputations |= {site: float(reputations[site] / mean) if mean else 1.0 for site in sites}
        return weights


def _size(total: Total) -> int:
    """Declared units, or sites where there are none."""
    units = sum(keys.units for keys in total.plan.roster if keys.site in total.survivors)
    return units or len(total.survivors)


def _divisor(job: Job, total: Total) -> float:
    if not layout.is_noised(job, total.plan.kind):
        weights = layout.weights(job, total.plan)
        return sum(weights[site] for site in total.survivors) or 1.0
    if job.privacy.per_example and job.privacy.sample_rate:
        return job.privacy.sample_rate * _size(total)
    return len(total.survivors)
