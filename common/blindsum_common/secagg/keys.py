"""The keys of one sum: how a site makes them, how others check them, and what they derive."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.membership.identity import Federation, Identity, check_signature
from blindsum_common.secagg.layout import MAX_UNITS
from blindsum_common.text import is_name
from blindsum_common.v1.sum_pb2 import SiteKeys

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


class SumKeys:
    """A site's fresh X25519 keys for one sum: one for pair masks and one for sealing shares.

    `public` holds their public halves, signed with the site's long-lived identity.
    """

    def __init__(
        self, identity: Identity, federation: Federation, job_digest: bytes, number: int, units: int
    ) -> None:
        self.number = number
        self.mask = X25519PrivateKey.generate()
        self.seal = X25519PrivateKey.generate()
        self.public = SiteKeys(
            site=identity.name,
            identity=identity.public,
            endorsement=identity.endorsement,
            units=units,
            mask_key=self.mask.public_key().public_bytes_raw(),
            seal_key=self.seal.public_key().public_bytes_raw(),
        )
        self.public.signature = identity.key.sign(
            _statement(self.public, federation, job_digest, number)
        )


def check_keys(keys: SiteKeys, federation: Federation, job_digest: bytes, number: int) -> None:
    """Raise an error unless a site that the federation endorsed made these keys for this sum."""
    if not is_name(keys.site) or keys.units > MAX_UNITS or keys.ByteSize() > _MAX_KEYS_BYTES:
        raise ProtocolError("a site's name or size is impossible")
    # If an unusable key got as far as the key exchange, its owner's peers would take the blame.
    if not (_is_usable(keys.mask_key) and _is_usable(keys.seal_key)):
        raise ProtocolError(f"a public key of {keys.site} is not usable")
    federation.check_endorsement(keys.site, keys.identity, keys.endorsement)
    statement = _statement(keys, federation, job_digest, number)
    check_signature(keys.identity, keys.signature, statement, f"the keys of {keys.site}")


def _is_usable(key: bytes) -> bool:
    return len(key) == 32 and int.from_bytes(key, "little") % 2**255 % _FIELD not in _SMALL_ORDER


def _statement(keys: SiteKeys, federation: Federation, job_digest: bytes, number: int) -> bytes:
    return digest(
        "keys",
        federation.id,
        job_digest,
        number,
        keys.site,
        keys.units,
        keys.mask_key,
        keys.seal_key,
    )


def exchange(own: X25519PrivateKey, peer: bytes) -> bytes:
    """Return the X25519 secret that a private key shares with a peer's public key."""
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(peer))
    except ValueError:
        raise ProtocolError("a public key is not usable") from None


def derive(secret: bytes, purpose: str, plan: bytes, sender: SiteKeys, to: SiteKeys) -> bytes:
    """Derive a 256-bit key that is bound to a purpose, a plan's hash, a sender and a recipient."""
    info = digest("derived key", purpose, plan, sender.identity, to.identity)
    return HKDF(hashes.SHA256(), length=32, salt=None, info=info).derive(secret)


def plan_hash(serialised: bytes) -> bytes:
    """Return the hash that binds keys, commitments and signatures to one plan."""
    return digest("plan", serialised)


def seed_commitment(plan: bytes, owner: SiteKeys, seed: bytes) -> bytes:
    """Return the digest against which the server checks a recovered self-mask seed."""
    return digest("seed commitment", plan, owner.identity, seed)


def survivors_statement(plan: bytes, survivors: list[str]) -> bytes:
    """Return what a site signs to agree on the list of survivors."""
    return digest("survivors", plan, *survivors)
