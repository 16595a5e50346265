"""An invite file: where the coordinator is, how to recognise it, and a way to enrol once."""

from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel

from blindsum_common.hashing import digest
from blindsum_common.transport.network import check_address


class Invite(BaseModel):
    version: Literal[1] = 1
    address: Annotated[str, AfterValidator(check_address)]
    authority: str
    certificate: str
    key: str
    expires: AwareDatetime


def enrolment_statement(certificate_request: bytes) -> bytes:
    """What a member's identity key signs, to tie a TLS key to itself."""
    return digest("enrolment", certificate_request)
