"""The one connection that a member makes: to its coordinator, over mutual TLS."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import grpc

from blindsum_client.connection.route import BrokenRouteError, Route
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.transport.network import CHANNEL_OPTIONS, NOT_YET
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceStub

CALL_SECONDS = 30
UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class UnreachableError(BlindsumError):
    """The coordinator did not answer. It may later."""


def is_not_yet(error: grpc.RpcError) -> bool:
    """Whether the coordinator itself asks for the call to be repeated, and has said why."""
    entries: list[object] = [*(error.trailing_metadata() or ())]
    return NOT_YET in entries


@dataclass(frozen=True)
class Dialler:
    """Opens gRPC channels to the coordinator with a member's credentials."""

    route: Route
    authority: str
    certificate: str
    key: bytes = field(repr=False)

    @classmethod
    def of(cls, folder: MemberFolder) -> Self:
        member, key = folder.credentials()
        return cls(
            Route.to(member.address, member.proxy), member.authority, member.certificate, key
        )

    @contextlib.contextmanager
    def calls(self) -> Iterator[CoordinatorServiceStub]:
        """Yield a stub for blocking calls, and turn their failures into errors for the user."""
        with grpc.secure_channel(self._target, self._credentials, self._options) as channel:
            try:
                yield CoordinatorServiceStub(channel)
            except grpc.RpcError as error:
                raise self.explain(error) from None

    def aio_channel(self) -> grpc.aio.Channel:
        return grpc.aio.secure_channel(self._target, self._credentials, self._options)

    def explain(self, error: grpc.RpcError) -> BlindsumError:
        """Turn a failed call into an error that tells the user what to do.

        If the coordinator was unreachable, this blocks for some seconds while it looks for the
        cause.
        """
        code, details = error.code(), error.details() or ""
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND):
            return InputError(details)
        if is_not_yet(error):
            return UnreachableError(details)
        if code in UNREACHABLE:
            try:
                self.route.check(self.authority, self.certificate)
            except BrokenRouteError as broken:
                cause = str(broken)
            else:
                cause = f"It answers, but the call failed: {details}. Try again."
            return UnreachableError(
                f"Cannot reach the coordinator at {self.route.address}. {cause}"
            )
        return BlindsumError(details)

    @property
    def _credentials(self) -> grpc.ChannelCredentials:
        authority, certificate = self.authority.encode(), self.certificate.encode()
        return grpc.ssl_channel_credentials(authority, self.key, certificate)

    @property
    def _target(self) -> str:
        # Spelled out, so that a host named like another scheme is still a host.
        return f"dns:///{self.route.address}"

    @property
    def _options(self) -> list[tuple[str, int | str]]:
        # By itself gRPC ignores HTTPS_PROXY in capitals, and sends even loopback to a proxy.
        proxy = self.route.proxy
        proxy_option = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
        return [*CHANNEL_OPTIONS, proxy_option]
