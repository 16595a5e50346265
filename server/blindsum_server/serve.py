"""Running the coordinator on its one port, with mutual TLS, until it is told to stop."""

import datetime

import grpc

from blindsum.errors import BlindsumError
from blindsum.files import exclusive
from blindsum.identity import private_pem
from blindsum.log import Log
from blindsum.network import SERVER_OPTIONS
from blindsum.signals import stop_on_signals
from blindsum.v1.coordinator_pb2_grpc import add_CoordinatorServiceServicer_to_server
from blindsum_server.authority import new_key, pem
from blindsum_server.coordinator import Coordinator
from blindsum_server.folder import ServerFolder
from blindsum_server.service import Service

_CERTIFICATE_LIFE = datetime.timedelta(days=365)


async def serve(folder: ServerFolder, log: Log) -> None:
    settings = folder.settings
    with exclusive(folder.path, "coordinator"), stop_on_signals() as stop:
        coordinator = Coordinator(folder, log)
        server = grpc.aio.server(options=SERVER_OPTIONS)
        add_CoordinatorServiceServicer_to_server(Service(coordinator, log), server)
        try:
            server.add_secure_port(settings.bind, _credentials(folder))
        except RuntimeError:
            raise BlindsumError(
                f"Cannot listen on {settings.bind}. Stop what is using that port, or change "
                f"`bind` in {folder.settings_file}."
            ) from None
        await server.start()
        try:
            log.info(f"listening on {settings.bind} as {settings.address}")
            coordinator.start()
            await stop.wait()
        finally:
            await coordinator.close()
            await server.stop(0.5)
            log.info("stopped")


def _credentials(folder: ServerFolder) -> grpc.ServerCredentials:
    """The coordinator's own key is made at each start, and never stored."""
    authority, key = folder.authority, new_key()
    certificate = authority.for_server(folder.settings.hosts, key.public_key(), _CERTIFICATE_LIFE)
    return grpc.ssl_server_credentials(
        [(private_pem(key), pem(certificate))], pem(authority.certificate), require_client_auth=True
    )
