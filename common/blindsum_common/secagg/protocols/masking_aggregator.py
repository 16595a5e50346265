"""The coordinator's side of masking: relay shares, add uploads, agree on survivors, unmask."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.keys import seed_commitment
from blindsum_common.secagg.protocols import shamir
from blindsum_common.secagg.protocols.aggregator import Spool, SumAbortedError
from blindsum_common.secagg.protocols.masking_client import SEALED_BYTES
from blindsum_common.secagg.protocols.masks import apply_masks, pair_mask, self_mask
from blindsum_common.secagg.protocols.sealing_aggregator import SealingAggregator
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Shares, SiteKeys


class MaskingAggregator(SealingAggregator):
    _always_signs = False

    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool)
        self.phase = "shares"
        self._shares: dict[str, Shares] = {}
        self._openings: dict[str, list[bytes]] = {}

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase == "shares":
            sealed = contribution.shares.sealed
            if set(sealed) != self._roster.keys() - {site} or any(
                len(share) != SEALED_BYTES for share in sealed.values()
            ):
                raise ProtocolError("the shares do not fit the roster")
            if len(contribution.shares.commitment) != len(self._hash):
                raise ProtocolError("the commitment is not a digest")
            self._shares[site] = contribution.shares
        elif self.phase == "opening":
            shares = list(contribution.opening.shares)
            if [len(share) for share in shares] != [shamir.SHARE_BYTES] * len(self._roster):
                raise ProtocolError("the opening does not fit the roster")
            self._openings[site] = shares
            self._opened.add(site)
        else:
            return super()._take(site, contribution)
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        number = self.plan.number
        if self.phase == "shares":
            self.phase = "upload"
            return {s: Instruction(number=number, shares=self._shares_for(s)) for s in self.present}
        if self.phase == "opening":
            self._unmask()
        return super()._next_phase()

    def _shares_for(self, site: str) -> Shares:
        return Shares(sealed={s: got.sealed[site] for s, got in self._shares.items() if s != site})

    def _unmask(self) -> None:
        survivors = [self._roster[site] for site in self.survivors]
        masks = []
        for site, owner in self._roster.items():
            secret = self._recover(owner)
            if site in self.survivors:
                masks.append(self_mask(self._hash, owner, secret, -1))
            else:  # Apply what it would have, which cancels what the survivors applied for it.
                key = X25519PrivateKey.from_private_bytes(secret)
                masks += [pair_mask(self._hash, owner, key, peer) for peer in survivors]
        apply_masks(masks, self.total)

    def _recover(self, owner: SiteKeys) -> bytes:
        """A survivor's seed or a dropped site's key. With a share to spare, one liar is found."""
        threshold, column = self.plan.threshold, self._index[owner.site]
        holders = [site for site in self._roster if site in self._openings]
        spare = len(holders) > threshold
        for suspect in [None, *(holders[:threshold] if spare else [])]:
            chosen = [site for site in holders if site != suspect][:threshold]
            secret = shamir.combine({self._index[s]: self._openings[s][column] for s in chosen})
            if self._is_secret_of(owner, secret):
                if suspect is not None:
                    del self._openings[suspect]
                    self.drop(suspect, f"held a wrong share of the secret of {owner.site}")
                return secret
        if spare:
            self.drop(owner.site, "dealt shares that do not give its secret")
        raise SumAbortedError(f"the shares of {owner.site} do not give its secret")

    def _is_secret_of(self, owner: SiteKeys, secret: bytes) -> bool:
        if owner.site in self.survivors:
            return seed_commitment(self._hash, owner, secret) == self._shares[owner.site].commitment
        public = X25519PrivateKey.from_private_bytes(secret).public_key()
        return public.public_bytes_raw() == owner.mask_key
