"""Who belongs to the federation: invites, enrolment, and what a certificate stands for."""

import datetime
import time
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from blindsum_common.errors import BlindsumError, InputError, ProtocolError
from blindsum_common.membership.identity import (
    Role,
    check_signature,
    fingerprint,
    new_tls_key,
    private_pem,
    renewal_statement,
)
from blindsum_common.membership.invite import Invite, enrolment_statement
from blindsum_common.settings.aggregation import MAX_MEMBERS
from blindsum_common.storage.audit import AuditLog
from blindsum_common.text import nearest, require_name
from blindsum_common.v1.coordinator_pb2 import EnrolRequest, EnrolResponse, RenewRequest
from blindsum_server.authority import pem, serial
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.confirmation import Confirmation
from blindsum_server.membership.revocations import Revocation, Revocations

INVITE_LIFE = datetime.timedelta(days=7)


class DeniedError(BlindsumError):
    """The caller may not do this."""


@dataclass(frozen=True)
class Member:
    """An enrolled site, analyst or viewer, with its public identity key."""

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
    """The coordinator's record of members, and of the certificates that it has issued."""

    def __init__(self, folder: ServerFolder, engine: sa.Engine) -> None:
        self._folder = folder
        self._engine = engine
        self.audit = AuditLog(engine, folder.authority.sign)
        self.revocations = Revocations(engine, folder.authority, self.audit)
        self.confirmation = Confirmation(engine, self.audit)
        self._members, self._credentials = (
            sa.Table(name, sa.MetaData(), autoload_with=engine)
            for name in ("members", "credentials")
        )

    def invite(self, name: str, role: Role) -> Invite:
        """Issue an invite, which replaces any earlier one for that name.

        If the name is already enrolled, only that member's identity key can use the invite.
        """
        require_name(name, "a member")
        authority = self._folder.authority
        key = new_tls_key()
        certificate = authority.for_client(f"invite: {name}", key.public_key(), INVITE_LIFE)
        columns = self._credentials.c
        with self._engine.begin() as db:
            members = db.execute(sa.select(self._members.c.name, self._members.c.role)).all()
            for other, held in members:
                if other.casefold() == name.casefold() and (other, held) != (name, role):
                    raise InputError(
                        f"The {held} {other} is already enrolled. Choose another name."
                    )
            if (
                role == "site"
                and sum(it != name for it, held in members if held == role) >= MAX_MEMBERS
            ):
                raise InputError(f"The federation is at its limit of {MAX_MEMBERS:,} sites.")
            db.execute(self._credentials.delete().where(columns.name == name, columns.is_invite))
            self._record(db, certificate, name, role, is_invite=True)
            self.audit.append(db, "invite", member=name, role=role)
        return Invite(
            address=self._folder.settings.address,
            authority=pem(authority.certificate).decode(),
            certificate=pem(certificate).decode(),
            key=private_pem(key).decode(),
            expires=certificate.not_valid_after_utc,
        )

    def enrol(self, invite_serial: str, request: EnrolRequest) -> EnrolResponse:
        """Consume an invite. Only the identity that consumed it can repeat the call."""
        statement = enrolment_statement(request.certificate_request)
        key = _requested_key(request, request.identity, statement)
        authority = self._folder.authority
        columns = self._credentials.c
        with self._engine.begin() as db:
            unused = columns.used_by.is_(None) | (columns.used_by == request.identity)
            consume = self._credentials.update().where(
                columns.serial == invite_serial, columns.is_invite, unused
            )
            # SQLite before 3.35, as on Debian 11, has no RETURNING.
            if not db.execute(consume.values(used_by=request.identity)).rowcount:
                raise DeniedError("This invite has been used. Ask for a new one.")
            row = db.execute(
                self._credentials.select().where(columns.serial == invite_serial)
            ).one()
            member = Member(row.name, row.role, request.identity)
            self._admit(db, member)
            certificate = self._certify(db, member, key, invite_serial)
            key_print = fingerprint(member.identity)
            self.audit.append(
                db, "enrolment", member=row.name, role=row.role, fingerprint=key_print
            )
        is_site = member.role == "site"
        return EnrolResponse(
            name=member.name,
            role=member.role,
            certificate=pem(certificate),
            endorsement=authority.endorse(member.name, member.identity) if is_site else b"",
        )

    def renew(self, caller: Credential, request: RenewRequest) -> bytes:
        """Issue a member a new certificate, in PEM, for a request signed by its identity key."""
        with self._engine.begin() as db:
            query = self._members.select().where(self._members.c.name == caller.name)
            if (row := db.execute(query.with_for_update()).first()) is None:
                raise DeniedError(f"{caller.name} has been revoked.")
            member = Member(**row._asdict())
            statement = renewal_statement(request.certificate_request)
            key = _requested_key(request, member.identity, statement)
            self.audit.append(db, "renewal", member=member.name)
            return pem(self._certify(db, member, key, caller.serial))

    def revoke(self, name: str) -> None:
        """Forget a member, or one who was only invited. Only a new invite lets it in again."""
        while True:
            # Making an entry reads the audit log, which cannot be done inside the transaction.
            keys = [member.identity for member in self.members() if member.name == name]
            if self._revoke(name, {key: self.revocations.new(key) for key in keys}):
                return

    def _revoke(self, name: str, entries: dict[bytes, Revocation]) -> bool:
        """Revoke a name and list its key. Return False if it has just enrolled another."""
        with self._engine.begin() as db:
            known = {*db.scalars(sa.select(self._credentials.c.name))}
            known |= {member.name for member in self._all(db)}
            if name not in known:
                guess = nearest(name, known)
                hint = f"Is it {guess}?" if guess else f"There are: {', '.join(sorted(known))}."
                raise InputError(f"Nobody named {name!r} is enrolled or invited. {hint}")
            if any(it.name == name and it.identity not in entries for it in self._all(db)):
                return False
            for entry in entries.values():
                self.revocations.add(db, entry)
            for table in (self._members, self._credentials):
                db.execute(table.delete().where(table.c.name == name))
            self.audit.append(db, "revocation", member=name)
        return True

    def cancel_invites(self) -> None:
        """Cancel every invite, even a used one, with which its user could enrol again."""
        with self._engine.begin() as db:
            db.execute(self._credentials.delete().where(self._credentials.c.is_invite))

    def keep_certificates(self, serials: Collection[str]) -> None:
        """Cancel every certificate but those with these serial numbers."""
        column = self._credentials.c.serial
        with self._engine.begin() as db:
            for other in set(db.scalars(sa.select(column))).difference(serials):
                db.execute(self._credentials.delete().where(column == other))

    def expiries(self) -> dict[str, float]:
        """Return the Unix time at which each member's newest certificate expires."""
        columns = self._credentials.c
        query = sa.select(columns.name, sa.func.max(columns.expires)).where(~columns.is_invite)
        with self._engine.begin() as db:
            return {row[0]: row[1] for row in db.execute(query.group_by(columns.name))}

    def valid(self, serials: Collection[str]) -> set[str]:
        """Return those of these serial numbers whose certificates are valid now."""
        query = sa.select(self._credentials.c.serial).where(self._is_valid())
        with self._engine.begin() as db:
            return set(db.scalars(query)).intersection(serials)

    def credential(self, certificate_serial: str) -> Credential | None:
        """Return a certificate's record, or None unless it was issued here and is valid now."""
        chosen = self._credentials.c.serial == certificate_serial
        query = self._credentials.select().where(chosen, self._is_valid())
        with self._engine.begin() as db:
            row = db.execute(query).first()
        return Credential(**row._asdict()) if row else None

    def members(self) -> list[Member]:
        with self._engine.begin() as db:
            return self._all(db)

    def sites(self) -> list[Member]:
        return [member for member in self.members() if member.role == "site"]

    def invited_sites(self) -> list[str]:
        """Return the names of the sites that have an unexpired invite and have not enrolled."""
        columns = self._credentials.c
        query = sa.select(columns.name).where(
            columns.is_invite,
            columns.role == "site",
            columns.expires > time.time(),
            columns.name.not_in(sa.select(self._members.c.name)),
        )
        with self._engine.begin() as db:
            return sorted(db.scalars(query))

    def _is_valid(self) -> sa.ColumnElement[bool]:
        """Return the SQL condition that a credential is unexpired, and an invite or a member's.

        Membership is checked too, since an enrolment can race with a revocation.
        """
        columns = self._credentials.c
        belongs = columns.is_invite | columns.name.in_(sa.select(self._members.c.name))
        return (columns.expires > time.time()) & belongs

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
                    f"{other.name} is enrolled with another key. Join in that member's own folder, "
                    "or have the operator revoke it first."
                )
        db.execute(self._members.insert(), vars(member))

    def _certify(
        self, db: sa.Connection, member: Member, key: ec.EllipticCurvePublicKey, caller_serial: str
    ) -> x509.Certificate:
        """Issue a member a certificate, and revoke its older ones except the one it calls with."""
        columns = self._credentials.c
        life = self._folder.settings.certificate_life
        older = columns.name == member.name, columns.serial != caller_serial, ~columns.is_invite
        db.execute(self._credentials.delete().where(*older))
        certificate = self._folder.authority.for_client(member.name, key, life)
        self._record(db, certificate, member.name, member.role, is_invite=False)
        return certificate

    def _record(
        self, db: sa.Connection, issued: x509.Certificate, name: str, role: Role, *, is_invite: bool
    ) -> None:
        expires = issued.not_valid_after_utc.timestamp()
        credential = Credential(serial(issued), name, role, is_invite, expires)
        db.execute(self._credentials.insert(), vars(credential))


def _requested_key(
    request: EnrolRequest | RenewRequest, identity: bytes, statement: bytes
) -> ec.EllipticCurvePublicKey:
    try:
        check_signature(identity, request.signature, statement, "the request")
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
