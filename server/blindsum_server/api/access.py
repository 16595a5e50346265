"""Who is calling, and whether they may. Every call starts here, and is cut if that changes."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection
from typing import Any, TypeAlias

import grpc
from cryptography import x509

from blindsum_common.errors import BlindsumError, InputError, ProtocolError, StorageError
from blindsum_common.runtime.log import Log
from blindsum_server.authority import serial
from blindsum_server.membership.registry import Credential, DeniedError, Registry
from blindsum_server.membership.sessions import VersionError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
MEMBERS = ("site", "analyst", "viewer")
# The subject of the brief certificate that `server probe` makes. No member's name has a colon.
PROBE = "probe: health"
MAX_CALLS_AT_ONCE = 64
MAX_CERTIFICATES_A_MINUTE = 30


class UnknownCallerError(BlindsumError):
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
    (VersionError, grpc.StatusCode.FAILED_PRECONDITION),
    (LimitError | StorageError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InputError | ProtocolError, grpc.StatusCode.INVALID_ARGUMENT),
    (BlindsumError, grpc.StatusCode.ABORTED),
)


class Access:
    def __init__(self, registry: Registry, log: Log) -> None:
        self._registry = registry
        self._log = log
        self._live: dict[asyncio.Timeout, Credential] = {}
        self._issued: defaultdict[str, deque[float]] = defaultdict(deque)

    @contextlib.asynccontextmanager
    async def call(self, context: Context, roles: Collection[str]) -> AsyncIterator[Credential]:
        """Admit these roles ("invite" is one), and turn errors into statuses without tracebacks.

        A handler must write its stream from inside, and not yield: cutting it cancels its task.
        """
        cut = asyncio.timeout(None)
        try:
            caller = self._caller(context, roles)
            async with cut:
                self._live[cut] = caller
                yield caller
        except Exception as raised:
            error = UnknownCallerError() if cut.expired() else raised
            if isinstance(error, BlindsumError):
                code = next(code for kind, code in _CODES if isinstance(error, kind))
                await context.abort(code, str(error)[:1500])
            if not isinstance(error, grpc.aio.BaseError):  # Otherwise the caller has gone.
                self._log.exception("a call met an unexpected error")
            await context.abort(grpc.StatusCode.INTERNAL, "The coordinator failed; see its log.")
        finally:
            self._live.pop(cut, None)

    @contextlib.asynccontextmanager
    async def health_call(self, context: Context) -> AsyncIterator[None]:
        certificate = _certificate(context)
        fresh = certificate.not_valid_after_utc.timestamp() > time.time()
        if fresh and certificate.subject.rfc4514_string() == f"CN={PROBE}":
            yield
        else:
            async with self.call(context, MEMBERS):
                yield

    def review(self) -> set[str]:
        """Cut the calls whose certificates are no longer valid, and say whose they were."""
        valid = self._registry.valid({caller.serial for caller in self._live.values()})
        ended = [cut for cut, caller in self._live.items() if caller.serial not in valid]
        for cut in ended:
            cut.reschedule(0)
        return {self._live.pop(cut).name for cut in ended}

    def count_issue(self, caller: Credential) -> None:
        """Before each attempt to enrol or renew."""
        times, now = self._issued[caller.name], time.monotonic()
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
        if sum(other.name == caller.name for other in self._live.values()) >= MAX_CALLS_AT_ONCE:
            raise LimitError(
                f"{caller.name} is at the limit of {MAX_CALLS_AT_ONCE} calls at once. End some."
            )
        return caller


def _certificate(context: Context) -> x509.Certificate:
    return x509.load_pem_x509_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
