"""Trading an invite for membership. The private keys are made here and stay here."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from blindsum.errors import InputError
from blindsum.files import private_folder, write_file
from blindsum.identity import Federation, private_pem
from blindsum.invite import Invite, enrolment_statement
from blindsum.text import decode
from blindsum.v1.coordinator_pb2 import EnrolRequest, EnrolResponse
from blindsum_client.channel import CALL_SECONDS, Dialler
from blindsum_client.folder import MemberFolder, Membership
from blindsum_client.policy import DEFAULT_POLICY

_MAX_INVITE_BYTES = 64 * 1024


def join(folder: MemberFolder, invite_file: Path) -> Membership:
    invite = read_invite(invite_file)
    if folder.membership_file.exists() and folder.membership.authority != invite.authority:
        raise InputError(
            f"{folder.path} already belongs to another federation. Name a new folder for this one."
        )
    request = enrolment_request(folder)
    dialler = Dialler.with_pem(
        invite.address, invite.authority, invite.certificate, invite.key.encode()
    )
    with dialler.calls() as stub:
        response = stub.Enrol(request, timeout=CALL_SECONDS)
    return settle(folder, invite.address, invite.authority, response)


def is_invite(path: Path) -> bool:
    try:
        _parse_invite(path)
    except InputError:
        return False
    return True


def read_invite(path: Path) -> Invite:
    invite = _parse_invite(path)
    if invite.expires < datetime.datetime.now(datetime.UTC):
        raise InputError(f"{path} expired on {invite.expires:%Y-%m-%d}. Ask for a new invite.")
    return invite


def _parse_invite(path: Path) -> Invite:
    with path.open("rb") as file:
        data = file.read(_MAX_INVITE_BYTES)
    try:
        invite = Invite.model_validate_json(decode(data, path))
        Federation(invite.authority.encode())
        x509.load_pem_x509_certificate(invite.certificate.encode())
        serialization.load_pem_private_key(invite.key.encode(), None)
    except (ValueError, TypeError):
        raise InputError(
            f"{path} is not a whole invite. Ask the coordinator's operator for the file that "
            "`blindsum server invite` wrote."
        ) from None
    return invite


def enrolment_request(folder: MemberFolder) -> EnrolRequest:
    """The keys are saved first, so an enrolment whose answer was lost can be repeated."""
    private_folder(folder.path)
    if not folder.identity_key.exists():
        write_file(folder.identity_key, private_pem(Ed25519PrivateKey.generate()))
    if not folder.tls_key.exists():
        write_file(folder.tls_key, private_pem(ec.generate_private_key(ec.SECP256R1())))
    tls_key = serialization.load_pem_private_key(folder.tls_key.read_bytes(), None)
    if not isinstance(tls_key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{folder.tls_key} is not a key that Blindsum made. Name a new folder.")
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    request = builder.sign(tls_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    identity = folder.signing_key()
    return EnrolRequest(
        certificate_request=request,
        identity=identity.public_key().public_bytes_raw(),
        signature=identity.sign(enrolment_statement(request)),
    )


def settle(
    folder: MemberFolder, address: str, authority: str, response: EnrolResponse
) -> Membership:
    membership = Membership.model_validate(
        {
            "name": response.name,
            "role": response.role,
            "address": address,
            "authority": authority,
            "certificate": response.certificate.decode(),
            "endorsement": response.endorsement.hex(),
        }
    )
    if membership.role == "site" and not folder.policy.exists():
        write_file(folder.policy, DEFAULT_POLICY)
    write_file(folder.membership_file, membership.model_dump_json(indent=2))
    folder.membership = membership
    return membership
