"""A site's daemon: it connects to the coordinator, and reconnects until it is stopped."""

import asyncio
import random

import grpc
from cryptography import x509

from blindsum_client.connection.channel import Dialler, is_not_yet
from blindsum_client.connection.joining import renew_if_due
from blindsum_client.connection.revocations import keep_revocations
from blindsum_client.daemon.site import Site
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.rules import load_policy
from blindsum_client.worker.device_trial import try_device
from blindsum_client.worker.process import ProcessWorker
from blindsum_common.errors import BlindsumError, ProtocolError, StorageError
from blindsum_common.membership.identity import CLOCK_SLACK, seconds_to_renewal
from blindsum_common.runtime.allocator import fix_malloc_thresholds
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.signals import stop_on_signals
from blindsum_common.storage.files import exclusive
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceStub

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_GOODBYE_SECONDS = 1.0
# With these codes the coordinator refuses the site, and will until an administrator acts.
_REFUSED = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
)
_LONGEST_RENEWAL_PAUSE = 3600.0


async def run_daemon(folder: MemberFolder, log: Log) -> None:
    """Run a site until Ctrl-C or SIGTERM. Only one daemon at a time can use a folder."""
    fix_malloc_thresholds()
    policy = load_policy(folder.require_site().policy)
    if policy.device != "auto":  # Each job that needs torch makes the automatic choice.
        log.info(f"device: {try_device(policy.device).text}")
    with exclusive(folder.path, "daemon"), stop_on_signals() as stop:
        site = Site(folder, ProcessWorker, log)
        dialling = asyncio.create_task(Connection(folder, site, log, stop).keep())
        dialling.add_done_callback(lambda _: stop.set())
        try:
            await stop.wait()
            site.say_goodbye()
            await asyncio.wait([dialling], timeout=_GOODBYE_SECONDS)
            if dialling.done():
                dialling.result()
            log.info("stopped")
        finally:
            dialling.cancel()
            await asyncio.wait([dialling])
            await site.close()


class Connection:
    """Keeps a site connected to the coordinator, and renews its certificate when that is due."""

    def __init__(self, folder: MemberFolder, site: Site, log: Log, stop: asyncio.Event) -> None:
        self._folder = folder
        self._site = site
        self._log = log
        self._stop = stop
        self._pause = _FIRST_PAUSE
        self._last_problem = ""

    async def keep(self) -> None:
        """Reconnect with exponential back-off until `stop` is set. A repeated fault logs once."""
        while True:
            problem = await self._dial()
            if self._stop.is_set():
                return
            if problem:
                if problem != self._last_problem:
                    self._log.warning(f"{problem} The daemon keeps trying.")
                self._last_problem = problem
                await asyncio.sleep(self._pause * random.uniform(0.5, 1))
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _dial(self) -> str:
        """Serve one stream, and return why it ended: "" if that was to use a new certificate."""
        dialler = Dialler.of(self._folder)
        self._online = asyncio.Event()
        try:
            async with dialler.aio_channel() as channel:
                stub = CoordinatorServiceStub(channel)
                keeping = asyncio.create_task(keep_revocations(stub, self._folder, self._log))
                talking = asyncio.create_task(self._site.converse(stub.Connect, self._connected))
                renewing = asyncio.create_task(self._until_renewed(dialler))
                try:
                    tasks = talking, renewing
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    talking.cancel()
                    renewing.cancel()
                    keeping.cancel()
                    await asyncio.wait([*tasks, keeping])
                if talking in done and talking.cancelled():  # As gRPC does if it cannot send.
                    return "The connection to the coordinator is down."
                for task in done:
                    task.result()
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSED:
                self._pause = _LONGEST_PAUSE
            elif not (self._last_problem or is_not_yet(error)):
                # Most breaks mend at once, so the slow diagnosis waits for a second failure.
                return "The connection to the coordinator is down."
            return str(await asyncio.to_thread(dialler.explain, error))
        except ProtocolError as error:
            return f"The coordinator broke the protocol: {error}."
        except StorageError as error:
            return str(error)
        return "" if renewing in done else "The coordinator closed the connection."

    async def _until_renewed(self, dialler: Dialler) -> None:
        """Renew the certificate when it is due, and return once the folder has a new one.

        A command that is run on the same folder may renew it first.
        """
        certificate = x509.load_pem_x509_certificate(dialler.certificate.encode())
        await self._online.wait()
        while (wait := seconds_to_renewal(certificate)) > 0:
            # Sleep in steps, since the wall clock can jump ahead, as after a suspend.
            await asyncio.sleep(min(wait, _LONGEST_RENEWAL_PAUSE))
        while self._folder.membership.parsed_certificate == certificate:
            try:
                await asyncio.to_thread(renew_if_due, self._folder)
            except BlindsumError as error:
                expires = certificate.not_valid_after_utc
                self._log.warning(f"cannot renew the certificate, valid to {expires:%F}: {error}")
                life = (expires - certificate.not_valid_before_utc - CLOCK_SLACK).total_seconds()
                await asyncio.sleep(min(life / 20, _LONGEST_RENEWAL_PAUSE))
        self._log.info("renewed the certificate")

    def _connected(self) -> None:
        member = self._folder.membership
        self._log.info(f"connected to {member.address} as {member.name}")
        self._pause = _FIRST_PAUSE
        self._last_problem = ""
        self._online.set()
