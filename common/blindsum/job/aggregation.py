"""How a job's vectors are combined: the protocol, the groups, and the rule over their means."""

from typing import Annotated, Literal

from pydantic import Field

from blindsum.settings import AnyCase, Section

MAX_SITES = 500  # In one sum.
DEFAULT_ROSTER = 100
MAX_MEMBERS = 10_000
Rule = Literal["mean", "median", "trimmed_mean", "krum", "multi_krum", "foolsgold", "rffl"]


class Aggregation(Section):
    protocol: Annotated[Literal["masking", "sharing", "homomorphic", "none"], AnyCase] = "masking"
    rule: Annotated[Rule, AnyCase] = "mean"
    min_sites: int = Field(3, ge=1, le=MAX_SITES)
    max_weight: float = Field(1.0, gt=0, le=1)
    group_size: int | None = Field(None, ge=1, le=MAX_SITES)
    max_roster: int = Field(DEFAULT_ROSTER, ge=2, le=MAX_SITES)
    tolerate: int = Field(1, ge=0, le=MAX_SITES)
    suspend_after: int | None = Field(None, ge=1)

    @property
    def grouped(self) -> bool:
        """Whether sites are split among several sums, afresh for each."""
        return self.rule != "mean" or self.group_size is not None

    @property
    def least_groups(self) -> int:
        """The fewest opened groups that the rule may be applied to."""
        if self.rule == "mean":
            return 1
        return 2 * self.tolerate + (3 if self.rule in ("krum", "multi_krum") else 1)
