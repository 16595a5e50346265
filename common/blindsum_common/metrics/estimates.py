"""A metric with its 95% interval, which covers sampling and privacy noise together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from blindsum_common.results.summary import Scores

Z = NormalDist().inv_cdf(0.975)
TOO_FEW = "there are too few validation units"
TOO_NOISY = "there are too few validation units for this much privacy noise"


@dataclass(frozen=True)
class Estimate:
    """A metric's value, with the ends of its 95% interval.

    If the figure would mean nothing, `withheld` says why it is not to be shown. A mean of too many
    clipped values is withheld but keeps its `value`, by which checkpoints can still be compared.
    """

    value: float | None
    low: float = 0.0
    high: float = 0.0
    noise: float = 0.0  # The standard deviation that privacy noise gives it.
    sampling: float = 0.0  # The standard deviation that comes from which units were held out.
    withheld: str = ""

    @classmethod
    def without_value(cls, why: str) -> Self:
        return cls(None, withheld=why)


def scores_of(estimates: Mapping[str, Estimate]) -> Scores:
    """Convert estimates into the scores that results report, without any withheld value."""
    given = {name: it for name, it in estimates.items() if not it.withheld}
    return Scores(
        metrics={name: None if it.withheld else it.value for name, it in estimates.items()},
        metrics_interval={name: (it.low, it.high) for name, it in given.items()},
        metrics_noise={name: it.noise for name, it in given.items() if it.noise},
        metrics_withheld={name: it.withheld for name, it in estimates.items() if it.withheld},
    )


@dataclass(frozen=True)
class ValidationCount:
    """The number of validation units behind a total, and how noisy that number is."""

    count: float
    noise: float  # The standard deviation of the noise in `count`.
    # How many independent examples each unit is worth: more for a whole site, and less for one
    # of a person's rows.
    examples_each: float = 1.0

    @property
    def size(self) -> float:
        """The effective number of independent examples."""
        return self.count * self.examples_each


def score_interval(value: float, variance: Callable[[float], float]) -> tuple[float, float]:
    """Return Wilson's 95% score interval for a value in [0, 1], with any variance function.

    It holds each true value that is within Z of its own standard deviations of `value`, and so
    keeps its coverage near 0 and 1.
    """

    def end(outside: float) -> float:
        inside = value
        for _ in range(50):
            middle = (inside + outside) / 2
            if (middle - value) ** 2 <= Z**2 * variance(middle):
                inside = middle
            else:
                outside = middle
        return outside

    return end(0.0), end(1.0)
