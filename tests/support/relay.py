"""A TCP relay on loopback that can be slow, forgetful or broken, or act as an HTTP proxy."""

import asyncio
import contextlib
import threading
import time


class Relay:
    """Carries connections to one port on this machine.

    `delay` is added each way, `bits_per_second` holds for each direction of a connection, and one
    that is silent for `idle` seconds is swallowed without a word. With `proxy`, a connection must
    start with CONNECT, whatever it names, and with that header line unless it is empty.
    """

    def __init__(self, target, *, delay=0.0, bits_per_second=None, idle=None, proxy=None):
        self.target, self.delay, self.rate, self.idle = target, delay, bits_per_second, idle
        self.proxy, self.requests = proxy, []
        self.swallowed = self.bytes_up = self.bytes_down = 0
        self.cut_after = None  # Break every connection once, when this much has gone up.
        self.cut_after_down = None  # Likewise, when this much has come down.
        self.on_cut = lambda: None  # Called at either of those.
        self._writers, self._loop = set(), asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._carry, "127.0.0.1", 0)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        self._loop.call_soon_threadsafe(self._abort)

    def _abort(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _close(self):
        self._server.close()
        self._abort()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    async def _carry(self, reader, writer):
        ends, last = {writer}, [time.monotonic()]
        self._writers |= ends
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            if self.proxy is None or await self._admit(reader, writer):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                ends.add(far_writer)
                self._writers |= ends
                await asyncio.gather(
                    self._pump(reader, far_writer, last, True),
                    self._pump(far_reader, writer, last, False),
                )
        self._writers -= ends
        for end in ends:
            end.close()

    async def _admit(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.requests.append(head.splitlines()[0])
        allowed = head.startswith("CONNECT ") and self.proxy in head
        writer.write(b"HTTP/1.1 %s\r\n\r\n" % (b"200 OK" if allowed else b"407 Who are you"))
        return allowed

    async def _pump(self, reader, writer, last, upward):
        queue = asyncio.Queue(8 if self.rate else 1024)

        async def deliver():
            while (item := await queue.get()) is not None:
                await asyncio.sleep(item[0] - time.monotonic())
                with contextlib.suppress(OSError):
                    if not writer.is_closing():
                        writer.write(item[1])
                        await writer.drain()
            writer.close()

        delivering, free_at = asyncio.create_task(deliver()), 0.0
        with contextlib.suppress(OSError):
            while data := await reader.read(2**14 if self.rate else 2**18):
                now = time.monotonic()
                if self.idle and now - last[0] > self.idle:
                    self.swallowed += 1
                    continue
                last[0] = now
                free_at = max(free_at, now) + (8 * len(data) / self.rate if self.rate else 0)
                await queue.put((free_at + self.delay, data))
                self.bytes_up += len(data) * upward
                self.bytes_down += len(data) * (not upward)
                if self.cut_after is not None and self.bytes_up >= self.cut_after:
                    self.cut_after = None
                    self._abort()
                    self.on_cut()
                if self.cut_after_down is not None and self.bytes_down >= self.cut_after_down:
                    self.cut_after_down = None
                    self._abort()
                    self.on_cut()
        await queue.put(None)
        await delivering
