"""An invite file: where the coordinator is, how to recognise it, and a way to enrol once."""

from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel

from blindsum_common.hashing import digest
from blindsum_common.transport.network import check_address


class Invite(BaseModel):
    """The contents of an invite file. Its certificate and key are good only for enrolling."""

    version: Literal[1] = 1
    address: Annotated[str, AfterValidator(check_address)]
    authority: str
    certificate: str
    key: str
    expires: AwareDatetime


def enrolment_statement(certificate_request: bytes) -> bytes:
    """Return what a member's identity key signs at enrolment, to vouch for its TLS key."""
    return digest("enrolment", certificate_request)
