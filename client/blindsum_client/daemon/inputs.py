"""The public inputs that a site holds for one job: the newest of each name."""

import asyncio
from collections import deque
from collections.abc import Iterable

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array
from blindsum_common.compression.patch import apply_patch
from blindsum_common.errors import ProtocolError
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.runtime.threads import off_loop
from blindsum_common.transport.public_input import Patch, PublicInput
from blindsum_common.v1.site_pb2 import InputChunk
from blindsum_common.v1.sum_pb2 import Input

_MOST_WAITING = 4  # Models' worth of patches. One sum's are together smaller than the model.


class Inputs:
    """Receives a job's public inputs, and refuses any that none of its queries could use."""

    def __init__(self, study: Study) -> None:
        queries = study.queries.values()
        self._sizes = {name: sizes for it in queries for name, sizes in it.inputs.items()}
        self._manifest = study.manifest
        self._patch_failure: Exception | None = None
        self._held: dict[str, PublicInput] = {}
        self._arriving: dict[str, tuple[Array, int, blake3]] = {}
        self._patches: deque[Patch] = deque()  # Those that wait to be applied, in order.
        self._patching: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    def receive(self, chunk: InputChunk) -> None:
        sizes = {"model": range(1, FlatModel.size(self._manifest))} if chunk.base else self._sizes
        if chunk.size not in sizes.get(chunk.name, ()):
            raise ProtocolError("an input does not fit the job")
        if chunk.offset == 0:
            if not chunk.base:
                self._forget(chunk.name)
            self._arriving[chunk.name] = np.empty(chunk.size, np.uint8), 0, blake3()
        if chunk.name not in self._arriving:
            raise ProtocolError("an input's chunks came out of order")
        data, have, hasher = self._arriving.pop(chunk.name)
        piece = chunk.data
        end = have + len(piece)
        if chunk.offset != have or chunk.size != len(data) or end > len(data):
            raise ProtocolError("an input's chunks came out of order")
        data[have:end] = np.frombuffer(piece, np.uint8)
        if not chunk.base:
            hasher.update(piece)
        if end < len(data):
            self._arriving[chunk.name] = data, end, hasher
            return
        if not chunk.base:
            self._held[chunk.name] = PublicInput(chunk.name, data, hasher.digest())
            self._changed.set()
            return
        waiting = sum(len(patch.data) for patch in self._patches)
        if waiting > _MOST_WAITING * FlatModel.size(self._manifest):
            raise ProtocolError("patches came faster than any job needs")
        self._patches.append(Patch(chunk.base, chunk.digest, data))
        if self._patching is None or self._patching.done():
            self._patching = asyncio.create_task(self._apply_patches())

    def _forget(self, name: str) -> None:
        """Drop an input that is about to come whole, with any patches for it."""
        self._held.pop(name, None)
        if name == "model":
            self._patch_failure = None
            self._patches.clear()
            if self._patching:
                self._patching.cancel()
                self._patching = None

    async def _apply_patches(self) -> None:
        while self._patches:
            patch, held = self._patches.popleft(), self._held.pop("model", None)
            try:
                if held:
                    size = self._manifest.weight_count
                    self._held["model"] = await off_loop(size, self._patched, held, patch)
            except Exception as error:
                self._patch_failure = error
            self._changed.set()

    def _patched(self, held: PublicInput, patch: Patch) -> PublicInput:
        """The model that a patch names. Raises ProtocolError if it does not give that one."""
        if held.digest == patch.base:
            model = apply_patch(FlatModel(self._manifest, held.data), patch.data)
            if (patched := PublicInput.of("model", model.data)).digest == patch.digest:
                return patched
        raise ProtocolError("a patch did not give the model that it named")

    async def named(self, wanted: Iterable[Input]) -> list[PublicInput]:
        """Wait for the very bytes whose digests a plan names."""
        while True:
            found = [(item, self._held.get(item.name)) for item in wanted]
            if all(held and held.digest == item.digest for item, held in found):
                return [held for _, held in found if held]
            if failure := self._patch_failure:  # The coordinator answers with the whole model.
                self._patch_failure = None
                raise failure
            self._changed.clear()
            await self._changed.wait()
