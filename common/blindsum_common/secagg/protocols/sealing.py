"""Messages from one site to another, which pass through the server and which it cannot read.

A site that cannot unseal a message complains, and the server decides whom to blame.
"""

from collections import Counter

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blindsum_common.secagg.keys import JobKeys, derive
from blindsum_common.secagg.protocols.aggregator import Aggregator
from blindsum_common.v1.sum_pb2 import Contribution, Plan, SiteList

TAG_BYTES = 16  # Sealing makes a message this much longer.


class SealedChannels:
    """One site's authenticated encryption (AES-GCM) to and from each site on the roster.

    Each key is bound to the plan's hash, the sender and the recipient. `count` is the nonce, so
    every message from one site to another needs a count of its own.
    """

    def __init__(self, plan: Plan, plan_hash: bytes, keys: JobKeys) -> None:
        self.site = keys.public.site
        self._hash = plan_hash
        self._keys = keys
        self._roster = {peer.site: peer for peer in plan.roster}
        self._ciphers: dict[str, tuple[AESGCM, AESGCM]] = {}

    def seal(self, recipient: str, data: bytes, count: int = 0) -> bytes:
        """Encrypt a message that only `recipient` can read."""
        outgoing, _ = self._ciphers_for(recipient)
        return outgoing.encrypt(count.to_bytes(12, "little"), data, None)

    def unseal(self, sender: str, data: bytes, count: int = 0) -> bytes | None:
        """Decrypt a message. Return None if it is forged, or its sender was shown another plan."""
        _, incoming = self._ciphers_for(sender)
        try:
            return incoming.decrypt(count.to_bytes(12, "little"), data, None)
        except InvalidTag:
            return None

    def _ciphers_for(self, site: str) -> tuple[AESGCM, AESGCM]:
        if site not in self._ciphers:
            own, peer = self._keys.public, self._roster[site]
            secret = self._keys.secret_with(peer)
            self._ciphers[site] = (
                AESGCM(derive(secret, "seal", self._hash, own, peer)),
                AESGCM(derive(secret, "seal", self._hash, peer, own)),
            )
        return self._ciphers[site]


def complaint(plan: Plan, senders: list[str]) -> Contribution:
    """Return the message by which a site names the senders whose messages it could not unseal."""
    return Contribution(number=plan.number, complaint=SiteList(sites=senders))


class Complaints:
    """The server's record of who could not unseal whose messages."""

    def __init__(self) -> None:
        self._accused_by: dict[str, set[str]] = {}

    def hear(self, aggregator: Aggregator, site: str, contribution: Contribution) -> bool:
        """Return whether this is a timely complaint. If so, record it and drop its sender.

        A complaint takes the place of an upload or of an answer to a relayed block, since those
        are what a site would send after unsealing.
        """
        if contribution.number != aggregator.plan.number or not contribution.complaint.sites:
            return False
        if aggregator.phase not in aggregator.long_phases or site not in aggregator.waiting:
            return False
        roster = {keys.site for keys in aggregator.plan.roster}
        accused = self._accused_by[site] = roster.intersection(contribution.complaint.sites)
        aggregator.drop(site, f"could not unseal the shares of {', '.join(sorted(accused))}")
        return True

    def at_fault(self, dropped: set[str]) -> set[str]:
        """Return the sites to blame, given those that dropped out.

        The server cannot check a complaint, so a lone accuser takes the blame itself. A site that
        two or more accuse is blamed instead of its accusers.
        """
        counts = Counter(site for accused in self._accused_by.values() for site in accused)
        blamed = {site for site, count in counts.items() if count > 1}
        excused = {site for site, accused in self._accused_by.items() if accused & blamed}
        return (dropped - excused) | blamed
