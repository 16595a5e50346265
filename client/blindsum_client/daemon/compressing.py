"""What a site does to its model update either side of the gate, so that less of it travels.

Before the gate there are only linear maps of norm at most 1, so a record's share of the vector
stays within its bound. After the gate, nothing is read but what has already been released.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.compression.base import Compressor, ErrorFeedback
from blindsum_common.compression.methods import kept
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.quantization import SPARSE
from blindsum_common.v1.sum_pb2 import Plan


class SiteCompression:
    """One site's use of a job's compressor, with the error feedback that it carries along."""

    def __init__(self, site: str, compressor: Compressor) -> None:
        self._site = site
        self._compressor = compressor
        self._feedback = ErrorFeedback(not compressor.job.privacy.per_example)

    @np.errstate(all="ignore")  # The gate deals with values that are not finite.
    def before_gate(self, plan: Plan, update: Floats, inputs: Mapping[str, Array]) -> Floats:
        return self._compressor.compress(update, plan.round, inputs, self._feedback)

    def after_gate(self, plan: Plan, pieces: Iterator[Array]) -> Iterator[Array]:
        return self._sparse(plan, pieces) if plan.packing == SPARSE else pieces

    def _sparse(self, plan: Plan, pieces: Iterator[Array]) -> Iterator[Array]:
        """Set all weights but the largest to zero."""
        job, manifest, first = self._compressor.job, self._compressor.manifest, plan.segments[0]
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
