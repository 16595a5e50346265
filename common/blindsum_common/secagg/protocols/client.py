"""A site's side of one sum. This base class is the protocol `none`, which hides nothing."""

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point, packing
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan


class SecAggClient:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._size = fixed_point.length(plan) * fixed_point.dtype(plan).itemsize
        self._sent = 0
        self.stride = CHUNK_BYTES // fixed_point.dtype(plan).itemsize  # Values for each `upload`.

    def start(self) -> Contribution | None:
        """What to send on accepting the plan."""
        return None

    def receive(self, instruction: Instruction) -> Contribution | None:
        """Answer the coordinator. After a ProtocolError the sum is over for this site."""
        raise ProtocolError("an instruction came out of turn")

    @property
    def may_upload(self) -> bool:
        return not self.uploaded

    @property
    def uploaded(self) -> bool:
        return self._sent == self._size

    def upload(self, integers: Array) -> Contribution:
        """The message for the next chunk of this site's vector, which is overwritten."""
        if not self.may_upload or self._sent + integers.nbytes > self._size:
            raise RuntimeError("this is not the time to upload")
        # Masks add up only in the ring's own type, and in a wider one would not hide the carry.
        if (
            integers.dtype != fixed_point.dtype(self.plan)
            or integers.ndim != 1
            or not integers.size
        ):
            raise ValueError("a chunk is a flat array from ring.encode, and not empty")
        message = Contribution(number=self.plan.number)  # Filled in place, to spare a copy.
        data = self._hide(integers)
        if self.plan.packing:
            start, hidden = self._sent // integers.itemsize, np.frombuffer(data, integers.dtype)
            message.upload.count, data = len(integers), packing.pack(self.plan, start, hidden)
        message.upload.offset, message.upload.data = self._sent, data
        self._sent += integers.nbytes
        return message

    def _hide(self, integers: Array) -> bytes:
        return integers.tobytes()
