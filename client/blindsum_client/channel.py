"""The one connection that a member makes: to its coordinator, over mutual TLS."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import grpc

from blindsum.errors import BlindsumError, InputError
from blindsum.network import CHANNEL_OPTIONS, is_loopback
from blindsum.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from blindsum_client.folder import MemberFolder

CALL_SECONDS = 30
UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class UnreachableError(BlindsumError):
    """The coordinator did not answer. It may later."""


@dataclass(frozen=True)
class Dialler:
    address: str
    credentials: grpc.ChannelCredentials

    @classmethod
    def with_pem(cls, address: str, authority: str, certificate: str, key: bytes) -> Self:
        return cls(
            address, grpc.ssl_channel_credentials(authority.encode(), key, certificate.encode())
        )

    @classmethod
    def of(cls, folder: MemberFolder) -> Self:
        member = folder.membership
        key = folder.tls_key.read_bytes()
        return cls.with_pem(member.address, member.authority, member.certificate, key)

    @contextlib.contextmanager
    def calls(self) -> Iterator[CoordinatorServiceStub]:
        """A stub for blocking calls, whose failures become errors for the user."""
        with grpc.secure_channel(self._target, self.credentials, self._options) as channel:
            try:
                yield CoordinatorServiceStub(channel)
            except grpc.RpcError as error:
                raise self.explain(error) from None

    def aio_channel(self) -> grpc.aio.Channel:
        return grpc.aio.secure_channel(self._target, self.credentials, self._options)

    def explain(self, error: grpc.RpcError) -> BlindsumError:
        code, details = error.code(), error.details() or ""
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND):
            return InputError(details)
        if code in UNREACHABLE:
            return UnreachableError(
                f"Cannot reach the coordinator at {self.address}. Check that it is running, that "
                f"the port is open, and that it is this federation's. The cause: {details}"
            )
        return BlindsumError(details)

    @property
    def _target(self) -> str:
        # Spelled out, so that a host named like another scheme is still a host.
        return f"dns:///{self.address}"

    @property
    def _options(self) -> list[tuple[str, int]]:
        # gRPC would send even a loopback address to the proxy that the environment names.
        direct = is_loopback(self.address.rpartition(":")[0])
        return [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not direct))]
