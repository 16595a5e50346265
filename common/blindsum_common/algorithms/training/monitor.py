"""What a job's operator should be warned of. Each function gives the words, or nothing."""

import math
from collections.abc import Sequence

import numpy as np

from blindsum_common.arrays import squared_norm, strides
from blindsum_common.job.spec import Job
from blindsum_common.metrics import Estimate
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.quantization import RING
from blindsum_common.tasks.table import TableTask
from blindsum_server.aggregation.collector import Aggregate
from blindsum_server.storage.checkpoint import Progress

# Later on, a total that is all noise may only mean that training has converged.
_FIRST_ROUNDS = 10
# A numeric target leaves room in the clip for its rare large errors, so its signal shows later.
_FIRST_ROUNDS_OF_A_NUMBER = 50
_LEAST_STALL_SECONDS, _STALL_ROUNDS = 300.0, 10


def note_signal(progress: Progress, aggregate: Aggregate) -> None:
    """By how many standard deviations each early total is longer than its noise alone would be."""
    for total in aggregate.totals[: _FIRST_ROUNDS_OF_A_NUMBER - len(progress.signal)][:1]:
        first, values = total.plan.segments[0], fixed_point.signed(total.integers)
        if first.noise and total.plan.packing in (0, RING):
            energy = sum(
                squared_norm(values[at].astype(np.float64)) for at in strides(first.length)
            )
            shares = shares_added(total.plan, total.survivors)
            variance = shares * (first.noise / first.step) ** 2 + len(total.survivors) / 12
            progress.signal.append((energy / variance - first.length) / math.sqrt(2 * first.length))


def drowning(job: Job, progress: Progress) -> str:
    numeric = isinstance(job.task, TableTask) and job.task.classes is None
    rounds = _FIRST_ROUNDS_OF_A_NUMBER if numeric else _FIRST_ROUNDS
    sums = np.cumsum(progress.signal)
    if len(sums) < rounds or any(
        sums[it - 1] > 2 * math.sqrt(it) for it in (_FIRST_ROUNDS, rounds)
    ):
        return ""
    return (
        f"noise drowns the signal: the first {rounds} totals cannot be told from noise "
        "alone. Use more rows or sites, fewer rounds or weights, a lower clip, or a larger epsilon"
    )


def note_loss(progress: Progress, estimate: Estimate | None) -> str | None:
    """None if there is no loss to judge by."""
    if estimate is None or (loss := estimate.value) is None:
        return None
    low, high, least = estimate.low, estimate.high, progress.least_loss
    progress.least_loss = high if least is None else min(least, high)
    if least is None or low <= least + abs(least) / 2:
        return ""
    return f"the loss is diverging: it has risen to {loss:.3g}. Lower the learning rate"


def stalled(silent_seconds: float, round_seconds: float, awaited: Sequence[str]) -> str:
    limit = max(_LEAST_STALL_SECONDS, _STALL_ROUNDS * round_seconds)
    if silent_seconds < limit:
        return ""
    whom = f"; it waits for {', '.join(awaited[:10])}" if awaited else ""
    return f"stalled: no round has finished for over {limit / 60:.0f} minutes{whom}"
