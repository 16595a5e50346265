"""Protocols whose uploads the coordinator cannot add by itself.

A vector travels in blocks of one length. The coordinator spools them. Once the survivors are agreed
it relays each block of their sum, still hidden, to each of them, and opens it from their answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from blindsum_common.arrays import Array, strides
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.aggregator import Spool, discard
from blindsum_common.secagg.protocols.sealing_aggregator import SealingAggregator
from blindsum_common.secagg.protocols.sealing_client import SealingClient
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Opening, Plan, UploadChunk


class RelayingClient(SealingClient):
    _answered = 0

    @abstractmethod
    def _hide_block(self, integers: Array, block: int) -> bytes: ...

    @abstractmethod
    def _open_block(self, data: bytes, block: int) -> Array | list[str]:
        """Field elements for the coordinator, or the sites whose part could not be unsealed."""

    def _hide(self, integers: Array) -> bytes:
        """A block's number is its nonce, so each is hidden once. The last is filled with zeros."""
        done, rest = self._sent // integers.itemsize, (self._size - self._sent) // integers.itemsize
        if len(integers) != min(self.stride, rest):
            raise ValueError("this protocol takes whole blocks")
        padded = np.pad(integers, (0, self.stride - len(integers)))
        return self._hide_block(padded, done // self.stride)

    def _open(self) -> None:
        self._awaits = "relayed"

    def _take_relayed(self, block: bytes) -> Contribution:
        answer = self._open_block(block, self._answered)
        if isinstance(answer, list):
            return self._complaint(answer)
        self._answered += 1
        if self._answered * self.stride < fixed_point.length(self.plan):
            self._awaits = "relayed"
        opening = Opening(shares=[answer.astype(field.WORD).tobytes()])
        return Contribution(number=self.plan.number, opening=opening)


class Blocks:
    """Byte strings in a spooled file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ends = [0]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, data: bytes) -> None:
        self._file.seek(self._ends[-1])
        self._file.write(data)
        self._file.flush()
        self._ends.append(self._ends[-1] + len(data))

    def read(self, block: int, start: int = 0, size: int | None = None) -> bytes:
        self._file.seek(self._ends[block] + start)
        return self._file.read(size or self._ends[block + 1] - self._ends[block])


class RelayingAggregator(SealingAggregator, ABC):
    long_phases = ("upload", "opening")

    def __init__(self, plan: Plan, spool: Spool, stride: int, answer_length: int) -> None:
        """An answer to a relayed block has `answer_length` elements of each field."""
        super().__init__(plan, spool)
        self._spans = list(strides(len(self.total), size=stride))
        self._answer_shape = plan.bits // 32, answer_length
        self._files: dict[str, IO[bytes]] = {}
        self._hidden: dict[str, Blocks] = {}
        self._answers: dict[str, Blocks] = {}

    def relay(self, site: str) -> Iterator[Instruction]:
        for block in range(len(self._spans)):
            if self.phase != "opening" or site not in self.waiting:
                return
            yield Instruction(number=self.plan.number, relayed=self._relayed(site, block))

    def close(self) -> None:
        discard(self._files)

    @abstractmethod
    def _check_block(self, data: bytes) -> None:
        """Raise ProtocolError unless this has the form of a hidden block."""

    @abstractmethod
    def _relayed(self, site: str, block: int) -> bytes: ...

    @abstractmethod
    def _combine(self, answers: Mapping[str, Array]) -> Array:
        """A block of the total. Calls `_expose` for an answer that it finds to be wrong."""

    def _blocks(self, name: str) -> Blocks:
        self._files[name] = self._spool()
        return Blocks(self._files[name])

    def _expose(self, site: str) -> None:
        self._opened.discard(site)
        self.drop(site, "its opening, or a share that was dealt to it, was wrong")

    def _add(self, site: str, chunk: UploadChunk) -> bool:
        if site not in self._hidden:
            self._hidden[site] = self._blocks(f"upload: {site}")
        blocks = self._hidden[site]
        if chunk.offset != self._spans[len(blocks)].start * self.total.itemsize:
            raise ProtocolError("a chunk of the upload does not fit")
        self._check_block(data := chunk.data)
        blocks.append(data)
        return len(blocks) == len(self._spans)

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase != "opening":
            return super()._take(site, contribution)
        parts = list(contribution.opening.shares)
        if [len(part) for part in parts] != [field.WORD.itemsize * np.prod(self._answer_shape)]:
            raise ProtocolError("the opening does not fit the block")
        if site not in self._answers:
            self._answers[site] = self._blocks(f"opening: {site}")
        self._answers[site].append(parts[0])
        if len(self._answers[site]) == len(self._spans):
            self._opened.add(site)
        return site in self._opened

    def _next_phase(self) -> dict[str, Instruction]:
        if self.phase == "opening":
            for block, span in enumerate(self._spans):
                answers = {
                    site: self._answer(site, block) for site in self._roster if site in self._opened
                }
                self.total[span] = self._combine(answers)[: span.stop - span.start]
            self.close()
        return super()._next_phase()

    def _answer(self, site: str, block: int) -> Array:
        words = np.frombuffer(self._answers[site].read(block), field.WORD)
        return words.astype(np.uint64).reshape(self._answer_shape)
