"""The coordinator's side of masking: relay shares, add uploads, agree on survivors, unmask."""

from collections import Counter

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from blindsum.errors import ProtocolError
from blindsum.identity import check_signature
from blindsum.sums import shamir
from blindsum.sums.aggregator import Aggregator, Spool, SumAbortedError
from blindsum.sums.keys import plan_hash, seed_commitment, survivors_statement
from blindsum.sums.masking_contributor import SEALED_BYTES
from blindsum.sums.masks import apply_masks, pair_mask, self_mask
from blindsum.v1.sum_pb2 import (
    Agreements,
    Contribution,
    Instruction,
    Plan,
    Shares,
    SiteKeys,
    SiteList,
)


class MaskingAggregator(Aggregator):
    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool)
        self.phase = "shares"
        self._hash = plan_hash(self.serialised_plan)
        self._roster = {keys.site: keys for keys in plan.roster}
        self._index = {site: index for index, site in enumerate(self._roster)}
        self._shares: dict[str, Shares] = {}
        self._signatures: dict[str, bytes] = {}
        self._openings: dict[str, list[bytes]] = {}
        self._complaints: dict[str, set[str]] = {}

    def receive(self, site: str, contribution: Contribution) -> None:
        may_complain = self.phase == "upload" and site in self.waiting
        complains = contribution.number == self.plan.number and contribution.complaint.sites
        if complains and may_complain:
            accused = set(contribution.complaint.sites) & self._roster.keys()
            self._complaints[site] = accused
            self.drop(site, f"could not unseal the shares of {', '.join(sorted(accused))}")
        else:
            super().receive(site, contribution)

    @property
    def hopeless(self) -> bool:
        if self.phase == "shares":  # Nobody uploads without shares from the whole roster.
            return bool(self.dropped)
        if self.phase in ("opening", "done"):  # A site that has answered is free to go.
            return len(self._openings) + len(self.waiting) < self.plan.threshold
        return super().hopeless

    @property
    def at_fault(self) -> set[str]:
        # One site's word against another's settles nothing; two against one does.
        counts = Counter(site for accused in self._complaints.values() for site in accused)
        dealers = {site for site, count in counts.items() if count > 1}
        wronged = {site for site, accused in self._complaints.items() if accused & dealers}
        return (super().at_fault - wronged) | dealers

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
        elif self.phase == "agreement":
            statement = survivors_statement(self._hash, self.survivors)
            identity = self._roster[site].identity
            check_signature(identity, contribution.agreement, statement, "the survivors")
            self._signatures[site] = contribution.agreement
        elif self.phase == "opening":
            shares = list(contribution.opening.shares)
            if [len(share) for share in shares] != [shamir.SHARE_BYTES] * len(self._roster):
                raise ProtocolError("the opening does not fit the roster")
            self._openings[site] = shares
        else:
            return super()._take(site, contribution)
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        number = self.plan.number
        if self.phase == "shares":
            self.phase = "upload"
            return {s: Instruction(number=number, shares=self._shares_for(s)) for s in self.present}
        if self.phase == "upload":
            self.phase = "agreement" if self.dropped else "opening"
            survivors = SiteList(sites=self.survivors)
            return self._tell_all(Instruction(number=number, survivors=survivors))
        if self.phase == "agreement":
            self.phase = "opening"
            agreements = Agreements(signatures=self._signatures)
            return self._tell_all(Instruction(number=number, agreements=agreements))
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
