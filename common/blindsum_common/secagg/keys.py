"""A sum's keys: making them, checking them, and all that is derived from them."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest
from blindsum_common.membership.identity import Federation, Identity, check_signature
from blindsum_common.secagg.layout import MAX_UNITS
from blindsum_common.text import is_name
from blindsum_common.v1.sum_pb2 import SiteKeys

# Several times what honest keys take. Padding would be copied into everyone's plan.
_MAX_KEYS_BYTES = 1024
_FIELD = 2**255 - 19
# The X25519 points of small order, with which every exchange fails.
_SMALL_ORDER = {
    0,
    1,
    _FIELD - 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}


class SumKeys:
    """A site's fresh keys for one sum."""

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
    """Raise unless an endorsed site made these keys for this very sum."""
    if not is_name(keys.site) or keys.units > MAX_UNITS or keys.ByteSize() > _MAX_KEYS_BYTES:
        raise ProtocolError("a site's name or size is impossible")
    # Found only at the exchange, such a key would cost its peers the sum, and not its owner.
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
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(peer))
    except ValueError:
        raise ProtocolError("a public key is not usable") from None


def derive(secret: bytes, purpose: str, plan: bytes, sender: SiteKeys, to: SiteKeys) -> bytes:
    """A 256-bit key for one purpose, plan hash, pair of sites and direction."""
    info = digest("derived key", purpose, plan, sender.identity, to.identity)
    return HKDF(hashes.SHA256(), length=32, salt=None, info=info).derive(secret)


def plan_hash(serialised: bytes) -> bytes:
    return digest("plan", serialised)


def seed_commitment(plan: bytes, owner: SiteKeys, seed: bytes) -> bytes:
    return digest("seed commitment", plan, owner.identity, seed)


def survivors_statement(plan: bytes, survivors: list[str]) -> bytes:
    return digest("survivors", plan, *survivors)
