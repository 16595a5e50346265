"""The two sides of each `aggregation.protocol`."""

from collections.abc import Callable
from dataclasses import dataclass

from blindsum.errors import missing_extra
from blindsum.identity import Identity
from blindsum.job.spec import Job
from blindsum.sums.aggregator import Aggregator, Spool
from blindsum.sums.contributor import Contributor
from blindsum.sums.keys import SumKeys
from blindsum.sums.masking_aggregator import MaskingAggregator
from blindsum.sums.masking_contributor import MaskingContributor
from blindsum.sums.sharing import SharingAggregator, SharingContributor
from blindsum.v1.sum_pb2 import Plan


@dataclass(frozen=True)
class SumProtocol:
    aggregator: Callable[[Plan, Spool], Aggregator]
    contributor: Callable[[Plan, bytes, SumKeys, Identity], Contributor]


def protocol_of(job: Job, where: str = "this machine") -> SumProtocol:
    """Raises InputError if it needs an extra that is not installed."""
    name = job.aggregation.protocol
    if name == "masking":
        return SumProtocol(MaskingAggregator, MaskingContributor)
    if name == "sharing":
        return SumProtocol(SharingAggregator, SharingContributor)
    if name == "none":
        return SumProtocol(Aggregator, lambda plan, *_: Contributor(plan))
    try:
        from blindsum.sums.homomorphic import HomomorphicAggregator, HomomorphicContributor
    except ImportError:
        raise missing_extra(f"Homomorphic sums need an extra on {where}", "homomorphic") from None
    return SumProtocol(HomomorphicAggregator, HomomorphicContributor)
