"""gRPC's own services, health and reflection, behind the same check as every other call."""

import datetime
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.membership.identity import new_tls_key, private_pem
from blindsum_common.v1 import coordinator_pb2
from blindsum_server.api.access import MEMBERS, PROBE, Access, Context
from blindsum_server.authority import pem
from blindsum_server.folder import ServerFolder

_COORDINATOR = coordinator_pb2.DESCRIPTOR.services_by_name["CoordinatorService"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_PROBE_SECONDS = 5


def add_standard_services(server: grpc.aio.Server, access: Access) -> None:
    reflector: Any = reflection.ReflectionServicer([_COORDINATOR, _HEALTH, reflection.SERVICE_NAME])

    class Health(health_pb2_grpc.HealthServicer):
        async def Check(self, request: Any, context: Context) -> Any:
            async with access.health_call(context):
                known = request.service in ("", _COORDINATOR)
            if not known:
                await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
            return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

        async def Watch(self, request: Any, context: Context) -> None:
            async with access.health_call(context):
                pass
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Use Check.")

        List = Watch

    class Reflection(reflection_pb2_grpc.ServerReflectionServicer):
        async def ServerReflectionInfo(
            self, requests: AsyncIterator[Any], context: Context
        ) -> None:
            async with access.call(context, MEMBERS):
                async for request in requests:
                    for response in reflector.ServerReflectionInfo([request], None):
                        await context.write(response)

    health_pb2_grpc.add_HealthServicer_to_server(Health(), server)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(Reflection(), server)  # type: ignore[no-untyped-call]


def probe(folder: ServerFolder) -> None:
    """Raise BlindsumError unless this folder's coordinator answers a local health check."""
    settings, authority = folder.settings, folder.authority
    key = new_tls_key()
    host, _, port = settings.bind.rpartition(":")
    if not port.isdecimal():
        raise InputError(f"`bind` in {folder.settings_file} should end in a port, as in [::]:8443.")
    target = f"{'localhost' if host in ('[::]', '0.0.0.0') else host}:{port}"
    certificate = authority.for_client(PROBE, key.public_key(), datetime.timedelta(minutes=1))
    credentials = grpc.ssl_channel_credentials(
        pem(authority.certificate), private_pem(key), pem(certificate)
    )
    options = [("grpc.ssl_target_name_override", settings.hosts[0]), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"dns:///{target}", credentials, options) as channel:
        try:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            stub.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except grpc.RpcError as error:
            raise BlindsumError(
                f"Nothing serves on {target}: the coordinator is stopped, or is a standby. "
                f"The cause: {error.details()}"
            ) from None
