"""What all of a site's jobs share."""

from dataclasses import dataclass, field

from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.availability import Availability
from blindsum_client.policy.trust import Trust
from blindsum_client.privacy.ledger import Ledger
from blindsum_client.privacy.ledger.echo import Echo
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_common.membership.identity import Federation, Identity
from blindsum_common.runtime.log import Log
from blindsum_common.transport.link import Link
from blindsum_common.v1.site_pb2 import ConnectRequest


@dataclass
class SiteContext:
    folder: MemberFolder
    identity: Identity
    federation: Federation
    ledger: Ledger
    approvals: Approvals
    workers: WorkerFactory
    log: Log
    timers: bool  # Off where sites take turns in one process, and time means nothing.
    availability: Availability
    trust: Trust
    echo: Echo
    link: Link[ConnectRequest] = field(default_factory=lambda: Link(ConnectRequest))

    def post_ledger(self) -> None:
        """Bring the coordinator's copy of the ledger up to date, ahead of whatever was charged."""
        if news := self.echo.news():
            self.link.post(ConnectRequest(ledger=news))
