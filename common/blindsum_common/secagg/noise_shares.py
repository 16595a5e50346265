"""How much of a sum's noise each site adds.

A segment's `noise` is the standard deviation of one share. Variances add, so noise is counted in
shares, and the counts are integers that every site and the coordinator get exactly.
"""

from collections.abc import Iterable

from blindsum_common.v1.sum_pb2 import Plan


def shares_added(plan: Plan, sites: Iterable[str] | None = None) -> int:
    """How many shares these sites add between them. By default, the whole roster."""
    names = {keys.site for keys in plan.roster} if sites is None else set(sites)
    unconfirmed = len(names.intersection(plan.unconfirmed))
    return len(names) - unconfirmed + unconfirmed * plan.noise_shares
