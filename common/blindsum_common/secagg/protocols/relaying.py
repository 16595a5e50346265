"""Secure aggregation in which the sites, and not the server, unmask the total.

The phases are those of `masking`, with three differences:

* A vector travels in blocks of one length, which the server stores as they come.
* The survivors always sign the list of survivors. Otherwise the server could have two lists
  unmasked, and subtract one total from the other.
* In unmasking, the server relays each block of the survivors' uploads, still hidden, to each site.
  It computes that block of the total from their answers.

A scheme decides how a block is hidden and unmasked. `sharing` and `homomorphic` are the two
schemes, and each has a `ClientScheme` and a `ServerScheme`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from blindsum_common.arrays import Array, strides
from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.keys import JobKeys, plan_hash
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.aggregator import Aggregator, Spool
from blindsum_common.secagg.protocols.agreement import SignatureCollector, SurvivorAgreement
from blindsum_common.secagg.protocols.client import SecAggClient, Turns
from blindsum_common.secagg.protocols.sealing import Complaints, SealedChannels, complaint
from blindsum_common.secagg.protocols.uploads import BlockFile, BlockStore
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Opening, Plan, Shares, UploadChunk


class ClientScheme(ABC):
    """How a site hides its blocks, and how it answers a relayed one."""

    stride: int  # The number of values in a block.

    def deal_keys(self) -> Shares | None:
        """Return what to send in the shares phase, or None if the scheme has no such phase."""
        return None

    def take_keys(self, sealed: Mapping[str, bytes]) -> list[str]:
        """Take what was dealt in the shares phase, and return the dealers of anything unusable."""
        raise ProtocolError("an instruction came out of turn")

    @abstractmethod
    def hide(self, integers: Array, block: int) -> bytes:
        """Return what to upload for the block with this number."""

    @abstractmethod
    def unmask(self, data: bytes, block: int, survivors: list[str]) -> Array | list[str]:
        """Return the field elements that answer a relayed block, or the sites to complain of."""


class ServerScheme(ABC):
    """What the server relays to the sites, and how it combines their answers."""

    stride: int  # The number of values in a block.
    answer_length: int  # The number of elements of each prime field in an answer to a block.
    has_shares_phase = False

    def take_keys(self, site: str, shares: Shares) -> None:
        """Keep what a site sent in the shares phase. Raises ProtocolError if it is malformed."""
        raise ProtocolError("a message came out of turn")

    def keys_for(self, site: str) -> Shares:
        """Return what was dealt to a site in the shares phase."""
        return Shares()

    @abstractmethod
    def check_block(self, data: bytes) -> None:
        """Raise ProtocolError unless this has the form of a hidden block."""

    @abstractmethod
    def prepare(self, uploads: Sequence[BlockFile], store: BlockStore) -> None:
        """Get ready to relay the survivors' uploads, which are given in the roster's order."""

    @abstractmethod
    def relayed(self, site: str, block: int) -> bytes:
        """Return what to relay to a site for one block."""

    @abstractmethod
    def combine(self, answers: Mapping[str, Array]) -> tuple[Array, list[str]]:
        """Return one block of the total, and the sites whose answers to it were wrong."""


class RelayingClient(SecAggClient):
    """A site's side of one relayed sum. It trusts nothing that the server sends."""

    def __init__(
        self,
        scheme: Callable[[Plan, SealedChannels], ClientScheme],
        plan: Plan,
        plan_hash: bytes,
        keys: JobKeys,
        identity: Identity,
    ) -> None:
        super().__init__(plan)
        self._agreement = SurvivorAgreement(plan, plan_hash, identity)
        self._scheme = scheme(plan, SealedChannels(plan, plan_hash, keys))
        self._turns = Turns(plan)
        self._answered = 0  # The number of relayed blocks so far.
        self.stride = self._scheme.stride

    def start(self) -> Contribution | None:
        """Deal keys if the scheme has any. Otherwise the upload may begin at once."""
        self._turns.start()
        shares = self._scheme.deal_keys()
        if shares is None:
            self._turns.expect("survivors")
            return None
        self._turns.expect("shares")
        return Contribution(number=self.plan.number, shares=shares)

    def receive(self, instruction: Instruction) -> Contribution | None:
        """Take the next instruction, and return this site's answer, if it has one."""
        step = self._turns.take(instruction)
        if step == "shares":
            if dealers := self._scheme.take_keys(instruction.shares.sealed):
                return complaint(self.plan, dealers)
            self._turns.expect("survivors")
            return None
        if step == "survivors":
            self._agreement.accept(list(instruction.survivors.sites), uploaded=self.uploaded)
            self._turns.expect("agreements")
            return self._agreement.sign()
        if step == "agreements":
            self._agreement.verify(instruction.agreements.signatures)
            self._turns.expect("relayed")
            return None
        return self._answer(instruction.relayed)

    @property
    def may_upload(self) -> bool:
        """This is true from when the site has its keys until its upload is complete."""
        return self._turns.awaited == "survivors" and not self.uploaded

    def _hide(self, integers: Array) -> bytes:
        # A block's number serves as a nonce, so no block may be sent in parts.
        sent, length = self._sent // integers.itemsize, self._size // integers.itemsize
        if len(integers) != min(self.stride, length - sent):
            raise ValueError("this protocol takes whole blocks")
        padded = np.pad(integers, (0, self.stride - len(integers)))
        return self._scheme.hide(padded, sent // self.stride)

    def _answer(self, data: bytes) -> Contribution:
        answer = self._scheme.unmask(data, self._answered, self._agreement.survivors)
        if isinstance(answer, list):
            return complaint(self.plan, answer)
        self._answered += 1
        if self._answered * self.stride < fixed_point.length(self.plan):
            self._turns.expect("relayed")
        opening = Opening(shares=[answer.astype(field.WORD).tobytes()])
        return Contribution(number=self.plan.number, opening=opening)


class RelayingAggregator(Aggregator):
    """The server's side of one relayed sum."""

    long_phases = ("upload", "opening")

    def __init__(self, scheme: Callable[[Plan], ServerScheme], plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool)
        self._scheme = scheme(plan)
        if self._scheme.has_shares_phase:
            self.phase = "shares"
        self._complaints = Complaints()
        self._signatures = SignatureCollector(plan, plan_hash(self.serialised_plan))
        self._spans = list(
            strides(len(self.total), size=self._scheme.stride)
        )  # One for each block.
        self._answer_shape = plan.bits // 32, self._scheme.answer_length
        self._store = BlockStore(spool)
        self._hidden: dict[str, BlockFile] = {}
        self._answers: dict[str, BlockFile] = {}
        self._finished: set[str] = set()  # The sites that have answered every block.

    def receive(self, site: str, contribution: Contribution) -> None:
        """Take a message from a site, which may be a complaint about its peers' shares."""
        if not self._complaints.hear(self, site, contribution):
            super().receive(site, contribution)

    @property
    def hopeless(self) -> bool:
        """This is true once `advance` is sure to abort, whoever else answers."""
        if self.phase == "shares":  # As in masking, this phase needs the whole roster.
            return bool(self.dropped)
        if self.phase in ("opening", "done"):  # A site that has answered is free to go.
            return len(self._finished) + len(self.waiting) < self.plan.threshold
        return super().hopeless

    @property
    def at_fault(self) -> set[str]:
        """These sites dropped out by their own fault, or dealt shares that could not be read."""
        return self._complaints.at_fault(super().at_fault)

    def relay(self, site: str) -> Iterator[Instruction]:
        """Yield the blocks for a site to answer, for as long as its answers are awaited."""
        for block in range(len(self._spans)):
            if self.phase != "opening" or site not in self.waiting:
                return
            yield Instruction(number=self.plan.number, relayed=self._scheme.relayed(site, block))

    def close(self) -> None:
        """Discard the temporary files."""
        self._store.close()

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase == "upload":
            return self._take_block(site, contribution.upload)
        if self.phase == "opening":
            return self._take_answer(site, list(contribution.opening.shares))
        if self.phase == "shares":
            self._scheme.take_keys(site, contribution.shares)
        else:
            self._signatures.add(site, contribution.agreement)
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        if self.phase == "shares":
            self.phase = "upload"
            return {
                site: Instruction(number=self.plan.number, shares=self._scheme.keys_for(site))
                for site in self.present
            }
        if self.phase == "upload":
            self.phase = "agreement"
            return self._tell_all(self._signatures.propose(self.survivors))
        if self.phase == "agreement":
            self._scheme.prepare([self._hidden[site] for site in self.survivors], self._store)
            self.phase = "opening"
            return self._tell_all(self._signatures.publish())
        self._unmask()
        self.close()
        self.phase = "done"
        return {}

    def _take_block(self, site: str, chunk: UploadChunk) -> bool:
        if site not in self._hidden:
            self._hidden[site] = self._store.new_file()
        blocks, data = self._hidden[site], chunk.data
        if chunk.offset != self._spans[len(blocks)].start * self.total.itemsize:
            raise ProtocolError("a chunk of the upload does not fit")
        self._scheme.check_block(data)
        blocks.append(data)
        return len(blocks) == len(self._spans)

    def _take_answer(self, site: str, parts: list[bytes]) -> bool:
        if len(parts) != 1 or len(parts[0]) != field.WORD.itemsize * math.prod(self._answer_shape):
            raise ProtocolError("the opening does not fit the block")
        if site not in self._answers:
            self._answers[site] = self._store.new_file()
        self._answers[site].append(parts[0])
        if len(self._answers[site]) == len(self._spans):
            self._finished.add(site)
        return site in self._finished

    def _unmask(self) -> None:
        """Compute the total block by block. A site that answers wrongly is not consulted again."""
        for block, span in enumerate(self._spans):
            sites = [site for site in self.survivors if site in self._finished]
            values, wrong = self._scheme.combine({s: self._answer(s, block) for s in sites})
            self.total[span] = values[: span.stop - span.start]
            for site in wrong:
                self._finished.discard(site)
                self.drop(site, "its opening, or a share that was dealt to it, was wrong")

    def _answer(self, site: str, block: int) -> Array:
        words = np.frombuffer(self._answers[site].read(block), field.WORD)
        return words.astype(np.uint64).reshape(self._answer_shape)
