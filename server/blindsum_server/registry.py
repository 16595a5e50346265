"""Who belongs to the federation: invites, enrolment, and what a certificate stands for."""

import datetime
import time
from dataclasses import dataclass

import sqlalchemy as sa
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from blindsum.errors import BlindsumError, InputError, ProtocolError
from blindsum.identity import Role, check_signature, private_pem
from blindsum.invite import Invite, enrolment_statement
from blindsum.job.spec import MAX_SITES
from blindsum.text import require_name
from blindsum.v1.coordinator_pb2 import EnrolRequest, EnrolResponse
from blindsum_server.authority import new_key, pem, serial
from blindsum_server.folder import ServerFolder

INVITE_LIFE = datetime.timedelta(days=7)
MEMBER_LIFE = datetime.timedelta(days=365)


class DeniedError(BlindsumError):
    """The caller may not do this."""


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    identity: bytes


@dataclass(frozen=True)
class Credential:
    """What the coordinator recorded when it issued a certificate."""

    serial: str
    name: str
    role: Role
    is_invite: bool
    expires: float
    used_by: bytes | None = None  # The identity that consumed an invite.


class Registry:
    def __init__(self, folder: ServerFolder, engine: sa.Engine) -> None:
        self._folder = folder
        self._engine = engine
        self._members, self._credentials = (
            sa.Table(name, sa.MetaData(), autoload_with=engine)
            for name in ("members", "credentials")
        )

    def invite(self, name: str, role: Role) -> Invite:
        """Replaces any earlier invite of that name. A member's new invite serves only its key."""
        require_name(name, "a member")
        authority, key = self._folder.authority, new_key()
        certificate = authority.for_client(f"invite: {name}", key.public_key(), INVITE_LIFE)
        columns = self._credentials.c
        with self._engine.begin() as db:
            members = self._all(db)
            for member in members:
                if member.name.casefold() == name.casefold() and (
                    member.name != name or member.role != role
                ):
                    raise InputError(
                        f"The {member.role} {member.name} is already enrolled. Choose another name."
                    )
            if (
                role == "site"
                and sum(m.role == role and m.name != name for m in members) >= MAX_SITES
            ):
                raise InputError(f"The federation is at its limit of {MAX_SITES} sites.")
            db.execute(self._credentials.delete().where(columns.name == name, columns.is_invite))
            self._record(db, certificate, name, role, is_invite=True)
        return Invite(
            address=self._folder.settings.address,
            authority=pem(authority.certificate).decode(),
            certificate=pem(certificate).decode(),
            key=private_pem(key).decode(),
            expires=certificate.not_valid_after_utc,
        )

    def enrol(self, invite_serial: str, request: EnrolRequest) -> EnrolResponse:
        """Consume an invite. Only the identity that consumed it can repeat the call."""
        key, authority = _requested_key(request), self._folder.authority
        columns = self._credentials.c
        with self._engine.begin() as db:
            unused = columns.used_by.is_(None) | (columns.used_by == request.identity)
            consume = self._credentials.update().where(
                columns.serial == invite_serial, columns.is_invite, unused
            )
            row = db.execute(consume.values(used_by=request.identity).returning(*columns)).first()
            if row is None:
                raise DeniedError("This invite has been used. Ask for a new one.")
            member = Member(row.name, row.role, request.identity)
            self._admit(db, member)
            certificate = authority.for_client(member.name, key, MEMBER_LIFE)
            self._record(db, certificate, member.name, member.role, is_invite=False)
        is_site = member.role == "site"
        return EnrolResponse(
            name=member.name,
            role=member.role,
            certificate=pem(certificate),
            endorsement=authority.endorse(member.name, member.identity) if is_site else b"",
        )

    def credential(self, certificate_serial: str) -> Credential | None:
        """None unless this certificate was issued here and is valid now."""
        columns = self._credentials.c
        query = self._credentials.select().where(
            columns.serial == certificate_serial, columns.expires > time.time()
        )
        with self._engine.begin() as db:
            row = db.execute(query).first()
        return Credential(**row._asdict()) if row else None

    def sites(self) -> list[Member]:
        with self._engine.begin() as db:
            return [member for member in self._all(db) if member.role == "site"]

    def invited_sites(self) -> list[str]:
        """Those that may yet enrol."""
        columns = self._credentials.c
        query = sa.select(columns.name).where(
            columns.is_invite,
            columns.role == "site",
            columns.expires > time.time(),
            columns.name.not_in(sa.select(self._members.c.name)),
        )
        with self._engine.begin() as db:
            return sorted(db.scalars(query))

    def _all(self, db: sa.Connection) -> list[Member]:
        rows = db.execute(self._members.select().order_by(self._members.c.name))
        return [Member(**row._asdict()) for row in rows]

    def _admit(self, db: sa.Connection, member: Member) -> None:
        for other in self._all(db):
            if other == member:
                return
            if other.identity == member.identity:
                raise DeniedError(f"This folder is enrolled as {other.name}. Join in a new one.")
            if other.name.casefold() == member.name.casefold():
                raise DeniedError(
                    f"{other.name} is enrolled with another key. Join in that member's own folder."
                )
        db.execute(self._members.insert(), vars(member))

    def _record(
        self, db: sa.Connection, issued: x509.Certificate, name: str, role: Role, *, is_invite: bool
    ) -> None:
        expires = issued.not_valid_after_utc.timestamp()
        credential = Credential(serial(issued), name, role, is_invite, expires)
        db.execute(self._credentials.insert(), vars(credential))


def _requested_key(request: EnrolRequest) -> ec.EllipticCurvePublicKey:
    try:
        statement = enrolment_statement(request.certificate_request)
        check_signature(request.identity, request.signature, statement, "the request")
        signed = x509.load_pem_x509_csr(request.certificate_request)
        key = signed.public_key()
        if (
            signed.is_signature_valid
            and isinstance(key, ec.EllipticCurvePublicKey)
            and isinstance(key.curve, ec.SECP256R1)
        ):
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, ProtocolError):
        pass
    raise InputError(
        "The request must be for a P-256 key, and signed by both of the member's keys."
    )
