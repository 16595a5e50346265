"""One end of a session: frames arrive once and in order, however often the stream breaks."""

import asyncio
import copy
import functools
import itertools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from typing import Generic, TypeVar

from blindsum_common.errors import ProtocolError
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse

WINDOW_BYTES = 4 * 1024 * 1024
_ACKNOWLEDGE_BYTES = WINDOW_BYTES // 4
_SHARED_BYTES, _LEAST_WINDOW_BYTES = 4 * WINDOW_BYTES, _ACKNOWLEDGE_BYTES + 64 * 1024
_PACKED_BYTES = 64 * 1024
_MAX_BACKLOG_BYTES = 64 * WINDOW_BYTES

Frame = TypeVar("Frame", ConnectRequest, ConnectResponse)


async def unpack(messages: AsyncIterable[Frame]) -> AsyncIterator[Frame]:
    """Yield the frames in a stream of messages, each of which may have several packed in it."""
    message: Frame
    async for message in messages:
        frames: list[Frame] = [message, *message.following]
        message.ClearField("following")
        for frame in frames:
            yield frame


class Link(Generic[Frame]):
    """Keeps each outgoing frame until the peer acknowledges it, so a new stream can resend it.

    Frames carry no numbers, so a new stream must begin in this order: call `new_stream`, and stop
    passing the old stream's frames to `accept`; tell the peer `received`; `acknowledge` the peer's
    count; then write `frames`.
    """

    def __init__(self, frame_type: type[Frame]) -> None:
        self.received = 0
        self.closed = False
        self._frame_type: type[Frame] = frame_type
        self._unacknowledged: deque[tuple[Callable[[], Frame], int]] = deque()
        self._backlog_bytes = 0
        self._acknowledged = 0
        self._bytes_to_acknowledge = 0
        self._stream = 0
        self._wake_writer = asyncio.Event()
        self._room = asyncio.Event()

    def post(self, frame: Frame) -> int:
        """Queue a frame at once, and return its size. A closed link discards it."""
        if frame.WhichOneof("body") is None:
            raise ValueError("the peer would not count a frame without a body")
        # Copied when it is written, since it may be posted to many links, each with its own count.
        self.post_later(functools.partial(copy.deepcopy, frame), size := frame.ByteSize())
        return size

    def post_later(self, make: Callable[[], Frame], size: int) -> None:
        """Queue a frame that is built only when it is written, so that no link copies a model."""
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self.close()
        if not self.closed:
            self._unacknowledged.append((make, size))
            self._backlog_bytes += size
            self._wake_writer.set()

    async def room(self, senders: int = 1) -> None:
        """Wait until the unacknowledged frames fit the window. Bulk senders call this per chunk.

        Many `senders` to one peer each take a smaller window, since it must buffer them all.
        """
        window = min(max(_SHARED_BYTES // senders, _LEAST_WINDOW_BYTES), WINDOW_BYTES)
        while self._backlog_bytes >= window:
            self._room.clear()
            await self._room.wait()

    def acknowledge(self, count: int) -> None:
        """Record that the peer has received `count` of our frames in all, and drop those."""
        if self.closed:
            return
        if count > self._acknowledged + len(self._unacknowledged):
            raise ProtocolError("acknowledged frames that were never sent")
        while self._acknowledged < count:
            self._backlog_bytes -= self._unacknowledged.popleft()[1]
            self._acknowledged += 1
            self._room.set()

    def accept(self, frame: ConnectRequest | ConnectResponse) -> int:
        """Count an incoming frame, and return its size: zero if it was only an acknowledgement."""
        self.acknowledge(frame.received)
        if frame.WhichOneof("body") is None:
            return 0
        self.received += 1
        self._bytes_to_acknowledge += (size := frame.ByteSize())
        if self._bytes_to_acknowledge >= _ACKNOWLEDGE_BYTES:
            self._wake_writer.set()
        return size

    def new_stream(self) -> int:
        """End the current stream, and return the number of the next."""
        self._stream += 1
        self._wake_writer.set()
        return self._stream

    def is_current(self, stream: int) -> bool:
        return stream == self._stream and not self.closed

    async def frames(self, stream: int) -> AsyncGenerator[Frame, None]:
        """Yield what to write to a stream: each frame not yet acknowledged, then new ones.

        Small frames that are waiting together go as one message, which the peer must `unpack`.
        """
        sent = self._acknowledged
        while self.is_current(stream):
            sent = max(sent, self._acknowledged)
            frame = None
            size = 0
            for make, more in itertools.islice(
                self._unacknowledged, sent - self._acknowledged, None
            ):
                size += more
                if frame is None:
                    frame = make()
                elif size <= _PACKED_BYTES:
                    frame.following.append(make())
                else:
                    break
                sent += 1
            if frame is None and self._bytes_to_acknowledge < _ACKNOWLEDGE_BYTES:
                self._wake_writer.clear()
                await self._wake_writer.wait()
                continue
            frame = self._frame_type() if frame is None else frame
            frame.received = self.received
            self._bytes_to_acknowledge = 0
            yield frame

    def close(self) -> None:
        self.closed = True
        self._unacknowledged.clear()
        self._backlog_bytes = 0
        self._wake_writer.set()
        self._room.set()
