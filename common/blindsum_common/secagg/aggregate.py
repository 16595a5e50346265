"""What secure aggregation gives the coordinator: opened totals, and who was in them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.v1.sum_pb2 import Plan


class NoisyTotal(NamedTuple):
    """One segment of a total, with the standard deviation of the noise in each of its values."""

    values: Floats
    noise: float


@dataclass(frozen=True)
class GroupTotal:
    """The opened and checked sum of one group of sites."""

    plan: Plan
    integers: Array
    survivors: list[str]
    norm: float = 0.0  # Without its noise, where a narrow ring's scale follows it.

    def __getitem__(self, name: str) -> NoisyTotal:
        """Decode the segment of this name."""
        for segment, span in fixed_point.spans(self.plan):
            if segment.name == name:
                noise = segment.noise * math.sqrt(shares_added(self.plan, self.survivors))
                return NoisyTotal(fixed_point.reals(self.integers, self.plan, span), noise)
        raise KeyError(name)

    @property
    def sizes(self) -> list[int]:
        """The survivors' declared sizes, which are zero under site privacy."""
        return [keys.units for keys in self.plan.roster if keys.site in self.survivors]


@dataclass(frozen=True)
class Aggregate:
    """All that one step of an algorithm opened: one total, or one for each group of sites."""

    totals: list[GroupTotal]
    spoiled: list[list[str]] = field(default_factory=list)  # The groups that gave none.
    dropped: dict[str, str] = field(default_factory=dict)  # Why, by site, in any of the attempts.
    impossible: int = 0  # How many of the spoiled groups gave a total that honest sites cannot.
    seconds: dict[str, float] = field(default_factory=dict)  # From the plan to a site's last byte.

    def __getitem__(self, name: str) -> NoisyTotal:
        """The segment of this name, added up over the groups."""
        groups = [total[name] for total in self.totals]
        values = np.sum([group.values for group in groups], axis=0)
        return NoisyTotal(values, math.hypot(*(group.noise for group in groups)))

    @property
    def survivors(self) -> list[str]:
        return sorted(site for total in self.totals for site in total.survivors)
