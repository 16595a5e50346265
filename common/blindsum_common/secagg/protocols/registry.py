"""Finds the two sides of the protocol that a job's `aggregation.protocol` names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from blindsum_common.errors import missing_extra
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg.keys import JobKeys
from blindsum_common.secagg.protocols.aggregator import Aggregator, Spool
from blindsum_common.secagg.protocols.all_or_nothing import (
    AllOrNothingAggregator,
    AllOrNothingClient,
)
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.protocols.masking import MaskingAggregator, MaskingClient
from blindsum_common.secagg.protocols.relaying import RelayingAggregator, RelayingClient
from blindsum_common.secagg.protocols.sharing import SharingClientScheme, SharingServerScheme
from blindsum_common.settings.job import JobSettings
from blindsum_common.v1.sum_pb2 import Plan


@dataclass(frozen=True)
class SumProtocol:
    """A protocol of secure aggregation, as the constructors of its two sides."""

    aggregator: Callable[[Plan, Spool], Aggregator]
    client: Callable[[Plan, bytes, JobKeys, Identity], SecAggClient]


def protocol_of(
    job: JobSettings, where: str = "this machine", *, all_or_nothing: bool = False
) -> SumProtocol:
    """Return the job's protocol. Raises InputError if it needs an extra that is not installed."""
    name = job.aggregation.protocol
    if name == "masking" and all_or_nothing:
        return SumProtocol(AllOrNothingAggregator, AllOrNothingClient)
    if name == "masking":
        return SumProtocol(MaskingAggregator, MaskingClient)
    if name == "sharing":
        return SumProtocol(
            partial(RelayingAggregator, SharingServerScheme),
            partial(RelayingClient, SharingClientScheme),
        )
    if name == "none":
        return SumProtocol(Aggregator, lambda plan, *_: SecAggClient(plan))
    try:
        from blindsum_common.secagg.protocols.homomorphic import (
            HomomorphicClientScheme,
            HomomorphicServerScheme,
        )
    except ImportError:
        raise missing_extra(f"Homomorphic sums need an extra on {where}", "homomorphic") from None
    return SumProtocol(
        partial(RelayingAggregator, HomomorphicServerScheme),
        partial(RelayingClient, HomomorphicClientScheme),
    )
