"""From a job's epsilon to the noise of each of its releases, or the other way round.

Every site works this out for itself. Nothing here depends on data, except through a declared size.
"""

import functools
import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal

from blindsum_common.job.spec import MAX_LOCAL_STEPS, Job
from blindsum_common.privacy.accounting import (
    ORDERS,
    Gaussian,
    best_epsilon,
    epsilon,
    gaussian_order,
    least_noise,
    max_rdp,
)
from blindsum_common.secagg.kinds import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
    Kind,
)
from blindsum_common.tasks.table import TableTask

DEFAULT_BATCH_SIZE = 32

# Parts of the divergence allowed for the training units. Training itself gets the rest.
_COUNT_SHARE = 0.01
_SHARES = {STATISTICS: 0.10, HISTOGRAMS: 0.018, DISTANCES: 0.007}
# A site is in both parts of its own split, so under site privacy evaluation is paid from it too.
_SITE_EVALUATION_SHARE = 0.10
# The part of all evaluation's allowance that goes to the final model.
_FINAL_SHARE = 0.7
# However little its training costs, a job is allowed this much, so its other releases can fit.
_LEAST_BUDGET = Gaussian(1e4)


@dataclass(frozen=True)
class Calibration:
    epsilon: float  # Of the whole job: a hard cap.
    order: float
    cap: float  # The same cap, as a divergence at `order`.
    training_cap: float
    training_epsilon: float  # What the training rounds would cost alone.
    ledger_epsilon: float  # The job's cost for one record or person.
    count_noise: float
    noise: dict[Kind, float]  # Zero for training whose noise depends on a site's declared size.
    training: Gaussian | None  # All its rounds at one site, unless they depend on that size.
    sensitivity: int  # How many clip norms one record or person can move a release by.

    def ledger_divergence(self, order: float) -> float:
        """What the whole job costs one record or person, at a ledger's order.

        A plain Gaussian's divergence is proportional to the order, and so is all of the job's
        but that of sampled training.
        """
        divergence = self.cap * order / self.order
        if self.training and self.training.rate < 1:
            others = (self.cap - self.training_cap) * order / self.order
            divergence = max(divergence, others + self.training.divergence(order))
        return divergence * self.sensitivity**2


def calibrate(job: Job) -> Calibration:
    privacy, delta = job.privacy, job.privacy.delta
    by_site = privacy.unit == "site"
    count_share = 0.0 if by_site else _COUNT_SHARE
    kinds = [STATISTICS] * isinstance(job.task, TableTask) + [HISTOGRAMS, DISTANCES] * job.assesses
    shares = {kind: _SHARES[kind] for kind in kinds}
    evaluation_share = _SITE_EVALUATION_SHARE if by_site and job.training.validation else 0.0
    share = 1 - count_share - sum(shares.values()) - evaluation_share

    rate = 1.0 if by_site else privacy.sample_rate
    steps = job.rounds_per_site * (_local_steps(job, rate) if job.noises_locally and rate else 1)
    if privacy.epsilon is not None and not job.trains:
        total, share, sigma, rate = privacy.epsilon, 0.0, 0.0, None
        order = _best_order(total, delta, 1.0, 1.0, 1)
        cap = max_rdp(total, order, delta)
        # One part is kept back, so that any one of these sums can be repeated.
        shares = dict.fromkeys(kinds, (1 - count_share) / (len(kinds) + 1))
    elif privacy.epsilon is not None:
        total = privacy.epsilon
        order = _best_order(total, delta, share, rate or 1.0, steps)
        cap = max_rdp(total, order, delta)
        sigma = _noise(share * cap, order, rate, steps) if rate else 0.0
    elif privacy.noise_multiplier is not None and rate is not None:
        sigma = privacy.noise_multiplier
        run = Gaussian(sigma, rate, steps)
        needs = {a: max(run.divergence(a) / share, _LEAST_BUDGET.divergence(a)) for a in ORDERS}
        order = min(ORDERS, key=lambda a: epsilon(needs[a], a, delta))
        cap = needs[order] * (1 + 1e-9)
        total = epsilon(cap, order, delta)
    else:
        raise ValueError("the job asks for no differential privacy")

    noise = {TRAINING: sigma} | {kind: _noise(part * cap, order) for kind, part in shares.items()}
    if job.training.validation:
        for_evaluation = cap * evaluation_share if by_site else cap
        interim = len(job.evaluation_rounds)
        noise[FINAL_EVALUATION] = _noise(for_evaluation * (_FINAL_SHARE if interim else 1), order)
        if interim:
            noise[EVALUATION] = _noise(for_evaluation * (1 - _FINAL_SHARE), order, steps=interim)
    return Calibration(
        epsilon=total,
        order=order,
        cap=cap,
        training_cap=share * cap,
        training_epsilon=(
            best_epsilon(Gaussian(sigma, rate, steps), delta)
            if rate
            else epsilon(share * cap, order, delta)
        ),
        # One record can turn a site's whole update round: twice the sensitivity. All releases of
        # a site job are plain Gaussians, so together they are one, of this multiplier.
        ledger_epsilon=(
            best_epsilon(Gaussian(math.sqrt(order / (2 * cap)) / 2), delta) if by_site else total
        ),
        count_noise=_noise(count_share * cap, order) if count_share else 0.0,
        noise=noise,
        training=Gaussian(sigma, rate, steps) if rate else None,
        sensitivity=2 if by_site else 1,
    )


def local_training(job: Job, calibration: Calibration, declared_units: int) -> Gaussian:
    """One round of DP-SGD at a site of this declared size."""
    batch_size = job.training.batch_size or DEFAULT_BATCH_SIZE
    rate = job.privacy.sample_rate or min(1.0, batch_size / declared_units)
    steps = _local_steps(job, rate)
    sigma = calibration.noise[TRAINING] or _noise(
        calibration.training_cap, calibration.order, rate, steps * job.rounds_per_site
    )
    return Gaussian(sigma, rate, steps)


def _local_steps(job: Job, rate: float) -> int:
    by_epochs = min(MAX_LOCAL_STEPS, max(1, round(job.training.local_epochs / rate)))
    return job.training.local_steps or by_epochs


@functools.lru_cache(64)
def _best_order(target: float, delta: float, share: float, rate: float, steps: int) -> float:
    """The order that needs the least noise. Sampling only lowers it from the Gaussian's best."""
    usable = [order for order in ORDERS if max_rdp(target, order, delta) > 0]
    best = gaussian_order(target, delta)
    least = math.inf
    for order in reversed(usable[: usable.index(best) + 1]):
        sigma = least_noise(share * max_rdp(target, order, delta), order, rate, steps)
        if sigma > least:
            break
        best, least = order, sigma
    return best


def _noise(divergence: float, order: float, rate: float = 1.0, steps: int = 1) -> float:
    """Rounded up to four digits, so that sites whose arithmetic differs in the last place agree."""
    sigma = Decimal(least_noise(divergence, order, rate, steps))
    return float(Context(prec=4, rounding=ROUND_CEILING).plus(sigma))
