"""The public inputs that a site holds for one job: the newest of each name."""

import asyncio
from collections.abc import Iterable

import numpy as np
from blake3 import blake3

from blindsum.arrays import Array
from blindsum.errors import ProtocolError
from blindsum.job.table import TableTask
from blindsum.manifest import FlatModel
from blindsum.public_input import PublicInput
from blindsum.study import MAX_PACKAGE_BYTES, Study
from blindsum.table.preprocessing import statistics_shape
from blindsum.v1.site_pb2 import InputChunk
from blindsum.v1.sum_pb2 import Input


class Inputs:
    def __init__(self, study: Study) -> None:
        manifest, task = study.manifest, study.job.task
        fixed = 8 * sum(tensor.size for tensor in manifest.of("frozen", "local"))
        self._sizes = {
            "model": range(size := FlatModel.size(manifest), size + 1),
            "frozen": range(1, fixed + MAX_PACKAGE_BYTES),
        }
        if isinstance(task, TableTask):
            self._sizes["statistics"] = range(size := 8 + 8 * statistics_shape(task)[0], size + 1)
        self._held: dict[str, PublicInput] = {}
        self._arriving: dict[str, tuple[Array, int, blake3]] = {}
        self._changed = asyncio.Event()

    def receive(self, chunk: InputChunk) -> None:
        if chunk.size not in self._sizes.get(chunk.name, ()):
            raise ProtocolError("an input does not fit the job")
        if chunk.offset == 0:
            self._held.pop(chunk.name, None)
            self._arriving[chunk.name] = np.empty(chunk.size, np.uint8), 0, blake3()
        if chunk.name not in self._arriving:
            raise ProtocolError("an input's chunks came out of order")
        data, have, hasher = self._arriving.pop(chunk.name)
        piece = chunk.data
        end = have + len(piece)
        if chunk.offset != have or end > len(data):
            raise ProtocolError("an input's chunks came out of order")
        data[have:end] = np.frombuffer(piece, np.uint8)
        hasher.update(piece)
        if end < len(data):
            self._arriving[chunk.name] = data, end, hasher
        else:
            self._held[chunk.name] = PublicInput(chunk.name, data, hasher.digest())
            self._changed.set()

    async def named(self, wanted: Iterable[Input]) -> list[PublicInput]:
        """Wait for the very bytes whose digests a plan names."""
        while True:
            found = [(item, self._held.get(item.name)) for item in wanted]
            if all(held and held.digest == item.digest for item, held in found):
                return [held for _, held in found if held]
            self._changed.clear()
            await self._changed.wait()
