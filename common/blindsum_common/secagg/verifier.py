"""A site's entry to secure aggregation: issuing keys, and checking a plan before they are used."""

from collections.abc import Callable

from google.protobuf.message import DecodeError

from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Federation, Identity
from blindsum_common.secagg import layout
from blindsum_common.secagg.keys import SumKeys, check_keys, plan_hash
from blindsum_common.secagg.layout import SumTerms
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.v1.sum_pb2 import Contribution, Plan


class PlanVerifier:
    """Issues one site's keys for one job, and checks each plan before they are used.

    `claim` is called with each sum number before keys are signed for it, so that the caller can
    remember it across a restart; `last_number` is the highest that may have been used before.
    """

    def __init__(
        self,
        identity: Identity,
        federation: Federation,
        terms: SumTerms,
        last_number: int,
        claim: Callable[[int], None],
    ) -> None:
        self._identity = identity
        self._federation = federation
        self._terms = terms
        self._last_number = last_number
        self._claim = claim
        self._unused: SumKeys | None = None

    def offer_keys(self, number: int, units: int) -> Contribution:
        if self._unused is None or self._unused.number != number:
            if not self._last_number < number < 2**62:
                raise ProtocolError(f"sum numbers only rise, and {number} may have been used")
            self._claim(number)
            self._last_number = number
            self._unused = SumKeys(
                self._identity, self._federation, self._terms.digest, number, units
            )
        return Contribution(number=number, keys=self._unused.public)

    def join(self, serialised_plan: bytes) -> SecAggClient:
        """Check a plan and bind this site's keys to it. They will serve no other."""
        plan = parse_plan(serialised_plan)
        keys = self._unused
        if keys is None or keys.number != plan.number:
            raise ProtocolError(f"this site has no unused keys for sum {plan.number}")
        self._unused = None
        check_roster(plan, keys, self._terms, self._federation)
        self._check_terms(plan)
        make = protocol_of(self._terms.job).client
        return make(plan, plan_hash(serialised_plan), keys, self._identity)

    def _check_terms(self, plan: Plan) -> None:
        terms = self._terms
        queries = layout.queries_in(terms, plan)
        if plan.round > terms.job.training.rounds:
            raise ProtocolError("the job has no such sum")
        if [item.name for item in plan.inputs] != layout.input_names(queries):
            raise ProtocolError("the plan does not name this sum's inputs")
        expected = layout.complete(terms, plan)
        for field in Plan.DESCRIPTOR.fields:
            if getattr(plan, field.name) != getattr(expected, field.name):
                raise ProtocolError(f"the plan's {field.name} is not what follows from the job")


def parse_plan(serialised: bytes) -> Plan:
    try:
        return Plan.FromString(serialised)
    except DecodeError:
        raise ProtocolError("the plan is malformed") from None


def check_roster(plan: Plan, own: SumKeys, terms: SumTerms, federation: Federation) -> None:
    roster, named = plan.roster, terms.job.sites
    if len(roster) > MAX_SITES:
        raise ProtocolError(f"the roster is over the limit of {MAX_SITES} sites")
    if not len(roster) == len({k.site for k in roster}) == len({k.identity for k in roster}):
        raise ProtocolError("a site is on the roster twice")
    if named is not None and not {keys.site for keys in roster} <= set(named):
        raise ProtocolError("the roster has a site that the job does not name")
    peers = [keys for keys in roster if keys != own.public]
    mine = {own.public.mask_key, own.public.seal_key}
    if len(peers) == len(roster) or any(mine & {k.mask_key, k.seal_key} for k in peers):
        raise ProtocolError("this site's own keys are not on the roster exactly once")
    for keys in peers:
        check_keys(keys, federation, terms.digest, plan.number)
