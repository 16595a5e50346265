"""Who is calling, and whether they may. Every call starts here."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Any, TypeAlias

import grpc
from cryptography import x509

from blindsum.errors import BlindsumError, InputError, ProtocolError
from blindsum.log import Log
from blindsum_server.authority import serial
from blindsum_server.registry import Credential, DeniedError, Registry
from blindsum_server.sessions import VersionError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
MEMBERS = ("site", "analyst", "viewer")


class UnknownCallerError(BlindsumError):
    """The certificate is not, or is no longer, one that the coordinator honours."""


_CODES = (
    (UnknownCallerError, grpc.StatusCode.UNAUTHENTICATED),
    (DeniedError, grpc.StatusCode.PERMISSION_DENIED),
    (VersionError, grpc.StatusCode.FAILED_PRECONDITION),
    (InputError | ProtocolError, grpc.StatusCode.INVALID_ARGUMENT),
    (BlindsumError, grpc.StatusCode.ABORTED),
)


class Access:
    def __init__(self, registry: Registry, log: Log) -> None:
        self._registry = registry
        self._log = log

    @contextlib.asynccontextmanager
    async def call(self, context: Context, roles: Collection[str]) -> AsyncIterator[Credential]:
        """Admit these roles ("invite" is one), and turn errors into statuses without tracebacks."""
        try:
            yield self._caller(context, roles)
        except BlindsumError as error:
            code = next(code for kind, code in _CODES if isinstance(error, kind))
            await context.abort(code, str(error)[:1500])
        except Exception:
            self._log.exception("a call met an unexpected error")
            await context.abort(grpc.StatusCode.INTERNAL, "The coordinator failed; see its log.")

    def _caller(self, context: Context, roles: Collection[str]) -> Credential:
        certificate = x509.load_pem_x509_certificate(
            next(iter(context.auth_context()["x509_pem_cert"]))
        )
        caller = self._registry.credential(serial(certificate))
        if caller is None:
            raise UnknownCallerError(
                "This certificate has expired or was withdrawn. Ask for a new invite."
            )
        if caller.is_invite and "invite" not in roles:
            raise DeniedError("An invite can only enrol. Run `blindsum client join` first.")
        if not caller.is_invite and caller.role not in roles:
            raise DeniedError(
                f"{caller.name} has the role {caller.role}, and this needs {' or '.join(roles)}."
            )
        return caller
