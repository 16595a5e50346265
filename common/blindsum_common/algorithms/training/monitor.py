"""Noticing that training goes badly: noise that drowns the signal, or a loss that diverges."""

import math
from collections.abc import Sequence

import numpy as np

from blindsum_common.arrays import squared_norm, strides
from blindsum_common.metrics import Estimate
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.quantization import RING
from blindsum_common.settings.job import JobSettings
from blindsum_common.tasks.table import TableTask

# Later on, a total that is all noise may only mean that training has converged.
_FIRST_ROUNDS = 10
# A numeric target leaves room in the clip for its rare large errors, so its signal shows later.
_FIRST_ROUNDS_OF_A_NUMBER = 50


def signal_in(aggregate: Aggregate, measured: int) -> tuple[float, ...]:
    """By how many standard deviations a total is longer than its noise alone would be.

    Gives nothing for a total without noise, or once enough rounds have been `measured`.
    """
    if measured >= _FIRST_ROUNDS_OF_A_NUMBER or not aggregate.totals:
        return ()
    total = aggregate.totals[0]
    first, values = total.plan.segments[0], fixed_point.signed(total.integers)
    if not first.noise or total.plan.packing not in (0, RING):
        return ()
    energy = sum(squared_norm(values[at].astype(np.float64)) for at in strides(first.length))
    shares = shares_added(total.plan, total.survivors)
    variance = shares * (first.noise / first.step) ** 2 + len(total.survivors) / 12
    return ((energy / variance - first.length) / math.sqrt(2 * first.length),)


def drowning(job: JobSettings, signal: Sequence[float]) -> str:
    """A warning if the first totals cannot be told from noise, and otherwise nothing."""
    numeric = isinstance(job.task, TableTask) and job.task.classes is None
    rounds = _FIRST_ROUNDS_OF_A_NUMBER if numeric else _FIRST_ROUNDS
    sums = np.cumsum(signal)
    if len(sums) < rounds or any(
        sums[it - 1] > 2 * math.sqrt(it) for it in (_FIRST_ROUNDS, rounds)
    ):
        return ""
    return (
        f"noise drowns the signal: the first {rounds} totals cannot be told from noise "
        "alone. Use more rows or sites, fewer rounds or weights, a lower clip, or a larger epsilon"
    )


def watch_loss(least: float | None, loss: Estimate | None) -> tuple[float | None, dict[str, str]]:
    """The least upper bound on the loss so far, and any change in the warning of divergence."""
    if loss is None or loss.value is None:
        return least, {}
    text = ""
    if least is not None and loss.low > least + abs(least) / 2:
        text = f"the loss is diverging: it has risen to {loss.value:.3g}. Lower the learning rate"
    return loss.high if least is None else min(least, loss.high), {"divergence": text}
