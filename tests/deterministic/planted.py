"""Bugs that are planted on purpose, to show that the simulation finds such bugs."""

import asyncio

from blindsum_client.privacy.gate import Gate
from blindsum_common.secagg.protocols.uploads import RunningTotal
from blindsum_common.secagg.verifier import PlanVerifier
from blindsum_server.aggregation.cohort import Cohort
from blindsum_server.aggregation.secagg_round import SecAggRound


def charge_after_sending(patch):
    """A site charges its ledger for an upload a moment after sending it."""
    charge = Gate._charge

    def later(gate, part, mechanism, what, plan):
        if plan is None:
            charge(gate, part, mechanism, what, plan)
        else:
            asyncio.get_running_loop().call_later(1e-6, charge, gate, part, mechanism, what, plan)

    patch.setattr(Gate, "_charge", later)


def reuse_sum_numbers(patch):
    """A restarted coordinator counts on from its checkpoint, and sites do not object."""
    join, take_number = PlanVerifier.join, Cohort.take_number

    def join_any(verifier, plan):
        verifier._last_number = 0
        return join(verifier, plan)

    def take_next(cohort):
        cohort._used = 0
        return take_number(cohort)

    patch.setattr(PlanVerifier, "join", join_any)
    patch.setattr(Cohort, "take_number", take_next)


def keep_a_dropouts_upload(patch):
    """The upload of a site that drops out before the survivors are named stays in the total."""
    patch.setattr(RunningTotal, "subtract", lambda *_: None)


def go_on_before_storing(patch):
    """The coordinator asks for the next sum while it still stores the last."""
    run = SecAggRound.run

    async def at_once():
        """Wait for nothing."""

    patch.setattr(SecAggRound, "run", lambda it, draft, _: run(it, draft, at_once))


BUGS = {
    bug.__name__: bug
    for bug in (
        charge_after_sending,
        reuse_sum_numbers,
        keep_a_dropouts_upload,
        go_on_before_storing,
    )
}
