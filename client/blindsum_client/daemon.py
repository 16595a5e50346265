"""The daemon: dials the coordinator, and dials again for as long as it runs."""

import asyncio
import random

import grpc

from blindsum.errors import BlindsumError, ProtocolError
from blindsum.files import exclusive
from blindsum.log import Log
from blindsum.signals import stop_on_signals
from blindsum.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from blindsum_client.channel import Dialler
from blindsum_client.folder import MemberFolder
from blindsum_client.policy import load_policy
from blindsum_client.site import Site
from blindsum_client.worker.process import ProcessWorker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_GOODBYE_SECONDS = 1.0
# The coordinator has answered, and would say the same again.
_FINAL = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
)


async def run_daemon(folder: MemberFolder, log: Log) -> None:
    load_policy(folder.require_site().policy)
    with exclusive(folder.path, "daemon"), stop_on_signals() as stop:
        site = Site(folder, ProcessWorker, log)
        dialling = asyncio.create_task(_Connection(folder, site, log, stop).keep())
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


class _Connection:
    def __init__(self, folder: MemberFolder, site: Site, log: Log, stop: asyncio.Event) -> None:
        self._folder = folder
        self._site = site
        self._log = log
        self._stop = stop
        self._pause = _FIRST_PAUSE
        self._complained = False

    async def keep(self) -> None:
        while True:
            problem = await self._dial()
            if self._stop.is_set():
                return
            if not self._complained:
                self._log.warning(f"{problem} Trying again until it answers.")
                self._complained = True
            await asyncio.sleep(self._pause * random.uniform(0.5, 1))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _dial(self) -> str:
        dialler = Dialler.of(self._folder)
        try:
            async with dialler.aio_channel() as channel:
                await self._site.converse(CoordinatorServiceStub(channel).Connect, self._connected)
        except grpc.aio.AioRpcError as error:
            if error.code() in _FINAL:
                raise BlindsumError(error.details()) from None
            return f"{dialler.explain(error)}."
        except ProtocolError as error:
            return f"The coordinator broke the protocol: {error}."
        return "The coordinator closed the connection."

    def _connected(self) -> None:
        member = self._folder.membership
        self._log.info(f"connected to {member.address} as {member.name}")
        self._pause, self._complained = _FIRST_PAUSE, False
