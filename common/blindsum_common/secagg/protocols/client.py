"""The interface of a site's side of secure aggregation."""

from typing import Literal, TypeAlias

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point, packing
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan

# Apart from "start", each step is named after the field of `Instruction` that brings it about.
Step: TypeAlias = Literal["start", "shares", "survivors", "agreements", "relayed"]


class SecAggClient:
    """A site's side of one sum.

    Send what `start` returns, and pass each later instruction to `receive`. While `may_upload` is
    true, pass the vector to `upload`, `stride` values at a time.

    Used as it is, this class is the protocol `none`, which hides nothing.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._size = fixed_point.length(plan) * fixed_point.dtype(plan).itemsize
        self._sent = 0
        self.stride = CHUNK_BYTES // fixed_point.dtype(plan).itemsize

    def start(self) -> Contribution | None:
        """Return what to send on accepting the plan, if anything."""
        return None

    def receive(self, instruction: Instruction) -> Contribution | None:
        """Answer the server. After a ProtocolError, the sum is over for this site."""
        raise ProtocolError("an instruction came out of turn")

    @property
    def may_upload(self) -> bool:
        """This is true while the protocol is ready for the next chunk of the vector."""
        return not self.uploaded

    @property
    def uploaded(self) -> bool:
        """This is true once the whole vector has gone through `upload`."""
        return self._sent == self._size

    def upload(self, integers: Array) -> Contribution:
        """Return the message for the next chunk of the vector. `integers` is overwritten."""
        if not self.may_upload or self._sent + integers.nbytes > self._size:
            raise RuntimeError("this is not the time to upload")
        # Masks cancel only in the plan's integer type. In a wider one, the carry would show.
        if (
            integers.dtype != fixed_point.dtype(self.plan)
            or integers.ndim != 1
            or not integers.size
        ):
            raise ValueError("a chunk is a flat array from fixed_point.encode, and not empty")
        message = Contribution(number=self.plan.number)  # It is filled in place to spare a copy.
        data = self._hide(integers)
        if self.plan.packing:
            start, hidden = self._sent // integers.itemsize, np.frombuffer(data, integers.dtype)
            message.upload.count, data = len(integers), packing.pack(self.plan, start, hidden)
        message.upload.offset, message.upload.data = self._sent, data
        self._sent += integers.nbytes
        return message

    def _hide(self, integers: Array) -> bytes:
        """Return the bytes that stand for the next chunk of the vector."""
        return integers.tobytes()


class Turns:
    """Keeps a client to the order of its protocol.

    Taking a step uses it up. Unless the client then names the next step with `expect`, every later
    instruction is refused, so the server can neither repeat a step nor retry a failed check.
    """

    def __init__(self, plan: Plan) -> None:
        self.awaited: Step | None = "start"
        self._number = plan.number

    def start(self) -> None:
        """Take the first step, which needs no instruction."""
        if self.awaited != "start":
            raise RuntimeError("a sum starts once")
        self.awaited = None

    def take(self, instruction: Instruction) -> Step:
        """Return the instruction's step. Raises ProtocolError unless it is the awaited one."""
        step, self.awaited = self.awaited, None
        if (
            step is None
            or instruction.number != self._number
            or instruction.WhichOneof("step") != step
        ):
            raise ProtocolError("an instruction came out of turn")
        return step

    def expect(self, step: Step) -> None:
        """Allow one instruction of this kind next."""
        self.awaited = step
