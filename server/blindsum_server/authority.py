"""The federation's certificate authority."""

import datetime
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from blindsum_common.membership.identity import (
    AUTHORITY_SIGNATURE,
    CLOCK_SLACK,
    endorsement_statement,
    new_tls_key,
    private_pem,
)

_AUTHORITY_LIFE = datetime.timedelta(days=20 * 365)


def pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def serial(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


@dataclass(frozen=True)
class Authority:
    """The key and root certificate that issue TLS certificates and endorse sites' identities."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> Self:
        key = new_tls_key()
        name = _name(f"Blindsum authority {secrets.token_hex(4)}")
        builder = _builder(name, name, key.public_key(), _AUTHORITY_LIFE)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        builder = builder.add_extension(_key_usage(signs_certificates=True), True)
        return cls(key, builder.sign(key, hashes.SHA256()))

    @classmethod
    def from_pem(cls, data: bytes) -> Self:
        key = serialization.load_pem_private_key(data, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is not an ECDSA key")
        return cls(key, x509.load_pem_x509_certificate(data))

    def to_pem(self) -> bytes:
        return private_pem(self.key) + pem(self.certificate)

    def for_client(
        self, name: str, key: ec.EllipticCurvePublicKey, life: datetime.timedelta
    ) -> x509.Certificate:
        """Issue a client certificate.

        It grants no role by itself: the coordinator looks up its serial number in the registry.
        """
        builder = self._leaf(name, key, life, ExtendedKeyUsageOID.CLIENT_AUTH)
        return builder.sign(self.key, hashes.SHA256())

    def for_server(
        self, hosts: Sequence[str], key: ec.EllipticCurvePublicKey, life: datetime.timedelta
    ) -> x509.Certificate:
        """Issue the coordinator's certificate for these host names or IP addresses."""
        builder = self._leaf("Blindsum coordinator", key, life, ExtendedKeyUsageOID.SERVER_AUTH)
        names = x509.SubjectAlternativeName(map(_host_name, hosts))
        return builder.add_extension(names, False).sign(self.key, hashes.SHA256())

    def endorse(self, site: str, identity: bytes) -> bytes:
        """Sign that this identity key belongs to this site, for other sites to verify."""
        return self.sign(endorsement_statement(site, identity))

    def sign(self, statement: bytes) -> bytes:
        return self.key.sign(statement, AUTHORITY_SIGNATURE)

    def _leaf(
        self,
        name: str,
        key: ec.EllipticCurvePublicKey,
        life: datetime.timedelta,
        use: x509.ObjectIdentifier,
    ) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            _builder(_name(name), self.certificate.subject, key, life)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
            .add_extension(_key_usage(signs_certificates=False), True)
            .add_extension(x509.ExtendedKeyUsage([use]), False)
            .add_extension(issuer, False)
        )


def _name(text: str) -> x509.Name:
    fitting = text.encode()[:64].decode(errors="ignore")
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, fitting)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, life: datetime.timedelta
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - CLOCK_SLACK, now + life
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
