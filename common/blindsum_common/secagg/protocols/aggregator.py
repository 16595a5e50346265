"""The interface of the server's side of secure aggregation."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_common.secagg.protocols.uploads import RunningTotal, Spool
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan

__all__ = ["Aggregator", "Phase", "Spool", "SumAbortedError"]

# Each phase is named after the field of `Contribution` that it collects. "opening" is unmasking.
Phase: TypeAlias = Literal["shares", "upload", "agreement", "opening", "done"]


class SumAbortedError(BlindsumError):
    """The sum cannot be unmasked. Its sites must still count it as released."""


class Aggregator:
    """The server's side of one sum.

    Send what `start` returns. Then call `receive` and `drop` until nobody is `waiting` or the sum
    is `hopeless`, call `advance`, and send what that returns. Repeat until the phase is "done",
    when `total` holds the sum of the vectors of the `survivors`.

    Used as it is, this class is the protocol `none`, whose only phase is the upload. The other
    protocols add phases by overriding `_take` and `_next_phase`.
    """

    # The phases in which whole vectors travel.
    long_phases: tuple[Phase, ...] = ("upload",)

    def __init__(self, plan: Plan, spool: Spool | None) -> None:
        self.plan = plan
        self.serialised_plan = plan.SerializeToString()
        self.phase: Phase = "upload"
        self.present = [keys.site for keys in plan.roster]  # The sites that have not dropped out.
        self.waiting = set(self.present)  # The sites that still owe an answer in this phase.
        self.dropped: dict[str, str] = {}  # Why each of the other sites dropped out.
        self.survivors: list[str] = []  # The sites whose vectors are in the total.
        self._uploads = RunningTotal(plan, spool)
        self.total = self._uploads.total

    def start(self) -> dict[str, Instruction]:
        """Return the first instruction for each site, which is the plan."""
        return self._tell_all(Instruction(number=self.plan.number, plan=self.serialised_plan))

    def receive(self, site: str, contribution: Contribution) -> None:
        """Take a message from a site. One that is malformed or out of turn drops its sender.

        A message for another sum is ignored, because a slow site's may still be on their way.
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
        """Go on without a site. Its vector stays in the total only if it is already a survivor."""
        if site not in self.present or self.phase == "done":
            return
        self.present.remove(site)
        self.waiting.discard(site)
        self.dropped[site] = why
        self._uploads.subtract(site)

    @property
    def hopeless(self) -> bool:
        """This is true once `advance` is sure to abort, whoever else answers."""
        return len(self.present) < self.plan.threshold

    @property
    def at_fault(self) -> set[str]:
        """These sites should be left out of the next attempt."""
        return set(self.dropped)

    def advance(self) -> dict[str, Instruction]:
        """End the current phase, and return the next instruction for each site.

        Raises SumAbortedError if too few sites are left, or if their answers give no total.
        """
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
            self._uploads.close()
        instructions = self._next_phase()
        self.waiting = set(instructions)
        return instructions

    def relay(self, site: str) -> Iterator[Instruction]:
        """Yield what to stream to a site after the instruction that begins unmasking."""
        return iter(())

    def close(self) -> None:
        """Discard the temporary files."""
        self._uploads.close()

    def _take(self, site: str, contribution: Contribution) -> bool:
        """Take a message of the current phase, and return whether it is the site's last in it."""
        return self._uploads.add(site, contribution.upload)

    def _next_phase(self) -> dict[str, Instruction]:
        """Enter the next phase, and return the instructions that begin it."""
        self.phase = "done"
        return {}

    def _tell_all(self, instruction: Instruction) -> dict[str, Instruction]:
        return dict.fromkeys(self.present, instruction)
