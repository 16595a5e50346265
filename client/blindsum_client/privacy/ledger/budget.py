"""A dataset's lifetime budget, as a Renyi filter (Feldman and Zrnic 2021).

The filter has one order, which is fixed before the first release. It keeps the sum of all releases'
divergences at that order within the divergence that the lifetime epsilon and delta allow. That
holds even when each job is chosen after seeing the results of the last, which choosing the order
afterwards would not.

Accounts that are outside the filter are composed with it by adding epsilons and deltas.
"""

import functools
import math
from dataclasses import dataclass

from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger.entries import Account, Dataset
from blindsum_common.job.capacity import Capacity
from blindsum_common.privacy.accounting import ORDERS, conversion_term, gaussian_order
from blindsum_common.privacy.calibration import Calibration
from blindsum_common.privacy.padding import OVERFLOW_DELTA

# A tolerance for rounding, so that a job exactly as large as the budget fits it.
SLACK = 1 + 1e-12


class BudgetError(RefusalError):
    """A job does not fit what is left of a dataset's lifetime budget.

    `discreet` is the same refusal without the amount that is left.
    """

    def __init__(self, name: str, cost: float, left: float, dataset: str) -> None:
        self.discreet = f'the job needs {name} {cost:.4g}, more than dataset "{dataset}" has left'
        detail = f"{self.discreet} ({left:.4g})"
        if cost <= left:
            detail = (
                f'dataset "{dataset}" has about epsilon {left:.4g} left, but with its sampling and '
                f"delta this job costs more than its {cost:.4g} at the ledger's Renyi order; lower "
                "privacy.epsilon, or raise privacy.sample_rate"
            )
        super().__init__("budget", detail)


@dataclass(frozen=True)
class Budget:
    """A dataset's lifetime budget, and the jobs that count against it.

    Every job counts, except one that ended without releasing anything.
    """

    dataset: Dataset
    accounts: list[Account]  # Its own and its twins', the oldest first.
    twins: list[Dataset]  # The other datasets that have some of its rows.
    on_hold: bool  # Whether the ledger has a gap that nobody has accounted for.

    @property
    def epsilon(self) -> float:
        return min(dataset.epsilon for dataset in [self.dataset, *self.twins])

    @property
    def delta(self) -> float:
        return min(dataset.delta for dataset in [self.dataset, *self.twins])

    @functools.cached_property
    def order(self) -> float | None:
        """The filter's Renyi order, or None until the first job has fixed it."""
        return next((it.ledger_order for it in self.accounts if it.ledger_order), None)

    @property
    def delta_left(self) -> float:
        """The delta that is left for the filter. Its jobs share this, and do not use it up."""
        left = self.delta - math.fsum(it.delta for it in self._outside_filter)
        return left if left > OVERFLOW_DELTA else 0.0

    @property
    def committed(self) -> float:
        """The divergence that the filter's jobs have spent or reserved."""
        return math.fsum(account.committed for account in self._in_filter)

    @property
    def epsilon_spent(self) -> float:
        """A bound on the epsilon of all that is spent or reserved, at the lifetime delta."""
        outside = math.fsum(account.epsilon for account in self._outside_filter)
        if not (self.order and self.committed):
            return outside
        added = math.fsum(map(job_epsilon, self._in_filter))
        if not self.delta_left:
            return outside + added
        composed = self.committed + conversion_term(self.order, self.delta_left)
        # For the first few jobs, adding their epsilons can be the tighter bound.
        may_add = math.fsum(account.delta for account in self._in_filter) <= self.delta_left * SLACK
        return outside + (min(added, composed) if may_add else composed)

    @property
    def capacity(self) -> Capacity:
        """What is left for further jobs, as an epsilon and as a Renyi divergence."""
        epsilon, delta = self._filter_epsilon, self.delta_left
        if self.on_hold or epsilon <= 0 or delta <= 0:
            return Capacity(0.0, 0.0, self.order or 0.0, True)
        order = self.order or gaussian_order(epsilon, delta)
        left = max(0.0, self._max_rdp(order) - self.committed)
        if self.order:
            # Take what is left as one Gaussian release, and convert it at that one's best order.
            largest = min(left / order * it + conversion_term(it, delta) for it in ORDERS)
            epsilon = min(epsilon, max(largest, 0.0)) if left > 1e-6 else 0.0
        return Capacity(epsilon, left, order, self.order is not None, self.delta)

    @property
    def epsilon_left(self) -> float:
        return self.capacity.epsilon

    @property
    def guaranteed(self) -> bool:
        """Whether every job that counts had differential privacy for the dataset's unit."""
        units = {it.name: it.unit for it in [self.dataset, *self.twins]}
        return all(it.protects and units[it.dataset] == self.dataset.unit for it in self.accounts)

    @property
    def own_accounts(self) -> list[Account]:
        return [account for account in self.accounts if account.dataset == self.dataset.name]

    @property
    def open_jobs(self) -> list[str]:
        return [account.job_id for account in self.own_accounts if not account.closed]

    def has_room(self, order: float, divergence: float) -> bool:
        """Whether the filter admits this much more Renyi divergence at this order."""
        if self.on_hold or self.order not in (None, order) or not self.delta_left:
            return False
        return self.committed + divergence <= self._max_rdp(order) * SLACK

    def order_for(self, calibration: Calibration, delta: float) -> float:
        """The order at which a job would be charged. Raises BudgetError if the job does not fit."""
        if delta > self.delta * SLACK:
            raise BudgetError("delta", delta, self.delta, self.dataset.name)
        orders = [self.order] if self.order else self._first_orders(calibration)
        for order in orders:
            if self.has_room(order, calibration.ledger_divergence(order)):
                return order
        raise BudgetError(
            "epsilon", calibration.ledger_epsilon, self.epsilon_left, self.dataset.name
        )

    def _first_orders(self, calibration: Calibration) -> list[float]:
        """Return the orders at which the first job may fix the filter, the best first.

        The best holds the most jobs. A job that is too large for it tries the nearest ones.
        """
        if not (self._filter_epsilon > 0 and self.delta_left):
            return []
        best = gaussian_order(self._filter_epsilon, self.delta_left)
        # Above the job's own order, the cost of sampled training is known only from its plan.
        known = calibration.main is not None or not calibration.main_budget
        orders = [order for order in ORDERS if known or order <= calibration.order]
        return sorted(orders, key=lambda order: abs(math.log(order / best)))

    def _max_rdp(self, order: float) -> float:
        return self._filter_epsilon - conversion_term(order, self.delta_left)

    @property
    def _filter_epsilon(self) -> float:
        return self.epsilon - math.fsum(account.epsilon for account in self._outside_filter)

    @property
    def _in_filter(self) -> list[Account]:
        return [it for it in self.accounts if it.ledger_order and it.ledger_order == self.order]

    @property
    def _outside_filter(self) -> list[Account]:
        return [it for it in self.accounts if not it.ledger_order or it.ledger_order != self.order]


def job_epsilon(account: Account) -> float:
    """A bound on what one job has spent, or until it is closed may spend, at its own delta."""
    if not (account.closed and account.ledger_order):
        return account.epsilon
    # `epsilon` is `rdp_budget` plus a conversion term, so unspent divergence comes straight off it.
    unspent = account.rdp_budget - max(account.training, account.validation)
    return max(account.epsilon - unspent, 0.0)
