"""Two links, joined by streams that lose whatever is in flight when they break."""

import asyncio
import random
from collections import deque

import pytest

from blindsum_common.errors import ProtocolError
from blindsum_common.transport import link as link_module
from blindsum_common.transport.link import WINDOW_BYTES, Link, unpack
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse, InputChunk
from blindsum_common.v1.sum_pb2 import Contribution, UploadChunk


def up(number, size=0):
    contribution = Contribution(upload=UploadChunk(data=bytes(size)))
    return ConnectRequest(job_id=str(number), contribution=contribution)


def down(number, size=0):
    return ConnectResponse(job_id=str(number), input=InputChunk(data=bytes(size)))


class Direction:
    """From one link to the other. `step` moves what the test lets through."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.arrived = []
        self.writers = []

    def connect(self):
        self.wire = deque()
        stream = self.sender.new_stream()
        self.sender.acknowledge(self.receiver.received)
        self.writers.append(asyncio.create_task(self._write(stream, self.wire)))

    async def _write(self, stream, wire):
        async for frame in unpack(self.sender.frames(stream)):
            wire.append(type(frame).FromString(frame.SerializeToString()))
            await asyncio.sleep(0)

    def step(self):
        if self.wire and self.receiver.accept(frame := self.wire.popleft()):
            self.arrived.append(int(frame.job_id))


async def send(link, make, sizes, posted):
    for number, size in enumerate(sizes):
        await link.room()
        link.post(make(number, size))
        posted.append(number)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(12))
def test_frames_arrive_once_and_in_order_however_streams_break(seed):
    async def scenario():
        chance = random.Random(seed)
        site, coordinator = Link(ConnectRequest), Link(ConnectResponse)
        both = [Direction(site, coordinator), Direction(coordinator, site)]
        # With nothing going down, only bare acknowledgements can make room.
        counts = [150, 150 * (seed % 2)]
        senders = [
            asyncio.create_task(
                send(way.sender, make, chance.choices([0, 100, CHUNK_BYTES], k=count), [])
            )
            for way, make, count in zip(both, [up, down], counts, strict=True)
        ]
        for tick in range(3000):
            if tick == 0 or (tick < 1500 and chance.random() < seed % 3 / 20):
                for way in both:
                    way.connect()
            chance.choice(both).step()
            if chance.random() < 0.7:
                await asyncio.sleep(0)
        assert [way.arrived for way in both] == [list(range(count)) for count in counts]
        assert all(writer.done() for way in both for writer in way.writers[:-1])
        site.close()
        coordinator.close()
        await asyncio.wait_for(asyncio.gather(*senders, *both[0].writers, *both[1].writers), 5)

    asyncio.run(scenario())


def test_a_bulk_sender_waits_at_the_window_until_acknowledged_or_closed():
    async def scenario():
        link, posted = Link(ConnectRequest), []
        sender = asyncio.create_task(send(link, up, [CHUNK_BYTES] * 100, posted))
        await settle()
        assert len(posted) == WINDOW_BYTES // CHUNK_BYTES
        link.acknowledge(3)
        await settle()
        assert len(posted) == WINDOW_BYTES // CHUNK_BYTES + 3
        link.close()
        await settle()
        assert sender.done()

    asyncio.run(scenario())


def test_a_peer_that_never_acknowledges_is_cut_off(monkeypatch):
    monkeypatch.setattr(link_module, "_MAX_BACKLOG_BYTES", 1000)
    link = Link(ConnectResponse)
    link.post(down(0, 1000))
    assert not link.closed
    link.post(down(1))
    assert link.closed


def test_frames_that_were_never_sent_cannot_be_acknowledged():
    link = Link(ConnectResponse)
    link.post(down(0))
    with pytest.raises(ProtocolError, match="never sent"):
        link.accept(ConnectRequest(received=2))


def test_a_frame_that_the_peer_would_not_count_cannot_be_posted():
    with pytest.raises(ValueError, match="without a body"):
        Link(ConnectRequest).post(ConnectRequest(job_id="job"))


def test_one_frame_posted_to_two_links_carries_each_links_own_count():
    async def scenario():
        links, frame = [Link(ConnectResponse), Link(ConnectResponse)], down(0)
        links[1].accept(up(0))
        for link in links:
            link.post(frame)
        return [await anext(link.frames(link.new_stream())) for link in links]

    assert [frame.received for frame in asyncio.run(scenario())] == [0, 1]
