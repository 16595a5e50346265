"""How a job's vectors are combined: the protocol, the groups, and the rule over their means."""

from typing import Annotated, Literal

from pydantic import Field

from blindsum_common.settings.toml import AnyCase, Section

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
        """The fewest groups that a round is started with."""
        if self.rule == "mean":
            return 1
        return 2 * self.tolerate + (3 if self.rule in ("krum", "multi_krum") else 1)

    def withstood(self, opened: int, impossible: int) -> int | None:
        """How many of the opened groups the rule should take for bad, or None if they are too few.

        A group with an impossible total held a bad site, which is then in no other. A group that
        failed in any other way may have been unlucky, and excuses nothing.
        """
        if self.rule == "mean":
            return 0 if opened else None
        # More impossible totals than were thought possible say nothing for the rest.
        at_large = self.tolerate - impossible if impossible <= self.tolerate else self.tolerate
        return min(self.tolerate, (opened - 1) // 2) if opened > 2 * at_large else None
