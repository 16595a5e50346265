"""A site's side of masking (Bonawitz et al. 2017, with signatures)."""

import secrets
from collections.abc import Mapping

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.keys import seed_commitment
from blindsum_common.secagg.protocols import shamir
from blindsum_common.secagg.protocols.masks import apply_masks, pair_mask, self_mask
from blindsum_common.secagg.protocols.sealing_client import TAG_BYTES, SealingClient
from blindsum_common.v1.sum_pb2 import Contribution, Opening, Shares

SEALED_BYTES = 2 * shamir.SHARE_BYTES + TAG_BYTES


class MaskingClient(SealingClient):
    _always_signs = False

    def _deal(self) -> Contribution:
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        size, threshold = len(self._roster), self.plan.threshold
        seed_shares = shamir.split(self._seed, threshold, size)
        key_shares = shamir.split(self._keys.mask.private_bytes_raw(), threshold, size)
        dealt = {s: a + b for s, a, b in zip(self._roster, seed_shares, key_shares, strict=True)}
        # By owner: a share of its seed, then one of its key.
        self._held = {self._own.site: dealt[self._own.site]}
        sealed = {peer.site: self._seal(peer.site, dealt[peer.site]) for peer in self._peers}
        commitment = seed_commitment(self._hash, self._own, self._seed)
        return Contribution(
            number=self.plan.number, shares=Shares(sealed=sealed, commitment=commitment)
        )

    def _take_shares(self, sealed: Mapping[str, bytes]) -> Contribution | None:
        if set(sealed) != {peer.site for peer in self._peers}:
            raise ProtocolError("the shares are not from the whole roster")
        for peer in self._peers:
            if len(sealed[peer.site]) != SEALED_BYTES:
                raise ProtocolError("a sealed share has the wrong length")
            if share := self._unseal(peer.site, sealed[peer.site]):
                self._held[peer.site] = share
        if bad := [site for site in self._roster if site not in self._held]:
            return self._complaint(bad)
        self._masks = [
            self_mask(self._hash, self._own, self._seed, 1),
            *(pair_mask(self._hash, self._own, self._keys.mask, peer) for peer in self._peers),
        ]
        self._awaits = "survivors"
        return None

    def _hide(self, integers: Array) -> bytes:
        apply_masks(self._masks, integers)
        return integers.tobytes()

    def _open(self) -> Contribution:
        """Seed shares for survivors and key shares for the others: never both for one site."""
        split, survivors = shamir.SHARE_BYTES, set(self._survivors)
        shares = [
            self._held[site][:split] if site in survivors else self._held[site][split:]
            for site in self._roster
        ]
        return Contribution(number=self.plan.number, opening=Opening(shares=shares))
