"""The least that a round can cost in Python gRPC: TLS, streaming, adding, masks and noise.

It has no key agreement, worker, ledger or checkpoint, and is not secure.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np
import workload
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from randomgen import AESCounter
from workload import setting

STRIDE = 65536
GRID, NOISE = 2.0**-22, 0.001
ZEROS = bytes(4 * STRIDE)


def pem(name: str) -> bytes:
    return (workload.folder() / name).read_bytes()


class Stream:
    def __init__(self, round: int, one: int, other: int) -> None:
        key = np.array([round, min(one, other), max(one, other), 0], np.uint64).tobytes()
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
        self._scratch = bytearray(len(ZEROS) + 16)

    def next(self, count: int) -> Any:
        self._cipher.update_into(memoryview(ZEROS)[: 4 * count], self._scratch)
        return np.frombuffer(self._scratch, np.uint32, count)


async def serve(private: bool) -> None:
    sites, model = setting("sites"), workload.first_model()
    total, barrier = np.zeros(len(model), np.uint32), asyncio.Barrier(sites)
    pieces = [slice(start, start + STRIDE) for start in range(0, len(model), STRIDE)]

    def close(round: int) -> None:
        masks = [Stream(round, site, site) for site in range(sites)] * private
        for piece in pieces:
            for mask in masks:
                total[piece] -= mask.next(len(total[piece]))
            model[piece] += total[piece].view(np.int32) * np.float32(GRID / sites)
            total[piece] = 0
        workload.round_closed()

    async def talk(_: AsyncIterator[bytes], context: Any) -> None:
        for round in range(setting("rounds")):
            for piece in pieces:
                await context.write(model[piece].tobytes())
            for piece in pieces:
                data = await context.read()
                total[piece] += np.frombuffer(data, np.uint32)
            if closer := await barrier.wait() == 0:
                close(round)
            await barrier.wait()
        if closer:
            workload.keep_model(model, setting("rounds"))

    methods = {"Talk": grpc.stream_stream_rpc_method_handler(talk)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Floor", methods)])
    credentials = grpc.ssl_server_credentials([(pem("server.key"), pem("server.crt"))])
    server.add_secure_port(f"127.0.0.1:{setting('port')}", credentials)
    await server.start()
    await server.wait_for_termination()


async def contribute(private: bool, site: int) -> None:
    step, model = workload.step_of(site, setting("size")), workload.first_model()
    pieces = [slice(start, start + STRIDE) for start in range(0, len(model), STRIDE)]
    noise = np.random.Generator(AESCounter())
    credentials = grpc.ssl_channel_credentials(pem("authority.crt"))
    async with grpc.aio.secure_channel(f"127.0.0.1:{setting('port')}", credentials) as channel:
        call = channel.stream_stream("/Floor/Talk")()
        for round in range(setting("rounds")):
            for piece in pieces:
                model[piece] = np.frombuffer(await call.read(), np.float32)
            masks = [Stream(round, site, peer) for peer in range(setting("sites") * private)]
            for piece in pieces:
                values = step[piece]
                if private:
                    values = values + noise.normal(0, NOISE, len(values))
                integers = np.rint(values / GRID).astype(np.int32).view(np.uint32)
                for peer, mask in enumerate(masks):
                    (np.add if peer >= site else np.subtract)(
                        integers, mask.next(len(integers)), out=integers
                    )
                await call.write(integers.tobytes())
        await call.read()


if __name__ == "__main__":
    is_private = sys.argv[1] == "private"
    asyncio.run(contribute(is_private, int(sys.argv[2])) if sys.argv[2:] else serve(is_private))
