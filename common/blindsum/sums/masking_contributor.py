"""A site's side of masking (Bonawitz et al. 2017, with signatures). It trusts no instruction."""

import secrets
from collections.abc import Mapping
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blindsum.arrays import Array
from blindsum.errors import ProtocolError
from blindsum.identity import Identity, check_signature
from blindsum.sums import shamir
from blindsum.sums.contributor import Contributor
from blindsum.sums.keys import SumKeys, derive, exchange, seed_commitment, survivors_statement
from blindsum.sums.masks import Mask, apply_masks, pair_mask, self_mask
from blindsum.v1.sum_pb2 import Contribution, Instruction, Opening, Plan, Shares, SiteKeys, SiteList

SEALED_BYTES = 2 * shamir.SHARE_BYTES + 16
# Each sealing key is bound to one plan, sender and recipient, and seals one message.
_NONCE = bytes(12)


class MaskingContributor(Contributor):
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
        self._sealing = {peer.site: exchange(keys.seal, peer.seal_key) for peer in self._peers}
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        self._held: dict[str, bytes] = {}  # By owner: a share of its seed, then one of its key.
        self._masks: list[Mask] = []
        self._survivors: list[str] = []
        self._awaits: Literal["start", "shares", "survivors", "agreements"] | None = "start"

    def start(self) -> Contribution:
        if self._awaits != "start":
            raise RuntimeError("a sum starts once")
        self._awaits = "shares"
        size, threshold = len(self._roster), self.plan.threshold
        seed_shares = shamir.split(self._seed, threshold, size)
        key_shares = shamir.split(self._keys.mask.private_bytes_raw(), threshold, size)
        dealt = {s: a + b for s, a, b in zip(self._roster, seed_shares, key_shares, strict=True)}
        self._held[self._own.site] = dealt[self._own.site]
        sealed = {
            peer.site: self._box(peer, self._own, peer).encrypt(_NONCE, dealt[peer.site], None)
            for peer in self._peers
        }
        commitment = seed_commitment(self._hash, self._own, self._seed)
        return Contribution(
            number=self.plan.number, shares=Shares(sealed=sealed, commitment=commitment)
        )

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
        return self._take_agreements(instruction.agreements.signatures)

    @property
    def may_upload(self) -> bool:
        return self._awaits == "survivors" and not self.uploaded

    def _hide(self, integers: Array) -> None:
        apply_masks(self._masks, integers)

    def _box(self, peer: SiteKeys, sender: SiteKeys, recipient: SiteKeys) -> AESGCM:
        return AESGCM(derive(self._sealing[peer.site], "seal", self._hash, sender, recipient))

    def _take_shares(self, sealed: Mapping[str, bytes]) -> Contribution | None:
        if set(sealed) != set(self._sealing):
            raise ProtocolError("the shares are not from the whole roster")
        bad = []
        for peer in self._peers:
            if len(sealed[peer.site]) != SEALED_BYTES:
                raise ProtocolError("a sealed share has the wrong length")
            try:
                box = self._box(peer, peer, self._own)
                self._held[peer.site] = box.decrypt(_NONCE, sealed[peer.site], None)
            except InvalidTag:  # Forged, or the peer was shown another plan.
                bad.append(peer.site)
        if bad:
            return Contribution(number=self.plan.number, complaint=SiteList(sites=bad))
        self._masks = [
            self_mask(self._hash, self._own, self._seed, 1),
            *(pair_mask(self._hash, self._own, self._keys.mask, peer) for peer in self._peers),
        ]
        self._awaits = "survivors"
        return None

    def _take_survivors(self, survivors: list[str]) -> Contribution:
        named = set(survivors)
        if survivors != [site for site in self._roster if site in named]:
            raise ProtocolError("the survivors are not part of the roster, in its order")
        if len(survivors) < self.plan.threshold:
            raise ProtocolError("the survivors are fewer than the threshold")
        if self._own.site not in named or not self.uploaded:
            raise ProtocolError("this site is not a survivor")
        self._survivors = survivors
        if len(survivors) == len(self._roster):
            return self._open()
        self._awaits = "agreements"
        signature = self._identity.key.sign(survivors_statement(self._hash, survivors))
        return Contribution(number=self.plan.number, agreement=signature)

    def _take_agreements(self, signatures: Mapping[str, bytes]) -> Contribution:
        if not set(signatures) <= set(self._survivors) or len(signatures) < self.plan.threshold:
            raise ProtocolError("too few survivors signed the list of survivors")
        statement = survivors_statement(self._hash, self._survivors)
        for site, signature in signatures.items():
            identity = self._roster[site].identity
            check_signature(identity, signature, statement, f"the survivors, from {site}")
        return self._open()

    def _open(self) -> Contribution:
        """Seed shares for survivors and key shares for the others: never both for one site."""
        split, survivors = shamir.SHARE_BYTES, set(self._survivors)
        shares = [
            self._held[site][:split] if site in survivors else self._held[site][split:]
            for site in self._roster
        ]
        return Contribution(number=self.plan.number, opening=Opening(shares=shares))
