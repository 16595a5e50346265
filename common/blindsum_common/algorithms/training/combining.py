"""From the groups' totals to one, by the job's rule: a round's update, or a table's statistics."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from blindsum_common.algorithms.robust import pooling, rules
from blindsum_common.algorithms.training.queries import STATISTICS
from blindsum_common.algorithms.training.state import TrainingState
from blindsum_common.arrays import STRIDE, Array, Floats, strides
from blindsum_common.compression.base import Compressor, RoundCodec
from blindsum_common.errors import BlindsumError
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.aggregate import Aggregate, GroupTotal
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.preprocessing import number_moments
from blindsum_common.tasks.table import TableTask

# The update, for any stretch of the summed vector.
Update: TypeAlias = Callable[[slice], Floats]
# FoolsGold compares the last weights, which in most networks are the output layer's.
_REMEMBERED = 2**16


class GroupMeans:
    """Each group's mean update: its total over public numbers alone, decoded a piece at a time."""

    def __init__(self, compressor: Compressor, totals: list[GroupTotal]) -> None:
        self.groups = [total.survivors for total in totals]
        self._compressor = compressor
        self._job = job = compressor.job
        self._totals = totals
        self._round = round = totals[0].plan.round
        # How many leading coordinates stand for the weights, and are compared by a rule.
        rotated = compressor.rotates
        self._count = compressor.first_length(round) if rotated else compressor.weights_sent(round)
        self._divisors = np.array([_divisor(job, total) for total in totals])

    def rows(self, span: slice) -> Floats:
        rows = np.stack(
            [fixed_point.reals(total.integers, total.plan, span) for total in self._totals]
        )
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

    def combine(
        self, gram: Floats | None, tolerate: int, state: TrainingState
    ) -> tuple[Update, TrainingState]:
        """Apply the job's rule against so many bad groups. The state holds the rule's memory."""
        rule = self._job.aggregation.rule
        if rule == "mean" or gram is None:
            return self._mean(), state
        gram = gram[:-1, :-1]
        factors = rules.median_norm_clip_factors(gram)
        if rule in ("median", "trimmed_mean"):
            trim = (len(gram) - 1) // 2 if rule == "median" else tolerate
            return lambda span: rules.trimmed_mean(self._shortened(span, factors), trim), state
        if rule == "rffl":  # It gives every vector the median length itself.
            weights, reputations = self._rffl(gram, state.progress.reputations)
            state = replace(state, progress=state.progress.but(reputations=reputations))
        elif rule == "foolsgold":
            rates, histories = self._foolsgold(factors, state.histories)
            weights, state = factors * rates, replace(state, histories=histories)
        else:  # Krum chooses by the vectors as they came, since a great length gives one away.
            kept = 1 if rule == "krum" else len(gram) - tolerate
            weights = factors * rules.krum(gram, tolerate, kept)

        def weighted(span: slice) -> Floats:
            # The rule has not looked at buffers and counters, so it cannot vouch for them.
            unseen = span.start >= self._count
            return rules.median(self.rows(span)) if unseen else weights @ self.rows(span)

        return weighted, state

    def decompressed(self, mean: Update, codec: RoundCodec) -> tuple[Update, dict[str, Array]]:
        """From the coordinates that travelled to the model's own, with the codec's new memory."""
        compressor = self._compressor
        if not (codec.expand or compressor.rotates):
            return mean, {}
        head = np.concatenate([mean(piece) for piece in strides(self._count)])
        if compressor.rotates:
            head = compressor.unrotate(head, self._round)
        length = sum(segment.length for segment in self._totals[0].plan.segments)
        vector = np.concatenate([head, mean(slice(self._count, length))])
        memory: dict[str, Array] = {}
        if codec.expand:
            sent, rest = np.split(vector, [compressor.weights_sent(self._round)])
            weights, memory = codec.expand(sent)
            vector = np.concatenate([weights, rest])
        return vector.__getitem__, memory

    def _mean(self) -> Update:
        if len(self._totals) == 1:
            (only,), (divisor,) = self._totals, self._divisors
            return lambda span: fixed_point.reals(only.integers, only.plan, span) / divisor
        weights = np.array([_size(total) for total in self._totals], float)
        weights /= weights.sum() or 1
        return lambda span: weights @ self.rows(span)

    def _shortened(self, span: slice, factors: Floats) -> Floats:
        """Only the weights count towards a length, so only they are shortened."""
        rows = self.rows(span)
        rows[:, : max(self._count - span.start, 0)] *= factors[:, None]
        return rows

    def _foolsgold(
        self, factors: Floats, before: Mapping[str, Array]
    ) -> tuple[Floats, dict[str, Array]]:
        """A site's history is the sum of its groups' means. A group counts as its least member."""
        latest = self._shortened(slice(max(self._count - _REMEMBERED, 0), self._count), factors)
        histories: dict[str, Array] = dict(before)
        for group, row in zip(self.groups, latest, strict=True):
            histories |= {site: histories.get(site, 0) + row for site in group}
        # Sites that have always shared a group have one history, which says nothing against them.
        distinct = [
            list({histories[site].tobytes(): histories[site] for site in group}.values())
            for group in self.groups
        ]
        rates = iter(rules.foolsgold(np.vstack(distinct)))
        weights = np.array([min(next(rates) for _ in own) for own in distinct])
        weights /= weights.sum() or 1
        return weights, histories

    def _rffl(self, gram: Floats, before: Mapping[str, float]) -> tuple[Floats, dict[str, float]]:
        """A group's reputation is its least member's, and its cosine counts for all of them.

        They are kept at a mean of 1. Below a third of that a group is left out, as in the paper,
        but its members can earn their way back.
        """
        reputations = dict(before)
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
        return weights, reputations


def table_statistics(job: JobSettings, aggregate: Aggregate) -> tuple[Floats, float]:
    """The total over all groups, which a few cannot ruin, and the deviation of its noise."""
    task, tolerate = (
        job.task,
        job.aggregation.withstood(len(aggregate.totals), aggregate.impossible),
    )
    if tolerate is None:
        raise BlindsumError("too few groups gave statistics for the rule")
    if not (tolerate and isinstance(task, TableTask)):
        return aggregate[STATISTICS]

    def moments(shares: Floats, noise: float) -> tuple[Floats, Floats]:
        centres, spreads = np.reshape([*number_moments(task, shares, noise).values()], (-1, 2)).T
        return centres, spreads

    values, noises = zip(*(total[STATISTICS] for total in aggregate.totals), strict=True)
    return pooling.robust_total(np.stack(values), np.array(noises), tolerate, moments)


def _size(total: GroupTotal) -> int:
    """Declared units, or sites where there are none."""
    return sum(total.sizes) or len(total.survivors)


def _divisor(job: JobSettings, total: GroupTotal) -> float:
    if not total.plan.noise_multipliers:
        weights = layout.weights(job, total.plan)
        return sum(weights[site] for site in total.survivors) or 1.0
    if job.privacy.per_example and job.privacy.sample_rate:
        return job.privacy.sample_rate * _size(total)
    return len(total.survivors)
