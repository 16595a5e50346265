"""The public inputs that a site holds for one job: the newest of each name."""

import asyncio
import contextlib
from collections.abc import Iterable

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array
from blindsum_common.compression.patch import apply_patch
from blindsum_common.errors import ProtocolError
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.site_pb2 import InputChunk
from blindsum_common.v1.sum_pb2 import Input


class Inputs:
    """Receives a job's public inputs, and refuses any that none of its queries could use."""

    def __init__(self, study: Study) -> None:
        queries = study.queries.values()
        self._sizes = {name: sizes for it in queries for name, sizes in it.inputs.items()}
        self._manifest = study.manifest
        self._patch_failed = False
        self._held: dict[str, PublicInput] = {}
        self._arriving: dict[str, tuple[Array, int, blake3]] = {}
        self._changed = asyncio.Event()

    def receive(self, chunk: InputChunk) -> None:
        sizes = {"model": range(1, FlatModel.size(self._manifest))} if chunk.base else self._sizes
        if chunk.size not in sizes.get(chunk.name, ()):
            raise ProtocolError("an input does not fit the job")
        if chunk.offset == 0:
            if not chunk.base:
                self._patch_failed = False
                self._held.pop(chunk.name, None)
            self._arriving[chunk.name] = np.empty(chunk.size, np.uint8), 0, blake3()
        if chunk.name not in self._arriving:
            raise ProtocolError("an input's chunks came out of order")
        data, have, hasher = self._arriving.pop(chunk.name)
        piece = chunk.data
        end = have + len(piece)
        if chunk.offset != have or chunk.size != len(data) or end > len(data):
            raise ProtocolError("an input's chunks came out of order")
        data[have:end] = np.frombuffer(piece, np.uint8)
        hasher.update(piece)
        if end < len(data):
            self._arriving[chunk.name] = data, end, hasher
            return
        if chunk.base:
            self._patch(chunk.base, chunk.digest, data.tobytes())
        else:
            self._held[chunk.name] = PublicInput(chunk.name, data, hasher.digest())
        self._changed.set()

    def _patch(self, base: bytes, digest: bytes, patch: bytes) -> None:
        held = self._held.pop("model", None)
        if held and held.digest == base:
            with contextlib.suppress(ProtocolError):
                model = apply_patch(FlatModel(self._manifest, held.data), patch)
                if (patched := PublicInput.of("model", model.data)).digest == digest:
                    self._held["model"] = patched
        self._patch_failed |= held is not None and "model" not in self._held

    async def named(self, wanted: Iterable[Input]) -> list[PublicInput]:
        """Wait for the very bytes whose digests a plan names."""
        while True:
            found = [(item, self._held.get(item.name)) for item in wanted]
            if all(held and held.digest == item.digest for item, held in found):
                return [held for _, held in found if held]
            if self._patch_failed:  # The coordinator answers a failure with the whole model.
                self._patch_failed = False
                raise ProtocolError("a patch did not give the model that it named")
            self._changed.clear()
            await self._changed.wait()
