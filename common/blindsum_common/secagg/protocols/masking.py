"""Secure aggregation by masking (Bonawitz et al. 2017, with signatures).

Theory of operation
===================

Each site, a client, holds a vector of integers modulo 2^bits. The server (the coordinator) is to
learn their sum and nothing else, even if some clients drop out, it cheats, and up to c clients
collude with it. The plan lists a roster of n clients with their signed keys, and a threshold t.

Every pair of clients derives a random *pair mask* from their keys. One adds it to its vector and
the other subtracts it, so each upload looks random and the masks cancel in the sum. If the sum may
fail whenever a client drops out, that is all: see `all_or_nothing`. This is the threshold form.

The pair masks shared with a client that drops out do not cancel. So each client makes a *mask key*
for this sum alone, and deals Shamir shares of it, from which any t clients can let the server
remove those masks. But then a server could unmask an upload just by claiming that its sender had
dropped out. So each client also adds a *self mask*, and deals shares of its seed too. For each
client, the server may ask for the seed or for the key. Reading an upload takes both, and the rest
of the protocol exists to make sure that it never gets both.

The signed keys in the plan last for the job, and are never shared. They seal what clients deal to
each other. A mask key's public half is sealed with its shares, so it needs no signature.

Phases
------

    phase      the server sends                each client answers with
    ---------  ------------------------------  ----------------------------------------------------
    shares     the plan                        its public mask key, with shares of its seed and
                                               key, sealed to each peer; and for the server, that
                                               public key and a commitment to its seed
    upload     the shares sealed to it         its masked vector, in chunks
    agreement  the survivors: the clients      its signature of that list
               whose whole upload arrived
    unmasking  the signatures                  its share of each survivor's seed, and of each
                                               other client's key

If all n clients survive, there is no agreement phase, and the list of survivors begins unmasking.
On the wire and in `Aggregator.phase`, unmasking is called "opening".

Legal transitions
-----------------

    the client awaits  and if                         it sends          and then awaits
    -----------------  -----------------------------  ----------------  ---------------
    start              (always)                       shares            shares
    shares             all of them unseal             its upload        survivors
    shares             one does not                   a complaint       nothing
    survivors          they are the whole roster      unmasking shares  nothing
    survivors          they are fewer, but t or more  a signature       agreements
    agreements         t or more signatures verify    unmasking shares  nothing

Any other instruction, or a failed check, raises ProtocolError, and the client then awaits nothing.

    the server is in  and if                                      it moves to
    ----------------  ------------------------------------------  -----------
    shares            all n have dealt                            upload
    upload            all n have uploaded                         unmasking
    upload            fewer have, but t or more                   agreement
    agreement         t or more have signed and are still there   unmasking
    unmasking         t or more have answered, with sound shares  done

In any other case `advance` raises SumAbortedError. A message that is malformed or out of turn
drops its sender.

Why each check exists
---------------------

* The plan's hash enters every derived key and every signature of the survivors. Clients that were
  shown different models or rosters cannot unseal each other's shares, so none of them uploads.
* A client uploads only with shares from the whole roster. The server therefore cannot thin out a
  client's pair masks until only colluders are left.
* There must be t survivors, so that the total covers at least t - c honest clients and their noise.
* A client unmasks once, with one kind of share for each client, and signs one list. As 2t > n + c,
  any two sets of t clients have an honest one in common, so two lists cannot both be signed by t.
* A client that is told that everyone survived needs no signatures, since it gives away no share of
  a key. To recover a key the server needs t signatures of a list that leaves its owner out, and
  that leaves fewer than t clients, colluders included, who would give a share of the owner's seed.
* The server checks a recovered seed against its commitment, and a key against the public key. A
  wrong share therefore never spoils the total unnoticed.

What failures lead to
---------------------

A dropout in the shares phase aborts the sum before any vector has left a site. A dropout during the
upload is subtracted from the total, and its pair masks are removed with its recovered key. A later
dropout stays in the total, as the others hold the shares of its seed. With fewer than t clients
left, the sum aborts. A retry is a new sum, with a new number and new mask keys.

A cheating server can abort the sum, leave out up to n - t clients, or report a wrong total. It
cannot unmask less than the sum of t clients' vectors. Masking does not check the vectors
themselves, so a cheating client can upload anything.
"""

import secrets
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg.keys import (
    KEY_BYTES,
    JobKeys,
    exchange,
    is_usable,
    plan_hash,
    seed_commitment,
)
from blindsum_common.secagg.protocols import shamir
from blindsum_common.secagg.protocols.aggregator import Aggregator, Spool, SumAbortedError
from blindsum_common.secagg.protocols.agreement import SignatureCollector, SurvivorAgreement
from blindsum_common.secagg.protocols.client import SecAggClient, Turns
from blindsum_common.secagg.protocols.masks import Mask, apply_masks, pair_mask, self_mask
from blindsum_common.secagg.protocols.sealing import (
    TAG_BYTES,
    Complaints,
    SealedChannels,
    complaint,
)
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Opening, Plan, Shares, SiteKeys

# One client deals to another its public mask key, a share of its seed and a share of its key.
_SEALED_BYTES = KEY_BYTES + 2 * shamir.SHARE_BYTES + TAG_BYTES


class MaskingClient(SecAggClient):
    """A site's side of one masked sum. It trusts nothing that the server sends."""

    def __init__(self, plan: Plan, plan_hash: bytes, keys: JobKeys, identity: Identity) -> None:
        super().__init__(plan)
        self._agreement = SurvivorAgreement(plan, plan_hash, identity)
        self._channels = SealedChannels(plan, plan_hash, keys)
        self._turns = Turns(plan)
        self._hash = plan_hash
        self._own = keys.public
        self._mask_key = X25519PrivateKey.generate()
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        self._sites = [member.site for member in plan.roster]
        self._peers = [member for member in plan.roster if member.site != identity.name]
        self._held: dict[str, bytes] = {}  # The two shares that each client dealt to this one.
        self._masks: list[Mask] = []

    def start(self) -> Contribution:
        """Deal shares of this site's seed and mask key."""
        self._turns.start()
        self._turns.expect("shares")
        holders, threshold = len(self._sites), self.plan.threshold
        seed_shares = shamir.split(self._seed, threshold, holders)
        key_shares = shamir.split(self._mask_key.private_bytes_raw(), threshold, holders)
        sealed, public = {}, self._mask_key.public_key().public_bytes_raw()
        for site, seed_share, key_share in zip(self._sites, seed_shares, key_shares, strict=True):
            if site == self._own.site:
                self._held[site] = seed_share + key_share
            else:
                sealed[site] = self._channels.seal(site, public + seed_share + key_share)
        commitment = seed_commitment(self._hash, self._own, self._seed)
        shares = Shares(sealed=sealed, commitment=commitment, mask_key=public)
        return Contribution(number=self.plan.number, shares=shares)

    def receive(self, instruction: Instruction) -> Contribution | None:
        """Make one of the client's legal transitions, and return its answer, if it has one."""
        step = self._turns.take(instruction)
        if step == "shares":
            return self._take_shares(instruction.shares.sealed)
        if step == "survivors":
            return self._take_survivors(list(instruction.survivors.sites))
        self._agreement.verify(instruction.agreements.signatures)
        return self._unmasking_shares()

    @property
    def may_upload(self) -> bool:
        """This is true from when the site holds everyone's shares until its upload is complete."""
        return self._turns.awaited == "survivors" and not self.uploaded

    def _take_shares(self, sealed: Mapping[str, bytes]) -> Contribution | None:
        if set(sealed) != {peer.site for peer in self._peers}:
            raise ProtocolError("the shares are not from the whole roster")
        self._masks = [self_mask(self._hash, self._own, self._seed, 1)]
        for peer in self._peers:
            if len(data := sealed[peer.site]) != _SEALED_BYTES:
                raise ProtocolError("a sealed share has the wrong length")
            dealt = self._channels.unseal(peer.site, data)
            if dealt and is_usable(dealt[:KEY_BYTES]):
                self._held[peer.site] = dealt[KEY_BYTES:]
                secret = exchange(self._mask_key, dealt[:KEY_BYTES])
                self._masks.append(pair_mask(self._hash, self._own, peer, secret))
        if unreadable := [site for site in self._sites if site not in self._held]:
            return complaint(self.plan, unreadable)
        self._turns.expect("survivors")
        return None

    def _hide(self, integers: Array) -> bytes:
        apply_masks(self._masks, integers)
        return integers.tobytes()

    def _take_survivors(self, survivors: list[str]) -> Contribution:
        self._agreement.accept(survivors, uploaded=self.uploaded)
        if len(survivors) == len(self._sites):
            return self._unmasking_shares()
        self._turns.expect("agreements")
        return self._agreement.sign()

    def _unmasking_shares(self) -> Contribution:
        """Reveal the seed share of each survivor and the key share of each dropout, never both."""
        survivors, split = set(self._agreement.survivors), shamir.SHARE_BYTES
        shares = [
            self._held[site][:split] if site in survivors else self._held[site][split:]
            for site in self._sites
        ]
        return Contribution(number=self.plan.number, opening=Opening(shares=shares))


class MaskingAggregator(Aggregator):
    """The server's side of one masked sum."""

    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool)
        self.phase = "shares"
        self._hash = plan_hash(self.serialised_plan)
        self._roster = {keys.site: keys for keys in plan.roster}
        self._index = {site: index for index, site in enumerate(self._roster)}
        self._complaints = Complaints()
        self._signatures = SignatureCollector(plan, self._hash)
        self._dealt: dict[str, Shares] = {}
        self._revealed: dict[str, list[bytes]] = {}  # Each client's unmasking shares.

    def receive(self, site: str, contribution: Contribution) -> None:
        """Take a message from a site, which may be a complaint about its peers' shares."""
        if not self._complaints.hear(self, site, contribution):
            super().receive(site, contribution)

    @property
    def hopeless(self) -> bool:
        """This is true once `advance` is sure to abort, whoever else answers."""
        if self.phase == "shares":  # Nobody uploads without shares from the whole roster.
            return bool(self.dropped)
        if self.phase in ("opening", "done"):  # A client that has answered is free to go.
            return len(self._revealed) + len(self.waiting) < self.plan.threshold
        return super().hopeless

    @property
    def at_fault(self) -> set[str]:
        """These sites dropped out by their own fault, or dealt shares that could not be read."""
        return self._complaints.at_fault(super().at_fault)

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase == "upload":
            return self._uploads.add(site, contribution.upload)
        if self.phase == "shares":
            self._take_dealt(site, contribution.shares)
        elif self.phase == "agreement":
            self._signatures.add(site, contribution.agreement)
        else:
            self._take_revealed(site, list(contribution.opening.shares))
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        if self.phase == "shares":
            self.phase = "upload"
            return {site: self._shares_for(site) for site in self.present}
        if self.phase == "upload":
            self.phase = "agreement" if self.dropped else "opening"
            return self._tell_all(self._signatures.propose(self.survivors))
        if self.phase == "agreement":
            self.phase = "opening"
            return self._tell_all(self._signatures.publish())
        self._unmask()
        self.phase = "done"
        return {}

    def _take_dealt(self, site: str, shares: Shares) -> None:
        if set(shares.sealed) != self._roster.keys() - {site} or any(
            len(sealed) != _SEALED_BYTES for sealed in shares.sealed.values()
        ):
            raise ProtocolError("the shares do not fit the roster")
        if len(shares.commitment) != len(self._hash):
            raise ProtocolError("the commitment is not a digest")
        if not is_usable(shares.mask_key):
            raise ProtocolError("the mask key is not usable")
        self._dealt[site] = shares

    def _shares_for(self, site: str) -> Instruction:
        sealed = {
            dealer: shares.sealed[site] for dealer, shares in self._dealt.items() if dealer != site
        }
        return Instruction(number=self.plan.number, shares=Shares(sealed=sealed))

    def _take_revealed(self, site: str, shares: list[bytes]) -> None:
        if len(shares) != len(self._roster) or any(len(it) != shamir.SHARE_BYTES for it in shares):
            raise ProtocolError("the opening does not fit the roster")
        self._revealed[site] = shares

    def _unmask(self) -> None:
        """Remove the survivors' self masks, and the pair masks that they shared with dropouts."""
        survivors = [self._roster[site] for site in self.survivors]
        masks = []
        for site, owner in self._roster.items():
            secret = self._recover(owner)
            if site in self.survivors:
                masks.append(self_mask(self._hash, owner, secret, -1))
            else:  # The masks that the dropout would have applied cancel the survivors' masks.
                key = X25519PrivateKey.from_private_bytes(secret)
                for peer in survivors:
                    shared = exchange(key, self._dealt[peer.site].mask_key)
                    masks.append(pair_mask(self._hash, owner, peer, shared))
        apply_masks(masks, self.total)

    def _recover(self, owner: SiteKeys) -> bytes:
        """Reconstruct a survivor's seed or a dropout's key.

        If the first t shares give a wrong secret and there is one to spare, each is left out in
        turn, which finds a single wrong share. If that fails too, the dealer is blamed.
        """
        threshold, column = self.plan.threshold, self._index[owner.site]
        holders = [site for site in self._roster if site in self._revealed]
        suspects = holders[:threshold] if len(holders) > threshold else []
        for suspect in [None, *suspects]:
            chosen = [site for site in holders if site != suspect][:threshold]
            secret = shamir.combine({self._index[s]: self._revealed[s][column] for s in chosen})
            if self._is_secret_of(owner, secret):
                if suspect is not None:
                    del self._revealed[suspect]
                    self.drop(suspect, f"held a wrong share of the secret of {owner.site}")
                return secret
        if suspects:
            self.drop(owner.site, "dealt shares that do not give its secret")
        raise SumAbortedError(f"the shares of {owner.site} do not give its secret")

    def _is_secret_of(self, owner: SiteKeys, secret: bytes) -> bool:
        if owner.site in self.survivors:
            return seed_commitment(self._hash, owner, secret) == self._dealt[owner.site].commitment
        public = X25519PrivateKey.from_private_bytes(secret).public_key()
        return public.public_bytes_raw() == self._dealt[owner.site].mask_key
