"""Running the coordinator on its one port, with mutual TLS, until it is told to stop."""

import asyncio
import contextlib
import itertools
import math
from typing import Any

import grpc

from blindsum_common.errors import BlindsumError, StorageError
from blindsum_common.membership.identity import new_tls_key, private_pem, seconds_to_renewal
from blindsum_common.runtime.allocator import fix_malloc_thresholds
from blindsum_common.runtime.descriptors import allow_many_open_files
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.signals import stop_on_signals, wait_for_event
from blindsum_common.storage.files import exclusive
from blindsum_common.transport.network import SERVER_OPTIONS
from blindsum_common.v1.coordinator_pb2_grpc import add_CoordinatorServiceServicer_to_server
from blindsum_server.api.access import Access
from blindsum_server.api.revocation_exchange import RevocationExchange
from blindsum_server.api.service import Service
from blindsum_server.api.standard_services import add_standard_services
from blindsum_server.authority import pem
from blindsum_server.coordinator import Coordinator
from blindsum_server.folder import ServerFolder
from blindsum_server.storage.postgres import LockHeldError

# How soon a revocation reaches live streams, and a standby tries for the lock.
_REVIEW_SECONDS = 0.5
_GRACE_SECONDS = 0.5


async def serve(folder: ServerFolder, log: Log, memory_gb: float = math.inf) -> None:
    """Run the coordinator until Ctrl-C or SIGTERM.

    While the database is unavailable, or another coordinator holds its lock, this one stands by.
    """
    fix_malloc_thresholds()
    allow_many_open_files()
    shared = folder.settings.database is not None
    alone = contextlib.nullcontext() if shared else exclusive(folder.path, "coordinator")
    with alone, stop_on_signals() as stop:
        last_problem = ""
        while not stop.is_set():
            try:
                coordinator = Coordinator(folder, log, memory_gb)
                last_problem = ""
                await _lead(coordinator, log, stop)
            except StorageError as error:
                if str(error) != last_problem:
                    say = log.info if isinstance(error, LockHeldError) else log.error
                    last_problem = str(error)
                    say(f"standing by: {last_problem}")
                await wait_for_event(stop, _REVIEW_SECONDS)
        log.info("stopped")


async def _lead(coordinator: Coordinator, log: Log, stop: asyncio.Event) -> None:
    """Serve as the active coordinator until `stop` is set.

    Raises StorageError on losing the database. The caller then reads all state from it afresh.
    """
    folder = coordinator.folder
    server = grpc.aio.server(options=SERVER_OPTIONS)
    stack = contextlib.ExitStack()
    try:
        revocations = RevocationExchange(coordinator.registry, folder.path, log)
        access = Access(coordinator.registry, revocations, log)
        service = Service(coordinator, access, revocations, log)
        if folder.settings.metrics:
            stack.enter_context(coordinator.metrics.served(folder.settings.metrics))
        add_CoordinatorServiceServicer_to_server(service, server)
        add_standard_services(server, access)
        try:
            server.add_secure_port(
                folder.settings.bind, _ServerCertificate(folder, log).credentials()
            )
        except RuntimeError:
            raise BlindsumError(
                f"Cannot listen on {folder.settings.bind}. Stop what is using that port, or "
                f"change `bind` in {folder.settings_file}."
            ) from None
        await server.start()
        log.info(f"listening on {folder.settings.bind} as {folder.settings.address}")
        coordinator.start()
        turns = itertools.cycle(range(10))
        while not await wait_for_event(stop, _REVIEW_SECONDS):
            if next(turns) == 0:
                coordinator.review()
                service.expire_transfers()
            revocations.review()
            for name in access.review():
                log.warning(f"cut off {name}, whose certificate is no longer valid", member=name)
                coordinator.expel_if_revoked(name)
        revocations.review()  # Sites still hear of a revocation made just before the stop.
    finally:
        stopping = asyncio.create_task(server.stop(_GRACE_SECONDS))  # It takes no new calls.
        await coordinator.close()
        await stopping
        stack.close()
        await asyncio.sleep(0.05)  # gRPC prints a traceback for a cut call that has not unwound.


class _ServerCertificate:
    """The coordinator's TLS certificate, which is reissued at a handshake when it is due.

    Its key is made at each start and each renewal, and is never stored.
    """

    def __init__(self, folder: ServerFolder, log: Log) -> None:
        self._folder = folder
        self._log = log

    def credentials(self) -> grpc.ServerCredentials:
        fetcher: Any = self._before_handshake  # The stubs forget that None means no change.
        return grpc.dynamic_ssl_server_credentials(
            self._issue(), fetcher, require_client_authentication=True
        )

    def _before_handshake(self) -> grpc.ServerCertificateConfiguration | None:
        if seconds_to_renewal(self._current) > 0:
            return None
        self._log.info("renewed the coordinator's certificate")
        return self._issue()

    def _issue(self) -> grpc.ServerCertificateConfiguration:
        authority, settings = self._folder.authority, self._folder.settings
        key = new_tls_key()
        life = settings.certificate_life
        self._current = authority.for_server(settings.hosts, key.public_key(), life)
        pair = private_pem(key), pem(self._current)
        return grpc.ssl_server_certificate_configuration([pair], pem(authority.certificate))
