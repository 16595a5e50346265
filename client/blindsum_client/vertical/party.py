"""A site's part in the attempts at a vertical job: keys, the roster, and sealed channels."""

import asyncio
import functools
from collections.abc import Callable

from blindsum.errors import ProtocolError
from blindsum.sums.keys import SumKeys, plan_hash
from blindsum.sums.kinds import TRAINING
from blindsum.sums.masks import pair_mask
from blindsum.sums.participant import check_roster, parse_plan
from blindsum.v1.site_pb2 import STANCE_ACCEPTED, ConnectRequest, Standing
from blindsum.v1.sum_pb2 import Contribution, Instruction, Reason
from blindsum.v1.vertical_pb2 import Envelope
from blindsum.vertical.channel import Channel
from blindsum_client.policy import RefusalError
from blindsum_client.reasons import report
from blindsum_client.vertical.course import Course, FeatureParty, LabelHolder, Seating
from blindsum_client.work import WorkError


class Party:
    """Every attempt has fresh keys, which serve one plan. So nothing of one fits into another."""

    def __init__(self, seating: Seating, give_up: Callable[[Reason], None]) -> None:
        self._seating, self._premises, self._study = seating, seating.premises, seating.study
        self._give_up = give_up
        self._number = 0
        self._keys: SumKeys | None = None
        self._channels: dict[str, Channel] = {}
        self._attempt: asyncio.Task[None] | None = None
        self._cued = asyncio.Event()

    def standing(self) -> Standing:
        return Standing(stance=STANCE_ACCEPTED, noise_multipliers={TRAINING: 0.0})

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
        step, premises = instruction.WhichOneof("step"), self._premises
        if step == "send_keys":
            self.leave_sum()
            self._number, digest = instruction.number, self._study.digest
            self._keys = SumKeys(premises.identity, premises.federation, digest, self._number, 0)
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
        keys, self._keys, plan, task = self._keys, None, parse_plan(serialised), self._seating.task
        if keys is None or keys.number != plan.number:
            raise ProtocolError("this site has no unused keys for the plan")
        check_roster(plan, keys, self._study, self._premises.federation)
        if len(plan.roster) != len(task.parties) or plan.round >= self._study.job.training.rounds:
            raise ProtocolError("the plan does not follow from the job")
        own, context = keys.public, plan_hash(serialised)
        peers = {peer.site: peer for peer in plan.roster if peer.site != own.site}
        self._premises.trust.require_confirmed(plan.roster)
        holds = own.site == task.label_holder
        self._channels = {
            name: Channel(keys, peers[name], context, functools.partial(self._send, name))
            for name in (task.feature_parties if holds else [task.label_holder])
        }
        others = (peer for name, peer in peers.items() if name not in self._channels)
        masks = [pair_mask(context, own, keys.mask, peer) for peer in others]
        role: type[Course] = LabelHolder if holds else FeatureParty
        self._cued = asyncio.Event()
        course = role(self._seating, context, self._channels, masks)
        self._attempt = asyncio.create_task(self._take(course, plan.round))

    async def _take(self, course: Course, recorded: int) -> None:
        try:
            await course.open(recorded)
            for round in range(recorded + 1, self._study.job.training.rounds + 1):
                await self._cued.wait()
                self._cued.clear()
                self._post(Contribution(report=await course.run(round)))
                self._seating.log.info(f"round {round} | sent {course.SENDS} | no DP for records")
        except Exception as error:
            self._fail(error)

    def _send(self, peer: str, sealed: bytes) -> None:
        self._post(Contribution(envelope=Envelope(peer=peer, sealed=sealed)))

    def _post(self, contribution: Contribution) -> None:
        contribution.number = self._number
        self._premises.link.post(ConnectRequest(job_id=self._study.id, contribution=contribution))

    def _fail(self, error: Exception) -> None:
        self.leave_sum()
        reason = report(error, self._seating.log, "left the attempt")
        lasting = isinstance(error, WorkError) and error.kind in ("checkpoint", "not finite")
        if lasting or isinstance(error, RefusalError):
            self._give_up(reason)
        else:
            self._post(Contribution(failure=reason))
