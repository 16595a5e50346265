"""A member's folder: its keys, its certificate, and where a site keeps everything else."""

import functools
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import BaseModel, ValidationError

from blindsum.errors import InputError
from blindsum.identity import Federation, Identity, Role


class Membership(BaseModel):
    """What enrolment gave. None of it is secret."""

    version: Literal[1] = 1
    name: str
    role: Role
    address: str
    authority: str
    certificate: str
    endorsement: str  # In hexadecimal.


class MemberFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.membership_file = path / "member.json"
        self.identity_key = path / "identity.key"
        self.tls_key = path / "tls.key"
        self.policy = path / "policy.toml"
        self.ledger = path / "ledger.db"
        self.approvals = path / "approvals"
        self.jobs = path / "jobs"

    @functools.cached_property
    def membership(self) -> Membership:
        if not self.membership_file.is_file():
            raise InputError(
                f"{self.path} is not the folder of a member. "
                "Make one with `blindsum client join DIR INVITE`."
            )
        try:
            return Membership.model_validate_json(self.membership_file.read_bytes())
        except ValidationError:
            raise InputError(
                f"{self.membership_file} is damaged, or from a newer Blindsum. "
                "Restore it, or upgrade."
            ) from None

    def require_site(self) -> "MemberFolder":
        if self.membership.role != "site":
            raise InputError(
                f"{self.path} belongs to the {self.membership.role} {self.membership.name}, and "
                "this command is for sites. Join another folder with a site's invite."
            )
        return self

    def signing_key(self) -> Ed25519PrivateKey:
        try:
            key = load_pem_private_key(self.identity_key.read_bytes(), None)
        except ValueError:
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(f"{self.identity_key} is damaged. Restore it from a backup.")
        return key

    def identity(self) -> Identity:
        member = self.membership
        return Identity(member.name, self.signing_key(), bytes.fromhex(member.endorsement))

    def federation(self) -> Federation:
        return Federation(self.membership.authority.encode())
