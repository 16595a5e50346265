"""A site's stream to the coordinator, which delays messages and can break as a gRPC one does."""

import asyncio
import contextlib
from collections import deque

from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse


class Pipe:
    """One direction of a stream. Messages arrive in order, each after its own delay."""

    def __init__(self, world, kind):
        self.broken = False
        self._world = world
        self._kind = kind
        self._travelling = deque()
        self._arrived = asyncio.Queue()

    def send(self, message):
        """Send a serialised message, or an exception for the reader to raise."""
        if not self.broken:
            self._travelling.append(message)
            self._world.loop.outside(self._world.delay(), self._deliver)

    def fail(self):
        self._arrived.put_nowait(ConnectionError())

    async def __aiter__(self):
        while not isinstance(message := await self._arrived.get(), Exception):
            yield self._kind.FromString(message)
        raise message

    def _deliver(self):
        self._world.faults.tick()
        if not self.broken:
            self._arrived.put_nowait(self._travelling.popleft())


class Stream:
    """One call of `Connect`, between a site's process and the coordinator's."""

    def __init__(self, world, site, server):
        self.ends = site, server
        self._world = world
        self._up, self._down = Pipe(world, ConnectRequest), Pipe(world, ConnectResponse)
        self._serving = None

    async def exchange(self, outgoing):
        """Take a site's messages, and yield the coordinator's."""
        sending = asyncio.create_task(self._send(outgoing))
        self._serving = self.ends[1].spawn(self._serve())
        try:
            async for message in self._down:
                yield message
        finally:
            sending.cancel()
            self.cut()

    def cut(self):
        """Lose all that is on its way. Each end notices in its own time."""
        if not self._up.broken:
            self._up.broken = self._down.broken = True
            loop, server = self._world.loop, self.ends[1]
            loop.outside(self._world.time_to_notice(), self._down.fail)
            loop.outside(self._world.time_to_notice(), server.soon, self._serving.cancel)

    async def _send(self, outgoing):
        async for message in outgoing:
            self._world.checker.sent_up(self.ends[0], message)
            self._up.send(message.SerializeToString())

    async def _serve(self):
        site, coordinator = self.ends[0].name, self.ends[1].coordinator
        try:
            if site in {member.name for member in coordinator.registry.sites()}:
                messages = coordinator.sessions.converse(site, aiter(self._up))
                async with contextlib.aclosing(messages):
                    async for message in messages:
                        self._world.checker.sent_down(site, message)
                        self._down.send(message.SerializeToString())
        except ProtocolError:
            raise
        except BlindsumError:
            pass
        self._down.send(ConnectionError())
