"""A member's folder: its keys, its certificate, and where a site keeps everything else."""

import contextlib
import shutil
from pathlib import Path
from typing import Annotated, Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from filelock import FileLock
from pydantic import AfterValidator, BaseModel, ValidationError

from blindsum_common.errors import InputError
from blindsum_common.membership.identity import Federation, Identity, Role
from blindsum_common.storage.files import write_file
from blindsum_common.transport.network import check_address

SNAPSHOT = "snapshot"


class Membership(BaseModel):
    """What a member got by enrolling, as `member.json` stores it."""

    version: Literal[1] = 1
    name: str
    role: Role
    address: Annotated[str, AfterValidator(check_address)]
    authority: str
    certificate: str
    endorsement: str  # In hexadecimal.
    proxy: str | None = None

    @property
    def parsed_certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())


class MemberFolder:
    """The folder of a site, analyst or viewer: the paths in it, and access to its keys."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.membership_file = path / "member.json"
        self.identity_key = path / "identity.key"
        self.tls_key = path / "tls.key"
        self.next_tls_key = path / "tls.next.key"  # While its certificate is being asked for.
        self.pins = path / "trusted.json"
        self.revocations = path / "revocations.json"  # Kept for a coordinator that is restored.
        self.submissions = path / "submissions"  # The keys of those that have had no answer.
        self.withdrawn = path / "withdrawn"
        self.policy = path / "policy.toml"
        self.ledger = path / "ledger.db"
        # The ledger's second record, against which its database is checked for lost entries.
        self.spending = path / "spending.json"
        self.spending_head = path / "spending.head"
        self.approvals = path / "approvals"
        self.labels = path / "labels"  # Randomised once, for label DP.
        # Only a simulated site has this, so that it holds out the same units in every run.
        self.fixed_split = path / "split.key"
        self.jobs = path / "jobs"

    @property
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

    def snapshot(self, job_id: str) -> Path:
        """Return the folder in which a job keeps the version of the data that it accepted."""
        return self.jobs / job_id / SNAPSHOT

    def delete_snapshot(self, job_id: str) -> None:
        shutil.rmtree(self.snapshot(job_id), ignore_errors=True)

    def changing_certificate(self) -> FileLock:
        """Return the lock to hold while the TLS key and certificate are changed or copied."""
        return FileLock(self.path / "certificate.lock", mode=0o600)

    def credentials(self) -> tuple[Membership, bytes]:
        """Return the membership, and the TLS key in PEM that matches its certificate.

        This finds the right key even if a renewal was interrupted.
        """
        for _ in range(2):  # A renewal may be under way.
            member = self.membership
            for path in (self.next_tls_key, self.tls_key):
                with contextlib.suppress(FileNotFoundError, ValueError):
                    data = path.read_bytes()
                    public = load_pem_private_key(data, None).public_key()
                    if public == member.parsed_certificate.public_key():
                        return member, data
        raise InputError(
            f"{self.tls_key} is missing, or is not the key of this member's certificate. "
            "Ask for a new invite, and run `blindsum client join` on the same folder."
        )

    def certify(self, membership: Membership) -> None:
        """Save a membership whose certificate is for `next_tls_key`, and make that the key.

        The .crt files are written for tools such as grpcurl.
        """
        write_file(self.membership_file, membership.model_dump_json(indent=2))
        self.next_tls_key.replace(self.tls_key)
        write_file(self.path / "tls.crt", membership.certificate)
        write_file(self.path / "authority.crt", membership.authority)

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

    def secret(self, purpose: str) -> bytes:
        """Derive a 256-bit key for one purpose from the identity key, so it survives a restore."""
        hkdf = HKDF(SHA256(), length=32, salt=None, info=f"blindsum {purpose}".encode())
        return hkdf.derive(self.signing_key().private_bytes_raw())

    def validation_secret(self) -> bytes:
        """Return the key of the validation split, which holds out the same units in every job."""
        if self.fixed_split.exists():
            return self.fixed_split.read_bytes()
        return self.secret("validation split")

    def identity(self) -> Identity:
        member = self.membership
        return Identity(member.name, self.signing_key(), bytes.fromhex(member.endorsement))

    def federation(self) -> Federation:
        return Federation(self.membership.authority.encode())
