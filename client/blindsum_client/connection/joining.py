"""Enrolling with an invite, and renewing the certificate. Private keys never leave here."""

import contextlib
import datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from blindsum_client.connection.channel import CALL_SECONDS, Dialler
from blindsum_client.connection.route import Route
from blindsum_client.folder import MemberFolder, Membership
from blindsum_client.policy.rules import DEFAULT_POLICY
from blindsum_common.errors import InputError
from blindsum_common.membership.identity import (
    Federation,
    new_tls_key,
    private_pem,
    renewal_statement,
    seconds_to_renewal,
)
from blindsum_common.membership.invite import Invite, enrolment_statement
from blindsum_common.storage.files import private_folder, write_file
from blindsum_common.text import decode
from blindsum_common.v1.coordinator_pb2 import EnrolRequest, EnrolResponse, RenewRequest

_MAX_INVITE_BYTES = 64 * 1024


def join(folder: MemberFolder, invite_file: Path, proxy: str | None = None) -> Membership:
    """Enrol with the coordinator that an invite names, and save the membership in `folder`.

    A `proxy` of None keeps the folder's earlier proxy, and an empty one removes it.
    """
    invite = read_invite(invite_file)
    before = folder.membership if folder.membership_file.exists() else None
    if before and before.authority != invite.authority:
        raise InputError(
            f"{folder.path} already belongs to another federation. Name a new folder for this one."
        )
    if before and proxy is None:
        proxy = before.proxy
    elif not proxy:
        proxy = None
    route = Route.to(invite.address, proxy)
    dialler = Dialler(route, invite.authority, invite.certificate, invite.key.encode())
    private_folder(folder.path)
    with folder.changing_certificate():
        request = enrolment_request(folder)
        with dialler.calls() as stub:
            response = stub.Enrol(request, timeout=CALL_SECONDS)
        return save_enrolment(folder, invite, response, proxy)


def renew_if_due(folder: MemberFolder) -> None:
    """Get a new TLS certificate if the current one is past half of its life.

    The member's identity key signs the request, and so vouches for the new TLS key.
    """
    if seconds_to_renewal(folder.membership.parsed_certificate) > 0:
        return
    with folder.changing_certificate():
        if seconds_to_renewal((member := folder.membership).parsed_certificate) > 0:
            return
        dialler = Dialler.of(folder)
        request = _certificate_request(folder)
        signature = folder.signing_key().sign(renewal_statement(request))
        with dialler.calls() as stub:
            asked = RenewRequest(certificate_request=request, signature=signature)
            certificate = stub.Renew(asked, timeout=CALL_SECONDS).certificate
        folder.certify(member.model_copy(update={"certificate": certificate.decode()}))


def is_invite(path: Path) -> bool:
    try:
        _parse_invite(path)
    except InputError:
        return False
    return True


def read_invite(path: Path) -> Invite:
    """Parse an invite file. Raises InputError if it is damaged or has expired."""
    invite = _parse_invite(path)
    if invite.expires < datetime.datetime.now(datetime.UTC):
        raise InputError(
            f"{path} expired on {invite.expires:%Y-%m-%d}, by this machine's clock. "
            "Ask for a new invite."
        )
    return invite


def _parse_invite(path: Path) -> Invite:
    with path.open("rb") as file:
        data = file.read(_MAX_INVITE_BYTES)
    try:
        invite = Invite.model_validate_json(decode(data, path))
        Federation(invite.authority.encode())
        x509.load_pem_x509_certificate(invite.certificate.encode())
        serialization.load_pem_private_key(invite.key.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError(
            f"{path} is not a whole invite. Ask the coordinator's operator for the file that "
            "`blindsum server invite` wrote."
        ) from None
    return invite


def enrolment_request(folder: MemberFolder) -> EnrolRequest:
    """Build a signed request to enrol, creating the member's identity key if it has none.

    That key is saved first, so an enrolment whose answer was lost can be repeated.
    """
    private_folder(folder.path)
    if not folder.identity_key.exists():
        write_file(folder.identity_key, private_pem(Ed25519PrivateKey.generate()))
    request = _certificate_request(folder)
    identity = folder.signing_key()
    return EnrolRequest(
        certificate_request=request,
        identity=identity.public_key().public_bytes_raw(),
        signature=identity.sign(enrolment_statement(request)),
    )


def _certificate_request(folder: MemberFolder) -> bytes:
    """Make a new TLS key, and return a certificate signing request for it.

    The new key is stored beside the old one until its certificate is saved.
    """
    if folder.next_tls_key.exists() and folder.membership_file.exists():
        with contextlib.suppress(InputError):
            write_file(folder.tls_key, folder.credentials()[1])
    key = new_tls_key()
    write_file(folder.next_tls_key, private_pem(key))
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def save_enrolment(
    folder: MemberFolder, invite: Invite, response: EnrolResponse, proxy: str | None = None
) -> Membership:
    """Save the coordinator's answer to an enrolment, and give a new site the default policy."""
    membership = Membership.model_validate(
        {
            "name": response.name,
            "role": response.role,
            "address": invite.address,
            "proxy": proxy,
            "authority": invite.authority,
            "certificate": response.certificate.decode(),
            "endorsement": response.endorsement.hex(),
        }
    )
    if membership.role == "site" and not folder.policy.exists():
        write_file(folder.policy, DEFAULT_POLICY)
    folder.certify(membership)
    return membership
