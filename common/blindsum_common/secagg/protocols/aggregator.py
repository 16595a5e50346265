"""The coordinator's side of one sum. This base class is the protocol `none`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import IO, Literal, TypeAlias

import numpy as np

from blindsum_common.arrays import strides
from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_common.secagg import fixed_point, packing
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, UploadChunk

Phase: TypeAlias = Literal["shares", "upload", "agreement", "opening", "done"]
Spool: TypeAlias = Callable[[], IO[bytes]]


class SumAbortedError(BlindsumError):
    """The sum cannot be opened. Its sites must still count it as released."""


def discard(files: dict[str, IO[bytes]]) -> None:
    while files:
        with contextlib.suppress(OSError):
            files.popitem()[1].close()


class Aggregator:
    """Feed it with `receive` and `drop` until nobody is `waiting`, then call `advance`.

    Each upload is added as it arrives, and copied to a file from `spool`, so that it can be
    taken out again if its site drops.
    """

    # The phases in which whole vectors travel.
    long_phases: tuple[Phase, ...] = ("upload",)

    def __init__(self, plan: Plan, spool: Spool) -> None:
        self.plan = plan
        self.serialised_plan = plan.SerializeToString()
        self.phase: Phase = "upload"
        self.present = [keys.site for keys in plan.roster]
        self.waiting = set(self.present)
        self.dropped: dict[str, str] = {}  # Why, by site.
        self.survivors: list[str] = []  # Those whose vectors are in the total.
        self.total = np.zeros(fixed_point.length(plan), fixed_point.dtype(plan))
        self._spool = spool
        self._uploads: dict[str, IO[bytes]] = {}

    def start(self) -> dict[str, Instruction]:
        return self._tell_all(Instruction(number=self.plan.number, plan=self.serialised_plan))

    def receive(self, site: str, contribution: Contribution) -> None:
        """Anything malformed or out of turn drops its sender, and does no other harm.

        A message for another sum is ignored: a slow site's may still be on their way.
        """
        if site not in self.present or contribution.number != self.plan.number:
            return
        try:
            if site not in self.waiting or contribution.WhichOneof("step") != self.phase:
                raise ProtocolError("a message came out of turn")
            if self._take(site, contribution):
                self.waiting.remove(site)
        except ProtocolError as error:
            self.drop(site, str(error))

    def drop(self, site: str, why: str) -> None:
        if site not in self.present or self.phase == "done":
            return
        self.present.remove(site)
        self.waiting.discard(site)
        self.dropped[site] = why
        if upload := self._uploads.pop(site, None):
            with upload:
                count, width = upload.tell() // self.total.itemsize, self.total.itemsize
                upload.seek(0)
                for piece in strides(count):
                    data = upload.read(width * (piece.stop - piece.start))
                    self.total[piece] -= np.frombuffer(data, self.total.dtype)

    @property
    def hopeless(self) -> bool:
        """Whether `advance` will abort, whoever else answers."""
        return len(self.present) < self.plan.threshold

    @property
    def at_fault(self) -> set[str]:
        """Who should sit out the next attempt."""
        return set(self.dropped)

    def advance(self) -> dict[str, Instruction]:
        """Close the phase, and say what to send to whom. Raises SumAbortedError."""
        if self.phase == "done":
            raise RuntimeError("the sum is already open")
        if self.hopeless:
            self.close()
            raise SumAbortedError(
                f"{len(self.present)} of {len(self.plan.roster)} sites were left in the "
                f"{self.phase} phase"
            )
        if self.waiting:
            raise RuntimeError("drop the sites that have not answered first")
        if self.phase == "upload":
            self.survivors = list(self.present)
            discard(self._uploads)
        instructions = self._next_phase()
        self.waiting = set(instructions)
        return instructions

    def relay(self, site: str) -> Iterator[Instruction]:
        """What to stream to a site after the opening phase's own instruction."""
        return iter(())

    def close(self) -> None:
        """Discard what is spooled."""
        discard(self._uploads)

    def _take(self, site: str, contribution: Contribution) -> bool:
        """Take a message of the current phase. True if it was the site's last in this phase."""
        return self._add(site, contribution.upload)

    def _next_phase(self) -> dict[str, Instruction]:
        self.phase = "done"
        return {}

    def _tell_all(self, instruction: Instruction) -> dict[str, Instruction]:
        return dict.fromkeys(self.present, instruction)

    def _add(self, site: str, chunk: UploadChunk) -> bool:
        if site not in self._uploads:
            self._uploads[site] = self._spool()
        upload, data, width = self._uploads[site], chunk.data, self.total.itemsize
        if self.plan.packing:
            data = packing.unpack(self.plan, chunk.offset // width, chunk.count, data).tobytes()
        end = chunk.offset + len(data)
        in_place = chunk.offset == upload.tell() and end <= self.total.nbytes
        if not data or len(data) % width or not in_place:
            raise ProtocolError("a chunk of the upload does not fit")
        upload.write(data)
        upload.flush()  # So that a full disk shows here, and nowhere later.
        self.total[chunk.offset // width : end // width] += np.frombuffer(data, self.total.dtype)
        return end == self.total.nbytes
