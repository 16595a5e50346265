"""A site's keys for one job: how it makes them, how others check them, and what they derive."""

import functools
import struct

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.membership.identity import Federation, Identity, check_signature
from blindsum_common.secagg.layout import MAX_UNITS
from blindsum_common.settings.aggregation import MAX_MEMBERS
from blindsum_common.text import is_name
from blindsum_common.v1.sum_pb2 import SiteKeys

KEY_BYTES = 32
# Honest keys take a fraction of this. Without a limit, a site could pad everyone's plan.
_MAX_KEYS_BYTES = 1024
_FIELD = 2**255 - 19
# These are the X25519 points of small order. Every key exchange with one of them fails.
_SMALL_ORDER = {
    0,
    1,
    _FIELD - 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}
_SHA256 = hashes.SHA256()


class JobKeys:
    """A site's X25519 key for one job, from which it gets one secret with each of its peers.

    `public` holds the public half and the site's declared size, signed with its long-lived
    identity. A secret is never used as it is: each sum's keys are derived from it and the plan.
    """

    def __init__(
        self,
        identity: Identity,
        federation: Federation,
        job_digest: bytes,
        units: int = 0,
        units_noise: float = 0.0,
    ) -> None:
        key = X25519PrivateKey.generate()
        self._exchange = functools.lru_cache(MAX_MEMBERS)(functools.partial(exchange, key))
        self.public = SiteKeys(
            site=identity.name,
            identity=identity.public,
            endorsement=identity.endorsement,
            units=units,
            units_noise=units_noise,
            job_key=key.public_key().public_bytes_raw(),
        )
        self.public.signature = identity.key.sign(_statement(self.public, federation, job_digest))

    def secret_with(self, peer: SiteKeys) -> bytes:
        """Return the secret that only this site and the peer can compute."""
        return self._exchange(peer.job_key)


class KeyChecker:
    """Checks sites' keys for one job. It remembers those that passed, to verify each only once."""

    def __init__(self, federation: Federation, job_digest: bytes) -> None:
        self._federation = federation
        self._job_digest = job_digest
        self._check_once = functools.lru_cache(MAX_MEMBERS)(self._check)

    def check(self, keys: SiteKeys) -> None:
        """Raise ProtocolError unless a site that the federation endorsed made them for this job."""
        self._check_once(keys.SerializeToString())

    def _check(self, serialised: bytes) -> None:
        keys = SiteKeys.FromString(serialised)
        has_size = 0 <= keys.units_noise <= keys.units <= MAX_UNITS
        if not (is_name(keys.site) and has_size and len(serialised) <= _MAX_KEYS_BYTES):
            raise ProtocolError("a site's name or size is impossible")
        # If an unusable key got as far as the key exchange, its owner's peers would take the blame.
        if not is_usable(keys.job_key):
            raise ProtocolError(f"the public key of {keys.site} is not usable")
        self._federation.check_endorsement(keys.site, keys.identity, keys.endorsement)
        statement = _statement(keys, self._federation, self._job_digest)
        check_signature(keys.identity, keys.signature, statement, f"the keys of {keys.site}")


def is_usable(key: bytes) -> bool:
    """Whether these bytes are an X25519 public key with which an exchange succeeds."""
    point = int.from_bytes(key, "little") % 2**255 % _FIELD
    return len(key) == KEY_BYTES and point not in _SMALL_ORDER


def _statement(keys: SiteKeys, federation: Federation, job_digest: bytes) -> bytes:
    noise = struct.pack("<d", keys.units_noise)
    return digest("job keys", federation.id, job_digest, keys.site, keys.units, noise, keys.job_key)


def exchange(own: X25519PrivateKey, peer: bytes) -> bytes:
    """Return the X25519 secret that a private key shares with a peer's public key."""
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(peer))
    except ValueError:
        raise ProtocolError("a public key is not usable") from None


def derive(secret: bytes, purpose: str, plan: bytes, sender: SiteKeys, to: SiteKeys) -> bytes:
    """Derive a 256-bit key that is bound to a purpose, a plan's hash, a sender and a recipient."""
    # The hash and the identities each have a fixed length, so the parts cannot run together.
    info = plan + sender.identity + to.identity + purpose.encode()
    return HKDF(_SHA256, KEY_BYTES, None, info).derive(secret)


def plan_hash(serialised: bytes) -> bytes:
    """Return the hash that binds keys, commitments and signatures to one plan."""
    return digest("plan", serialised)


def seed_commitment(plan: bytes, owner: SiteKeys, seed: bytes) -> bytes:
    """Return the digest against which the server checks a recovered self-mask seed."""
    return digest("seed commitment", plan, owner.identity, seed)


def survivors_statement(plan: bytes, survivors: list[str]) -> bytes:
    """Return what a site signs to agree on the list of survivors."""
    return digest("survivors", plan, *survivors)
