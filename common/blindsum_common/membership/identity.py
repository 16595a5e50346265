"""Members' long-lived identity keys, and the authority's endorsement of a site's key."""

import datetime
import functools
from dataclasses import dataclass
from typing import Literal, TypeAlias

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from blindsum_common.errors import ProtocolError
from blindsum_common.hashing import digest

Role: TypeAlias = Literal["site", "analyst", "viewer"]
AUTHORITY_SIGNATURE = ec.ECDSA(hashes.SHA256())
# Certificates are backdated by this much, for machines whose clocks are behind.
CLOCK_SLACK = datetime.timedelta(hours=24)


@dataclass(frozen=True)
class Identity:
    """A site's own name and signing key."""

    name: str
    key: Ed25519PrivateKey
    endorsement: bytes

    @functools.cached_property
    def public(self) -> bytes:
        return self.key.public_key().public_bytes_raw()


class Federation:
    """A federation, identified by its authority's public key, which verifies endorsements."""

    def __init__(self, authority_pem: bytes) -> None:
        key = x509.load_pem_x509_certificate(authority_pem).public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise ValueError("the authority's key is not an ECDSA key")
        self._key = key
        self.id = digest(
            "federation",
            key.public_bytes(
                serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
            ),
        )
        self.check_endorsement = functools.lru_cache(4096)(self._check_endorsement)

    def _check_endorsement(self, site: str, identity: bytes, endorsement: bytes) -> None:
        try:
            self.check_signature(endorsement, endorsement_statement(site, identity))
        except ProtocolError:
            raise ProtocolError(f"the authority has not endorsed {site} as a site") from None

    def check_signature(self, signature: bytes, statement: bytes) -> None:
        """Raise ProtocolError unless the authority signed the statement."""
        try:
            self._key.verify(signature, statement, AUTHORITY_SIGNATURE)
        except InvalidSignature:
            raise ProtocolError("the authority did not sign that") from None


def endorsement_statement(site: str, identity: bytes) -> bytes:
    """Return the statement that the authority signs to bind a site's name to its identity key."""
    return digest("endorsement", site, identity)


def check_signature(identity: bytes, signature: bytes, statement: bytes, what: str) -> None:
    """Raise ProtocolError, naming `what`, unless this Ed25519 key signed the statement."""
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, statement)
    except (InvalidSignature, ValueError):
        raise ProtocolError(f"bad signature on {what}") from None


@functools.lru_cache(4096)
def fingerprint(identity: bytes) -> str:
    """Return 128 bits of an identity key's hash, as text for people to compare."""
    return digest("fingerprint", identity)[:16].hex("-", 2)


def seconds_to_renewal(certificate: x509.Certificate) -> float:
    """Return the time until a certificate is due for renewal, which is halfway through its life."""
    issued = certificate.not_valid_before_utc + CLOCK_SLACK
    expires = certificate.not_valid_after_utc
    return (issued + (expires - issued) / 2 - datetime.datetime.now(datetime.UTC)).total_seconds()


def renewal_statement(certificate_request: bytes) -> bytes:
    """Return what a member's identity key signs to ask for a new certificate."""
    return digest("renewal", certificate_request)


def new_tls_key() -> ec.EllipticCurvePrivateKey:
    """Generate a P-256 key. gRPC's TLS takes ECDSA keys, but not Ed25519."""
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: ec.EllipticCurvePrivateKey | Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
