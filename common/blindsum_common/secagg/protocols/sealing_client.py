"""What every hiding protocol does at a site: seal to peers, and agree on who survived."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal, TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Identity, check_signature
from blindsum_common.secagg.keys import SumKeys, derive, exchange, survivors_statement
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, SiteList

Step: TypeAlias = Literal["start", "shares", "survivors", "agreements", "relayed"]
TAG_BYTES = 16


class SealingClient(SecAggClient, ABC):
    """It trusts no instruction."""

    # Only masking may skip the signatures when nobody is missing.
    _always_signs = True

    def __init__(self, plan: Plan, plan_hash: bytes, keys: SumKeys, identity: Identity) -> None:
        super().__init__(plan)
        if 2 * plan.threshold <= len(plan.roster) + plan.colluders:
            raise ProtocolError("the threshold is too low for the roster and its colluders")
        self._hash = plan_hash
        self._keys = keys
        self._identity = identity
        self._own = keys.public
        self._roster = {keys.site: keys for keys in plan.roster}
        self._peers = [peer for peer in plan.roster if peer.site != identity.name]
        self._boxes: dict[str, tuple[AESGCM, AESGCM]] = {}
        self._survivors: list[str] = []
        self._awaits: Step | None = "start"

    def start(self) -> Contribution | None:
        if self._awaits != "start":
            raise RuntimeError("a sum starts once")
        self._awaits = "shares"
        return self._deal()

    def receive(self, instruction: Instruction) -> Contribution | None:
        # Each step is taken once. Unless it succeeds and names the next, nothing more is answered.
        step, self._awaits = self._awaits, None
        expected = (self.plan.number, step)
        if step is None or (instruction.number, instruction.WhichOneof("step")) != expected:
            raise ProtocolError("an instruction came out of turn")
        if step == "shares":
            return self._take_shares(instruction.shares.sealed)
        if step == "survivors":
            return self._take_survivors(list(instruction.survivors.sites))
        if step == "agreements":
            return self._take_agreements(instruction.agreements.signatures)
        return self._take_relayed(instruction.relayed)

    @property
    def may_upload(self) -> bool:
        return self._awaits == "survivors" and not self.uploaded

    @abstractmethod
    def _deal(self) -> Contribution | None:
        """The first message, if the protocol has one."""

    @abstractmethod
    def _open(self) -> Contribution | None:
        """The answer once the survivors are agreed."""

    def _take_shares(self, sealed: Mapping[str, bytes]) -> Contribution | None:
        raise ProtocolError("an instruction came out of turn")

    def _take_relayed(self, block: bytes) -> Contribution:
        raise ProtocolError("an instruction came out of turn")

    def _seal(self, to: str, data: bytes, count: int = 0) -> bytes:
        """A key is bound to one plan, sender and recipient. Each message has its own `count`."""
        return self._box(to)[0].encrypt(count.to_bytes(12, "little"), data, None)

    def _unseal(self, sender: str, data: bytes, count: int = 0) -> bytes | None:
        """None if it is forged, or if its sender was shown another plan."""
        try:
            return self._box(sender)[1].decrypt(count.to_bytes(12, "little"), data, None)
        except InvalidTag:
            return None

    def _complaint(self, sites: list[str]) -> Contribution:
        return Contribution(number=self.plan.number, complaint=SiteList(sites=sites))

    def _box(self, site: str) -> tuple[AESGCM, AESGCM]:
        """To a site, and from it."""
        if site not in self._boxes:
            peer = self._roster[site]
            secret = exchange(self._keys.seal, peer.seal_key)
            self._boxes[site] = (
                AESGCM(derive(secret, "seal", self._hash, self._own, peer)),
                AESGCM(derive(secret, "seal", self._hash, peer, self._own)),
            )
        return self._boxes[site]

    def _take_survivors(self, survivors: list[str]) -> Contribution | None:
        named = set(survivors)
        if survivors != [site for site in self._roster if site in named]:
            raise ProtocolError("the survivors are not part of the roster, in its order")
        if len(survivors) < self.plan.threshold:
            raise ProtocolError("the survivors are fewer than the threshold")
        if self._own.site not in named or not self.uploaded:
            raise ProtocolError("this site is not a survivor")
        self._survivors = survivors
        if len(survivors) == len(self._roster) and not self._always_signs:
            return self._open()
        self._awaits = "agreements"
        signature = self._identity.key.sign(survivors_statement(self._hash, survivors))
        return Contribution(number=self.plan.number, agreement=signature)

    def _take_agreements(self, signatures: Mapping[str, bytes]) -> Contribution | None:
        if not set(signatures) <= set(self._survivors) or len(signatures) < self.plan.threshold:
            raise ProtocolError("too few survivors signed the list of survivors")
        statement = survivors_statement(self._hash, self._survivors)
        for site, signature in signatures.items():
            identity = self._roster[site].identity
            check_signature(identity, signature, statement, f"the survivors, from {site}")
        return self._open()
