"""What all of a site's jobs share."""

from dataclasses import dataclass, field

from blindsum.identity import Federation, Identity
from blindsum.link import Link
from blindsum.log import Log
from blindsum.v1.site_pb2 import ConnectRequest
from blindsum_client.approvals import Approvals
from blindsum_client.availability import Availability
from blindsum_client.folder import MemberFolder
from blindsum_client.ledger import Ledger
from blindsum_client.ledger.echo import Echo
from blindsum_client.trust import Trust
from blindsum_client.worker.supervisor import WorkerFactory


@dataclass
class Premises:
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
