"""Authenticating and authorising each call. A call is cut off if its certificate lapses."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection
from typing import Any, TypeAlias

import grpc
from cryptography import x509

from blindsum_common.errors import (
    BlindsumError,
    InputError,
    NotYetError,
    ProtocolError,
    StorageError,
)
from blindsum_common.runtime.log import Log
from blindsum_common.transport.network import NOT_YET
from blindsum_server.api.revocation_exchange import RevocationExchange
from blindsum_server.authority import serial
from blindsum_server.membership.registry import Credential, DeniedError, Registry
from blindsum_server.membership.sessions import DuplicateSiteError, VersionError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
MEMBERS = ("site", "analyst", "viewer")
# The subject of the brief certificate that `server probe` makes. No member's name has a colon.
PROBE = "probe: health"
MAX_CALLS_AT_ONCE = 64
MAX_CERTIFICATES_A_MINUTE = 30


class UnknownCallerError(BlindsumError):
    """The caller's certificate is not, or is no longer, one that the registry accepts."""

    def __init__(self) -> None:
        super().__init__(
            "This certificate has expired or was revoked. Ask the coordinator's operator for a new "
            "invite, and run `blindsum client join` on the same folder."
        )


class LimitError(BlindsumError):
    """The caller asks too much at once, and may try again later."""


_CODES = (
    (UnknownCallerError, grpc.StatusCode.UNAUTHENTICATED),
    (DeniedError, grpc.StatusCode.PERMISSION_DENIED),
    (VersionError | DuplicateSiteError, grpc.StatusCode.FAILED_PRECONDITION),
    (LimitError | StorageError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InputError | ProtocolError, grpc.StatusCode.INVALID_ARGUMENT),
    (BlindsumError, grpc.StatusCode.ABORTED),
)


class Access:
    """Checks each caller's certificate, role and rate limits, and tracks the running calls."""

    def __init__(self, registry: Registry, revocations: RevocationExchange, log: Log) -> None:
        self._revocations = revocations
        self._registry = registry
        self._log = log
        self._running_calls: dict[asyncio.Timeout, Credential] = {}
        self._attempts: defaultdict[str, deque[float]] = defaultdict(deque)

    @contextlib.asynccontextmanager
    async def call(
        self, context: Context, roles: Collection[str], *, unconfirmed: bool = False
    ) -> AsyncIterator[Credential]:
        """Run a handler for a caller with one of these roles, and yield its credential.

        "invite" counts as a role. Errors become gRPC statuses, without tracebacks. A handler must
        write its stream from inside the block, and not yield: cutting the call off cancels its
        task. After a restore, only an `unconfirmed` call runs before the members are confirmed.
        """
        cut = asyncio.timeout(None)
        try:
            caller = self._caller(context, roles)
            async with cut:
                self._running_calls[cut] = caller
                if self._revocations.is_waiting and not unconfirmed:
                    await self._revocations.until_confirmed()
                    if self._registry.credential(caller.serial) is None:
                        raise UnknownCallerError
                yield caller
        except Exception as raised:
            error = UnknownCallerError() if cut.expired() else raised
            if isinstance(error, NotYetError):
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error)[:1500], (NOT_YET,))
            if isinstance(error, BlindsumError):
                code = next(code for kind, code in _CODES if isinstance(error, kind))
                await context.abort(code, str(error)[:1500])
            if not isinstance(error, grpc.aio.BaseError):  # Otherwise the caller has gone.
                self._log.exception("a call failed with an unexpected error in the coordinator")
            await context.abort(grpc.StatusCode.INTERNAL, "The coordinator failed; see its log.")
        finally:
            self._running_calls.pop(cut, None)

    @contextlib.asynccontextmanager
    async def health_call(self, context: Context) -> AsyncIterator[None]:
        """Admit a health check from any member, or from `server probe`."""
        certificate = _certificate(context)
        fresh = certificate.not_valid_after_utc.timestamp() > time.time()
        if fresh and certificate.subject.rfc4514_string() == f"CN={PROBE}":
            yield
        else:
            async with self.call(context, MEMBERS):
                yield

    def review(self) -> set[str]:
        """Cut off the calls whose certificates are no longer valid, and return their members."""
        valid = self._registry.valid({caller.serial for caller in self._running_calls.values()})
        ended = [cut for cut, caller in self._running_calls.items() if caller.serial not in valid]
        for cut in ended:
            cut.reschedule(0)
        return {self._running_calls.pop(cut).name for cut in ended}

    def count_issue(self, caller: Credential) -> None:
        """Count an attempt to enrol or renew, and raise LimitError if there are too many."""
        times = self._attempts[caller.name]
        now = time.monotonic()
        while times and times[0] < now - 60:
            times.popleft()
        if len(times) >= MAX_CERTIFICATES_A_MINUTE:
            raise LimitError(
                f"{caller.name} is at the limit of {MAX_CERTIFICATES_A_MINUTE} attempts a minute "
                "to enrol or renew. Wait a minute."
            )
        times.append(now)

    def _caller(self, context: Context, roles: Collection[str]) -> Credential:
        caller = self._registry.credential(serial(_certificate(context)))
        if caller is None:
            raise UnknownCallerError
        if caller.is_invite and "invite" not in roles:
            raise DeniedError("An invite can only enrol. Run `blindsum client join` first.")
        if not caller.is_invite and caller.role not in roles:
            raise DeniedError(
                f"{caller.name} has the role {caller.role}, and this needs {' or '.join(roles)}."
            )
        if (
            sum(other.name == caller.name for other in self._running_calls.values())
            >= MAX_CALLS_AT_ONCE
        ):
            raise LimitError(
                f"{caller.name} is at the limit of {MAX_CALLS_AT_ONCE} calls at once. End some."
            )
        return caller


def _certificate(context: Context) -> x509.Certificate:
    return x509.load_pem_x509_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
