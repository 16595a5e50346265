"""A site's part in the attempts at a vertical job: keys, the roster, and sealed channels."""

import asyncio
import functools
from collections.abc import Callable

from blindsum_client.executors.interface import WorkError
from blindsum_client.policy.rules import RefusalError
from blindsum_client.reasons import report_failure
from blindsum_client.vertical.split_learning import (
    FeatureParty,
    LabelHolder,
    PartyContext,
    SplitLearningParty,
)
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.keys import JobKeys, KeyChecker, plan_hash
from blindsum_common.secagg.protocols.masks import pair_mask
from blindsum_common.secagg.verifier import check_roster, parse_plan
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, ConnectRequest, SiteStatus
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Reason
from blindsum_common.v1.vertical_pb2 import Envelope
from blindsum_common.vertical.channel import PeerChannel


class PartyHandler:
    """Follows the coordinator's instructions in a vertical job.

    Every attempt has fresh keys, which serve one plan, so no message of one fits into another.
    """

    def __init__(self, party_context: PartyContext, give_up: Callable[[Reason], None]) -> None:
        self._party_context = party_context
        self._context = party_context.context
        self._study = party_context.study
        self._give_up = give_up
        self._number = 0
        self._keys: JobKeys | None = None
        self._channels: dict[str, PeerChannel] = {}
        self._attempt: asyncio.Task[None] | None = None
        self._cued = asyncio.Event()

    def status(self) -> SiteStatus:
        return SiteStatus(decision=DECISION_ACCEPTED)

    def receive(self, instruction: Instruction) -> None:
        try:
            self._follow(instruction)
        except Exception as error:
            self._fail(error)

    def leave_sum(self) -> None:
        if self._attempt:
            self._attempt.cancel()
        self._attempt, self._keys, self._channels = None, None, {}

    def _follow(self, instruction: Instruction) -> None:
        step, context = instruction.WhichOneof("step"), self._context
        if step == "send_keys":
            self.leave_sum()
            self._number, digest = instruction.number, self._study.digest
            self._keys = JobKeys(context.identity, context.federation, digest)
            self._post(Contribution(keys=self._keys.public))
        elif instruction.number != self._number:
            return
        elif step == "plan":
            self._join(instruction.plan)
        elif self._attempt is None or step == "abort":
            self.leave_sum()
        elif step == "round":
            self._cued.set()
        elif step == "envelope" and (channel := self._channels.get(instruction.envelope.peer)):
            channel.deliver(instruction.envelope.sealed)
        else:
            raise ProtocolError("an instruction came out of turn")

    def _join(self, serialised: bytes) -> None:
        keys, self._keys = self._keys, None
        plan, task = parse_plan(serialised), self._party_context.task
        if keys is None or self._number != plan.number:
            raise ProtocolError("this site has no unused keys for the plan")
        checker = KeyChecker(self._context.federation, self._study.digest)
        check_roster(plan, keys.public, self._study, checker)
        if len(plan.roster) != len(task.parties) or plan.round >= self._study.job.training.rounds:
            raise ProtocolError("the plan does not follow from the job")
        own, context = keys.public, plan_hash(serialised)
        peers = {peer.site: peer for peer in plan.roster if peer.site != own.site}
        self._context.trust.require_confirmed(plan.roster)
        holds = own.site == task.label_holder
        self._channels = {
            name: PeerChannel(keys, peers[name], context, functools.partial(self._send, name))
            for name in (task.feature_parties if holds else [task.label_holder])
        }
        others = (peer for name, peer in peers.items() if name not in self._channels)
        masks = [pair_mask(context, own, peer, keys.secret_with(peer)) for peer in others]
        role: type[SplitLearningParty] = LabelHolder if holds else FeatureParty
        self._cued = asyncio.Event()
        party = role(self._party_context, context, self._channels, masks)
        self._attempt = asyncio.create_task(self._train(party, plan.round))

    async def _train(self, party: SplitLearningParty, recorded: int) -> None:
        try:
            await party.open(recorded)
            for round in range(recorded + 1, self._study.job.training.rounds + 1):
                await self._cued.wait()
                self._cued.clear()
                self._post(Contribution(report=await party.run(round)))
                self._party_context.log.info(
                    f"round {round} | sent {party.SENDS} | no DP for records"
                )
        except Exception as error:
            self._fail(error)

    def _send(self, peer: str, sealed: bytes) -> None:
        self._post(Contribution(envelope=Envelope(peer=peer, sealed=sealed)))

    def _post(self, contribution: Contribution) -> None:
        contribution.number = self._number
        self._context.link.post(ConnectRequest(job_id=self._study.id, contribution=contribution))

    def _fail(self, error: Exception) -> None:
        self.leave_sum()
        reason = report_failure(error, self._party_context.log, "left the attempt")
        lasting = isinstance(error, WorkError) and error.kind in ("checkpoint", "not finite")
        if lasting or isinstance(error, RefusalError):
            self._give_up(reason)
        else:
            self._post(Contribution(failure=reason))
