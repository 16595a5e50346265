"""From a job's epsilon to the noise of each of its queries, or the other way round.

Every site works this out for itself. Nothing here depends on data, except through a declared size.
A job's epsilon is turned into a budget of Renyi divergence (RDP) at one order, and each query gets
its share of that. The main query, which has no share of its own, takes the rest.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal

from blindsum_common.privacy.accounting import (
    ORDERS,
    Gaussian,
    best_epsilon,
    epsilon,
    gaussian_order,
    least_noise,
    max_rdp,
)
from blindsum_common.privacy.query import COUNT_SHARE, Part, Query, free_share
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.privacy import Privacy
from blindsum_common.settings.training import DEFAULT_BATCH_SIZE, MAX_LOCAL_STEPS

# However little its main query costs, a job is allowed this much, so that its others can fit.
_LEAST_BUDGET = Gaussian(1e4)


@dataclass(frozen=True)
class Calibration:
    """A job's privacy cost, and the least noise multiplier for each of its releases."""

    epsilon: float  # Of the whole job. No site goes beyond it.
    order: float
    rdp_budget: float  # The same limit, as a divergence at `order`.
    main_budget: float  # The part of that which is left for the main query.
    main_epsilon: float  # What the main query would cost alone, if none of its runs is lost.
    main: Gaussian | None  # All its runs at one site, unless they depend on that site's size.
    ledger_epsilon: float  # The job's cost for one record or person.
    count_noise: float  # Of a site's declared size.
    noise: dict[str, float]  # By query. Zero where it depends on a site's declared size.
    sensitivity: int  # How many clip norms one record or person can move a release by.

    def ledger_divergence(self, order: float) -> float:
        """What the whole job costs one record or person, at a ledger's order.

        A plain Gaussian's divergence is proportional to the order, and so is all of the job's
        but that of a sampled main query.
        """
        divergence = self.rdp_budget * order / self.order
        if self.main and self.main.rate < 1:
            others = (self.rdp_budget - self.main_budget) * order / self.order
            divergence = max(divergence, others + self.main.divergence(order))
        return divergence * self.sensitivity**2


def calibrate(job: JobSettings, queries: Sequence[Query]) -> Calibration:
    """Find each query's noise. Raises ValueError if the queries' shares cannot all be met."""
    privacy, delta = job.privacy, job.privacy.delta
    if not privacy.enabled:
        raise ValueError("the job asks for no differential privacy")
    main = _main_query(privacy, queries)
    share = _share_left(privacy, queries, "training") if main else 0.0
    rate = main.sample_rate if main else None
    steps, planned = (main.runs, main.runs - main.spare_runs) if main else (1, 1)
    if main and main.update and main.update.noised_locally and rate:
        steps, planned = (runs * _local_steps(job, rate) for runs in (steps, planned))

    if privacy.epsilon is not None:
        total = privacy.epsilon
        order = _best_order(total, delta, share or 1.0, rate or 1.0, planned)
        budget, extra = max_rdp(total, order, delta), 0.0
        sigma = _noise(share * budget, order, rate, steps) if rate else 0.0
    elif privacy.noise_multiplier is not None and rate is not None:
        sigma = privacy.noise_multiplier
        run = Gaussian(sigma, rate, planned)
        needs = {a: max(run.divergence(a) / share, _LEAST_BUDGET.divergence(a)) for a in ORDERS}
        order = min(ORDERS, key=lambda a: epsilon(needs[a], a, delta))
        budget = needs[order] * (1 + 1e-9)
        extra = Gaussian(sigma, rate, steps - planned).divergence(order)  # For the spare runs.
        total = epsilon(budget + extra, order, delta)
    else:
        raise ValueError("without an epsilon, there must be a main query with a sample rate")

    noise = {main.name: sigma} if main else {}
    for query in queries:
        if query.budget_share is not None:
            noise[query.name] = _noise(query.budget_share * budget, order, steps=query.runs)
    mechanism = Gaussian(sigma, rate, steps) if rate else None
    ledger_epsilon, count_noise = total, 0.0
    if privacy.unit == "site":
        # One record can turn a site's whole vector round: twice the sensitivity. All releases of
        # a site job are plain Gaussians, so together they are one, of this multiplier.
        ledger_epsilon = best_epsilon(
            Gaussian(math.sqrt(order / (2 * (budget + extra))) / 2), delta
        )
    else:
        count_noise = _noise(COUNT_SHARE * budget, order)
    return Calibration(
        epsilon=total,
        order=order,
        rdp_budget=budget + extra,
        main_budget=share * budget + extra,
        main_epsilon=(
            best_epsilon(replace(mechanism, steps=planned), delta)
            if mechanism
            else epsilon(share * budget, order, delta)
        ),
        main=mechanism,
        ledger_epsilon=ledger_epsilon,
        count_noise=count_noise,
        noise=noise,
        sensitivity=2 if privacy.unit == "site" else 1,
    )


def local_training(job: JobSettings, calibration: Calibration, declared_units: int) -> Gaussian:
    """One round of DP-SGD at a site of this declared size."""
    batch_size = job.training.batch_size or DEFAULT_BATCH_SIZE
    rate = job.privacy.sample_rate or min(1.0, batch_size / declared_units)
    steps = _local_steps(job, rate)
    if calibration.main:
        return Gaussian(calibration.main.sigma, rate, steps)
    rounds = job.rounds_per_site + job.spare_rounds
    sigma = _noise(calibration.main_budget, calibration.order, rate, steps * rounds)
    return Gaussian(sigma, rate, steps)


def _main_query(privacy: Privacy, queries: Sequence[Query]) -> Query | None:
    mains = [query for query in queries if query.budget_share is None]
    if len(mains) > 1 or any(it.parts_charged(privacy) != ("training",) for it in mains):
        raise ValueError("only one query can take the rest of the budget, of the training part")
    if any(query.sample_rate != 1 for query in queries if query not in mains):
        raise ValueError("only the main query can be sampled")
    if not all(query.budget_share is None or query.budget_share > 0 for query in queries):
        raise ValueError("a query's share of the budget must be above zero")
    if min(_share_left(privacy, queries, part) for part in ("training", "validation")) < -1e-9:
        raise ValueError("the queries' shares add up to more than the budget")
    if mains and _share_left(privacy, queries, "training") < 1e-9:
        raise ValueError("the other queries' shares leave nothing for the main one")
    return mains[0] if mains else None


def _share_left(privacy: Privacy, queries: Sequence[Query], part: Part) -> float:
    charged = (query for query in queries if part in query.parts_charged(privacy))
    whole = free_share(privacy) if part == "training" else 1.0
    return whole - sum(query.budget_share or 0.0 for query in charged)


def _local_steps(job: JobSettings, rate: float) -> int:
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
    """The least noise multiplier, rounded up to four digits so that all machines agree on it."""
    sigma = Decimal(least_noise(divergence, order, rate, steps))
    return float(Context(prec=4, rounding=ROUND_CEILING).plus(sigma))
