"""Agreement on the survivors, which keeps the server from telling sites different stories.

The server names the survivors, each of them signs that list, and the server passes the signatures
round. `masking` explains why a threshold of signatures rules out a second list.
"""

from collections.abc import Mapping

from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Identity, check_signature
from blindsum_common.secagg.keys import survivors_statement
from blindsum_common.v1.sum_pb2 import Agreements, Contribution, Instruction, Plan, SiteList


class SurvivorAgreement:
    """A site's part in the agreement. Every check raises ProtocolError if it fails."""

    def __init__(self, plan: Plan, plan_hash: bytes, identity: Identity) -> None:
        if 2 * plan.threshold <= len(plan.roster) + plan.colluders:
            raise ProtocolError("the threshold is too low for the roster and its colluders")
        self.survivors: list[str] = []
        self._plan = plan
        self._hash = plan_hash
        self._identity = identity
        self._roster = {keys.site: keys for keys in plan.roster}

    def accept(self, survivors: list[str], *, uploaded: bool) -> None:
        """Check and keep the server's list. `uploaded` says if this site sent its whole vector."""
        named = set(survivors)
        if survivors != [site for site in self._roster if site in named]:
            raise ProtocolError("the survivors are not part of the roster, in its order")
        if len(survivors) < self._plan.threshold:
            raise ProtocolError("the survivors are fewer than the threshold")
        if self._identity.name not in named or not uploaded:
            raise ProtocolError("this site is not a survivor")
        self.survivors = survivors

    def sign(self) -> Contribution:
        """Return this site's signature of the accepted list."""
        signature = self._identity.key.sign(survivors_statement(self._hash, self.survivors))
        return Contribution(number=self._plan.number, agreement=signature)

    def verify(self, signatures: Mapping[str, bytes]) -> None:
        """Check that at least a threshold of the survivors signed the accepted list."""
        if not set(signatures) <= set(self.survivors) or len(signatures) < self._plan.threshold:
            raise ProtocolError("too few survivors signed the list of survivors")
        statement = survivors_statement(self._hash, self.survivors)
        for site, signature in signatures.items():
            identity = self._roster[site].identity
            check_signature(identity, signature, statement, f"the survivors, from {site}")


class SignatureCollector:
    """The server's part in the agreement."""

    def __init__(self, plan: Plan, plan_hash: bytes) -> None:
        self._number = plan.number
        self._hash = plan_hash
        self._identities = {keys.site: keys.identity for keys in plan.roster}
        self._survivors: list[str] = []
        self._signatures: dict[str, bytes] = {}

    def propose(self, survivors: list[str]) -> Instruction:
        """Return the instruction that names the survivors."""
        self._survivors = survivors
        return Instruction(number=self._number, survivors=SiteList(sites=survivors))

    def add(self, site: str, signature: bytes) -> None:
        """Keep a site's signature. A bad one, which every site would refuse, raises an error."""
        statement = survivors_statement(self._hash, self._survivors)
        check_signature(self._identities[site], signature, statement, "the survivors")
        self._signatures[site] = signature

    def publish(self) -> Instruction:
        """Return the instruction that carries all the signatures."""
        return Instruction(number=self._number, agreements=Agreements(signatures=self._signatures))
