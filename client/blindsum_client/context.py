"""What all of a site's jobs share."""

from dataclasses import dataclass, field

from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.availability import Availability
from blindsum_client.policy.trust import Trust
from blindsum_client.privacy.ledger import Ledger
from blindsum_client.privacy.ledger.echo import RemoteLedgerCopy
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_common.membership.identity import Federation, Identity
from blindsum_common.runtime.log import Log
from blindsum_common.transport.link import Link
from blindsum_common.v1.site_pb2 import ConnectRequest


@dataclass
class SiteContext:
    """The site's keys, ledger, policy state and link, which each of its jobs is given."""

    folder: MemberFolder
    identity: Identity
    federation: Federation
    ledger: Ledger
    approvals: Approvals
    workers: WorkerFactory
    log: Log
    timers: bool  # False where simulated sites take turns, so that elapsed time means nothing.
    availability: Availability
    trust: Trust
    echo: RemoteLedgerCopy
    link: Link[ConnectRequest] = field(default_factory=lambda: Link(ConnectRequest))

    def post_ledger(self) -> None:
        """Send the coordinator whatever its copy of the ledger lacks.

        Call this after a charge and before the release, so that the copy arrives first.
        """
        if news := self.echo.news():
            self.link.post(ConnectRequest(ledger=news))
