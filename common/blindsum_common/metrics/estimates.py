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
    """`withheld` says why the figure is not to be shown, if it would mean nothing.

    A mean of clipped values is withheld and keeps its `value`, by which checkpoints still compare.
    """

    value: float | None
    low: float = 0.0
    high: float = 0.0
    noise: float = 0.0  # The standard deviation that privacy noise gives it.
    sampling: float = 0.0  # The same, for the chance of which units were held out.
    withheld: str = ""

    @classmethod
    def without_value(cls, why: str) -> Self:
        return cls(None, withheld=why)


def scores_of(estimates: Mapping[str, Estimate]) -> Scores:
    given = {name: it for name, it in estimates.items() if not it.withheld}
    return Scores(
        metrics={name: None if it.withheld else it.value for name, it in estimates.items()},
        metrics_interval={name: (it.low, it.high) for name, it in given.items()},
        metrics_noise={name: it.noise for name, it in given.items() if it.noise},
        metrics_withheld={name: it.withheld for name, it in estimates.items() if it.withheld},
    )


@dataclass(frozen=True)
class Sample:
    """How many units a total is of."""

    count: float
    noise: float  # The standard deviation of the noise in `count`.
    # How many independent examples each unit is worth: more for a whole site, and less for one
    # of a person's rows.
    examples_each: float = 1.0

    @property
    def size(self) -> float:
        return self.count * self.examples_each


def score_interval(value: float, variance: Callable[[float], float]) -> tuple[float, float]:
    """Those true values from 0 to 1 that are within Z of their own deviations of `value`.

    This is Wilson's interval, for any variance. It keeps its coverage near 0 and 1.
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
