"""A site's entry to secure aggregation: issuing keys, and checking a plan before they are used."""

from collections.abc import Callable

from google.protobuf.message import DecodeError

from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Federation, Identity
from blindsum_common.secagg import layout
from blindsum_common.secagg.keys import JobKeys, KeyChecker, plan_hash
from blindsum_common.secagg.layout import SumTerms
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.settings.aggregation import MAX_SITES
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys


class PlanVerifier:
    """Holds one site's keys for one job, and checks each plan before they are used.

    `claim` is called with a sum's number before the site joins it, so that the caller can remember
    it across a restart; `last_number` is the highest that may have been used before.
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
        self._checker = KeyChecker(federation, terms.digest)
        self._keys: JobKeys | None = None

    def offer_keys(self, units: int, units_noise: float = 0.0) -> SiteKeys:
        """Return this site's public keys, which are made the first time, with its declared size."""
        if self._keys is None:
            self._keys = JobKeys(
                self._identity, self._federation, self._terms.digest, units, units_noise
            )
        return self._keys.public

    def join(self, serialised_plan: bytes) -> SecAggClient:
        """Check a plan, and return this site's side of it. Its number will serve no other plan."""
        plan = parse_plan(serialised_plan)
        if self._keys is None:
            raise ProtocolError("this site has sent no keys")
        if not self._last_number < plan.number < 2**62:
            raise ProtocolError(f"sum numbers only rise, and {plan.number} may have been used")
        self._claim(plan.number)
        self._last_number = plan.number
        check_roster(plan, self._keys.public, self._terms, self._checker)
        self._check_terms(plan)
        make = protocol_of(self._terms.job, all_or_nothing=plan.all_or_nothing).client
        return make(plan, plan_hash(serialised_plan), self._keys, self._identity)

    def _check_terms(self, plan: Plan) -> None:
        terms = self._terms
        queries = layout.queries_in(terms, plan)
        if plan.round > terms.job.training.rounds:
            raise ProtocolError("the job has no such sum")
        if [item.name for item in plan.inputs] != layout.input_names(queries):
            raise ProtocolError("the plan does not name this sum's inputs")
        if (expected := layout.complete(terms, plan)) == plan:
            return
        for field in Plan.DESCRIPTOR.fields:
            if getattr(plan, field.name) != getattr(expected, field.name):
                raise ProtocolError(f"the plan's {field.name} is not what follows from the job")


def parse_plan(serialised: bytes) -> Plan:
    try:
        return Plan.FromString(serialised)
    except DecodeError:
        raise ProtocolError("the plan is malformed") from None


def check_roster(plan: Plan, own: SiteKeys, terms: SumTerms, checker: KeyChecker) -> None:
    """Raise ProtocolError unless the roster is of distinct sites, with `own` among them once."""
    roster, named = [*plan.roster], terms.job.sites
    if len(roster) > MAX_SITES:
        raise ProtocolError(f"the roster is over the limit of {MAX_SITES} sites")
    if not len(roster) == len({k.site for k in roster}) == len({k.identity for k in roster}):
        raise ProtocolError("a site is on the roster twice")
    if named is not None and not {keys.site for keys in roster} <= set(named):
        raise ProtocolError("the roster has a site that the job does not name")
    if [keys for keys in roster if keys.job_key == own.job_key] != [own]:
        raise ProtocolError("this site's own keys are not on the roster exactly once")
    for keys in roster:
        checker.check(keys)
