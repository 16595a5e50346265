"""What a site does to its update either side of the gate, so that less of it travels.

Before the gate there are only linear maps of norm at most 1, so a record's share of the vector
stays within its bound. After the gate, nothing is read but what has already been released.
"""

from collections.abc import Iterator

import numpy as np

from blindsum_common.arrays import Array, Floats, all_finite
from blindsum_common.compression.projection import kept, read_projection
from blindsum_common.compression.rotation import rotate
from blindsum_common.job.study import Study
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.secagg.quantization import SPARSE
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.sum_pb2 import Plan


class ErrorFeedback:
    """What compression has left out so far, which is added to the next update.

    It would carry a record into later rounds, so record and person privacy go without.
    """

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._round = 0
        self._before: Floats | float = 0.0
        self._after: Floats | float = 0.0

    def owed(self, round: int) -> Floats | float:
        """A round that is repeated starts again from the same debt."""
        if round > self._round:
            self._before = self._after
        self._round, self._after = round, self._before
        return self._before

    def keep(self, left_out: Floats) -> None:
        if self._allowed and all_finite(left_out):
            self._after = left_out


class Compressor:
    def __init__(self, site: str, study: Study) -> None:
        self._site = site
        self._study = study
        self._feedback = ErrorFeedback(not study.job.privacy.per_example)

    @np.errstate(all="ignore")  # The gate deals with values that are not finite.
    def before_gate(self, plan: Plan, vector: Floats, projection: PublicInput | None) -> Floats:
        study, job = self._study, self._study.job
        if plan.kind != TRAINING:
            return vector
        if projection:
            shared = read_projection(job, study.manifest, plan.round, projection.data)
            weights, rest = np.split(vector, [study.manifest.weight_count])
            weights = weights + self._feedback.owed(plan.round)
            compressed = shared.compress(weights)
            self._feedback.keep(weights - shared.expand(compressed))
            vector = np.concatenate([compressed, rest])
        if job.rotates:
            first, rest = np.split(vector, [layout.first_length(study, plan.round)])
            vector = np.concatenate([rotate(first, study.digest, plan.round), rest])
        return vector

    def after_gate(self, plan: Plan, pieces: Iterator[Array]) -> Iterator[Array]:
        return self._sparse(plan, pieces) if plan.packing == SPARSE else pieces

    def _sparse(self, plan: Plan, pieces: Iterator[Array]) -> Iterator[Array]:
        """All weights but the largest become zero."""
        job, manifest, first = self._study.job, self._study.manifest, plan.segments[0]
        integers = np.concatenate([*pieces])
        head, weight = integers[: manifest.weight_count], layout.weights(job, plan)[self._site]
        if plan.ranges and integers[-len(plan.ranges)]:  # It overflowed, and the sum is repeated.
            head[:] = 0
        elif weight:
            share = weight if plan.ranges else 1 / len(plan.roster)
            unit, most = first.step / weight, share * first.limit / first.step
            values = fixed_point.signed(head) + self._feedback.owed(plan.round) / unit
            largest = np.argpartition(-np.abs(values), (count := kept(job, manifest)) - 1)[:count]
            head[:] = 0
            head[largest] = fixed_point.encode(values[largest].clip(-most, most), 1, plan)
            self._feedback.keep((values - fixed_point.signed(head)) * unit)
        yield integers
