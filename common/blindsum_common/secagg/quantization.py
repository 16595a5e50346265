"""How a plan's first segment is packed: in how many bits, and for a narrow ring at what scale.

Sites compare these numbers exactly, so they use only arithmetic that is the same on every machine.
"""

import math

from blindsum_common.compression.base import Packing
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.settings.compression import FULL_WIDTH, MIN_NOISE_STEPS, bits_for, least_reach
from blindsum_common.settings.job import JobSettings
from blindsum_common.v1 import sum_pb2
from blindsum_common.v1.sum_pb2 import Plan

RING = sum_pb2.PACKING_RING
VOTES = sum_pb2.PACKING_VOTES
LEVELS = sum_pb2.PACKING_LEVELS
SPARSE = sum_pb2.PACKING_SPARSE

CHECKSUMS = 32
_MOST_SPARSE_BITS = 16
# Checksums need this many bits more than the values that they add up.
_CHECKSUM_HEADROOM = 16
# In deviations of the total. A value in 700 lies further out, which costs less than a coarser grid.
_LEAST_LOADING = 3.2
# A repeated sum costs budget, so under noise the signal gets a wide berth.
_NOISED_LOADING = 8


def narrow(job: JobSettings, plan: Plan, packing: Packing) -> None:
    """Pack the model update of a plan that is otherwise complete."""
    width = job.compression.width
    if packing == VOTES:
        plan.packing, plan.packed_bits = VOTES, len(plan.roster).bit_length() if job.masked else 1
    elif packing == SPARSE:
        plan.packing, plan.packed_bits = SPARSE, min(width, _MOST_SPARSE_BITS)
    elif packing == LEVELS:
        plan.packing, plan.packed_bits = LEVELS, width
    # Masked sites need one scale, which comes from earlier totals. Under DP a first sum on the
    # finest grid finds it, since none can be wasted. Without DP a sum that wraps is repeated.
    elif packing == RING and (plan.expected_norm or not job.privacy.enabled):
        _narrow_ring(plan, width)


def _narrow_ring(plan: Plan, width: int) -> None:
    first, sites = plan.segments[0], len(plan.roster)
    spread = plan.expected_norm / math.sqrt(first.length)
    reach = least_reach(shares_added(plan), noised=bool(first.noise))
    if first.noise:
        step = first.noise / MIN_NOISE_STEPS
        signal = min(_NOISED_LOADING * spread / step, 2.0**FULL_WIDTH)
        bits = max(width, bits_for(math.sqrt(reach * reach + signal * signal)))
    else:
        bits = max(width, bits_for(reach))
        half = 2 ** (bits - 1)
        # A short vector's norm says less about the next one's.
        loading = max(_LEAST_LOADING, math.sqrt(half) / 2) * (1 + 8 / math.sqrt(first.length))
        room = math.sqrt(half * half - _LEAST_LOADING * _LEAST_LOADING * sites / 6)
        step = max(first.step, loading * spread / room)
    if bits < FULL_WIDTH:
        plan.packing, plan.packed_bits = RING, bits
        plan.bits = max(plan.bits, 32 if bits + _CHECKSUM_HEADROOM <= 32 else 64)
        first.step, first.limit = step, first.limit + sites * step
