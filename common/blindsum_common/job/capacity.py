"""What is left of a dataset's lifetime budget, and how many more jobs fit in that."""

import functools
import math
from dataclasses import dataclass

from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import default_job
from blindsum_common.privacy.accounting import ORDERS
from blindsum_common.text import count_of


@dataclass(frozen=True)
class Capacity:
    epsilon: float  # About the largest that one more job could have.
    divergence: float  # The same, as a Renyi divergence at `order`.
    order: float
    order_is_fixed: bool  # Until it is, one job can take the whole of `epsilon`.
    delta: float = 1.0  # The largest that a job may have, where that is known.

    @property
    def stricter_delta(self) -> float | None:
        """The delta that jobs must set, if the default one is too large."""
        return self.delta if self.delta < default_job().privacy.delta else None

    def jobs_that_fit(self, epsilon: float) -> int:
        """Of table jobs with this epsilon, and otherwise the default settings where they can."""
        if not (
            epsilon > 0
            and self.order in ORDERS
            and 0 < self.divergence < math.inf
            and self.delta > 0
        ):
            return 0
        cost = _default_cost(epsilon, self.stricter_delta, self.order)
        alone = not self.order_is_fixed and epsilon <= self.epsilon
        return max(math.floor(self.divergence / cost), int(alone))


@functools.lru_cache(64)
def _default_cost(epsilon: float, delta: float | None, order: float) -> float:
    job = default_job(epsilon)
    if delta is not None:
        job = job.model_copy(update={"privacy": job.privacy.model_copy(update={"delta": delta})})
    return calibration_of(job).ledger_divergence(order)


def jobs_text(count: int, epsilon: float) -> str:
    return f"{count_of(count, 'more job')} of epsilon {epsilon:g}"
