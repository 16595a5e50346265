"""A site's part in secure aggregation, for a job that it has accepted."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from blindsum_client.context import SiteContext
from blindsum_client.daemon.compressing import SiteCompression
from blindsum_client.daemon.inputs import Inputs
from blindsum_client.executors.interface import Failure, Request, WorkError
from blindsum_client.policy.rules import Policy, RefusalError
from blindsum_client.privacy.gate import Gate
from blindsum_client.reasons import NO_ROOM, report_failure
from blindsum_client.worker.supervisor import Supervisor
from blindsum_common.arrays import STRIDE, Array, Floats
from blindsum_common.errors import ProtocolError, StorageError
from blindsum_common.job.study import Study
from blindsum_common.results.summary import epsilon_text
from blindsum_common.runtime.log import Log
from blindsum_common.runtime.threads import off_loop
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.verifier import PlanVerifier
from blindsum_common.storage.files import require_room
from blindsum_common.transport.public_input import PublicInput
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED, ConnectRequest, SiteStatus
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, Reason

# Sum numbers are noted on disk this many at a time. After a restart all of them count as used.
_NUMBER_LEASE = 1024
_LEDGER_ROOM_BYTES = 256 * 1024
_MAX_FAILURES_IN_A_ROW = 3
# That a task failed on every example tried is said only by a site that has at least this many
# units, by its declared size. At a smaller one it would speak of too few people.
_LEAST_UNITS_TO_FAIL = 16
_CHUNKS_AT_ONCE, _FEW_SITES = 3, 10
_HIDDEN = {
    "masking": "masked",
    "sharing": "in shares",
    "homomorphic": "encrypted",
    "none": "not masked",
}


class RoundHandler:
    """Follows the coordinator's instructions in each of a job's sums, and reports its status.

    `broken` is what a probe of the task found. `give_up` is called when the site must leave.
    """

    def __init__(
        self,
        context: SiteContext,
        study: Study,
        gate: Gate,
        worker: Supervisor,
        units: int,
        broken: Failure | None,
        policy: Policy,
        last_number: int,
        log: Log,
        give_up: Callable[[Reason], None],
    ) -> None:
        self.inputs = Inputs(study)
        self._context = context
        self._study = study
        self._gate = gate
        self._compression = SiteCompression(context.identity.name, study.compressor)
        self._worker = worker
        self._units = units
        self._broken = broken
        self._has_declared = False
        self._off_duty = partial(context.availability.resting, policy, study.queries.values())
        self._has_room = True
        self._take_round = partial(context.availability.take_round, policy)
        self._said_resting: list[str] = []
        self._log = log
        self._give_up = give_up
        self._last_number = self._leased = last_number
        self._verifier = PlanVerifier(
            context.identity, context.federation, study, last_number, self._claim
        )
        self._client: SecAggClient | None = None
        self._sending: asyncio.Task[None] | None = None
        self._cleared = asyncio.Event()
        # A result that has not left yet, and what it was computed from. It outlives an aborted sum.
        self._draft: tuple[object, asyncio.Task[Floats]] | None = None
        self._failures = 0

    def status(self) -> SiteStatus:
        self._said_resting = self._resting()
        return SiteStatus(
            resting=self._said_resting,
            decision=DECISION_ACCEPTED,
            reason=None if self._has_room else NO_ROOM,
            epsilon=self._gate.epsilon,
            noise_multipliers=self._gate.allowed(),
            last_number=self._last_number,
        )

    def review(self) -> None:
        """Say so if the site's availability has changed."""
        had_room = self._has_room
        self._has_room = had_room or self._can_write()
        if self._resting() != self._said_resting or self._has_room != had_room:
            self._post_status()

    def receive(self, instruction: Instruction) -> None:
        try:
            self._follow(instruction)
        except Exception as error:
            self.leave_sum()
            self._fail(instruction.number, error)

    def leave_sum(self) -> None:
        if self._sending:
            self._sending.cancel()
        self._client = self._sending = None

    def _resting(self) -> list[str]:
        """The queries that the site would not answer now.

        With a full disk that is all of them, or its peers would pay for sum after sum in vain.
        """
        return self._off_duty() if self._has_room else [*self._study.queries]

    def _can_write(self) -> bool:
        try:
            require_room(self._context.folder.path, _LEDGER_ROOM_BYTES)
            self._context.ledger.note(self._study.id, last_number=self._leased + 1)
        except StorageError:
            return False
        self._leased += 1
        return True

    def _follow(self, instruction: Instruction) -> None:
        step, client = instruction.WhichOneof("step"), self._client
        if step == "send_keys":
            self._offer_keys(instruction.number)
        elif step == "plan":
            self.leave_sum()
            self._client = client = self._verifier.join(instruction.plan)
            self._context.trust.check_plan(client.plan)
            if set(client.plan.queries).intersection(self._resting()):
                raise RefusalError("availability", "this site is resting")
            requests = self._gate.admit(client.plan)
            self._post(client.start())
            self._cleared = asyncio.Event()
            self._sending = asyncio.create_task(self._send(client, requests))
        elif client is None or instruction.number != client.plan.number:
            return  # Of a sum that this site has left.
        elif step == "abort":
            self.leave_sum()
        else:
            self._post(client.receive(instruction))
        if self._client and self._client.may_upload:
            self._cleared.set()

    async def _send(self, client: SecAggClient, requests: list[Request]) -> None:
        plan, link, cleared = client.plan, self._context.link, self._cleared
        try:
            inputs = {item.name: item for item in await self.inputs.named(plan.inputs)}
            vector = await self._compute(requests, inputs)
            await cleared.wait()
            self._draft = None
            is_update = self._study.queries[requests[0].query].update is not None
            if is_update:
                self._take_round()
            release = partial(self._release, plan, vector, inputs, is_update)
            # The ledger must reach the disk. Simulated sites take turns, so they need no thread.
            pieces = await asyncio.to_thread(release) if self._context.timers else release()
            chunks = fixed_point.chunks(pieces, client.stride)
            training = self._study.job.training
            if is_update and (training.keep_local or training.keep_optimizer_state):
                await asyncio.shield(self._worker.commit())
            self._post_status()
            while not client.uploaded:
                await link.room(len(plan.roster))
                for message in await off_loop(len(vector), _mask, client, chunks):
                    self._post(message)
            self._draw_ahead(plan)
        except Exception as error:
            self._client = self._draft = None
            self._fail(plan.number, error)
        else:
            self._failures = 0
            spent = (
                f"epsilon {epsilon_text(self._gate.epsilon)}"
                if self._study.job.privacy.enabled
                else "no DP"
            )
            self._log.info(
                f"round {plan.round} | sent {' and '.join(plan.queries)}, "
                f"{_HIDDEN[self._study.job.aggregation.protocol]}, "
                f"{len(plan.roster)} sites | {spent}"
            )

    def _release(
        self, plan: Plan, vector: Floats, inputs: Mapping[str, PublicInput], is_update: bool
    ) -> Iterator[Array]:
        if is_update:
            arrays = {name: item.data for name, item in inputs.items()}
            vector = self._compression.before_gate(plan, vector, arrays)
        return self._compression.after_gate(plan, self._gate.release(plan, vector))

    async def _compute(self, requests: list[Request], inputs: Mapping[str, PublicInput]) -> Floats:
        """The answers to a plan's queries, end to end."""
        if len(requests) == 1:
            return await self._answer(requests[0], inputs)
        # The worker's result is only borrowed, until its next call.
        return np.concatenate([(await self._answer(it, inputs)).copy() for it in requests])

    async def _answer(self, request: Request, inputs: Mapping[str, PublicInput]) -> Floats:
        query = self._study.queries[request.query]
        own = query.update.compressor.inputs if query.update else {}  # The daemon uses these.
        needed = [inputs[name] for name in query.inputs if name not in own]
        source = request, [item.digest for item in needed]
        if self._draft and self._draft[0] != source:
            # One piece of work at a time, however many plans come meanwhile.
            await asyncio.wait([self._draft[1]])
            self._draft = None
        if self._draft is None:
            length = query.computed_length(request.parameters({}))
            self._draft = source, self._worker.compute(needed, request, length)
        return await asyncio.shield(self._draft[1])

    def _draw_ahead(self, plan: Plan) -> None:
        """Draw the next sum's noise while the coordinator opens this one and steps the model."""
        if plan.noise_multipliers and (length := fixed_point.length(plan)) > STRIDE:
            asyncio.get_running_loop().run_in_executor(None, self._gate.noise.draw_ahead, length)

    def _offer_keys(self, number: int) -> None:
        declared = self._gate.declare(self._units)
        if not self._has_declared:
            self._has_declared = True
            self._post_status()
        if self._broken and self._gate.surely_has(_LEAST_UNITS_TO_FAIL):
            self._failures = _MAX_FAILURES_IN_A_ROW
            raise self._broken.error()
        keys = self._verifier.offer_keys(declared, self._gate.declared_noise)
        self._post(Contribution(number=number, keys=keys))

    def _post_status(self) -> None:
        self._context.post_ledger()
        self._context.link.post(ConnectRequest(job_id=self._study.id, status=self.status()))

    def _claim(self, number: int) -> None:
        if number > self._leased:
            self._context.ledger.note(self._study.id, last_number=number + _NUMBER_LEASE)
            self._leased = number + _NUMBER_LEASE
        self._last_number = number

    def _post(self, contribution: Contribution | None) -> None:
        if contribution is not None:
            frame = partial(ConnectRequest, job_id=self._study.id, contribution=contribution)
            self._context.link.post_later(frame, contribution.ByteSize())

    def _fail(self, number: int, error: Exception) -> None:
        reason = report_failure(error, self._log, f"left sum {number}")
        if isinstance(error, StorageError):
            self._has_room = False
        self._post_status()
        self._post(Contribution(number=number, failure=reason))
        self._failures += isinstance(error, WorkError)
        if self._failures >= _MAX_FAILURES_IN_A_ROW:
            self._give_up(reason)


def _mask(client: SecAggClient, chunks: Iterator[Array]) -> list[Contribution]:
    """The next few messages, made while the last few are being sent."""
    messages: list[Contribution] = []
    most = _CHUNKS_AT_ONCE if len(client.plan.roster) <= _FEW_SITES else 1
    while len(messages) < most and client.may_upload:
        messages.append(client.upload(next(chunks)))
    if not messages:
        raise ProtocolError("the sum ended during the upload")
    return messages
