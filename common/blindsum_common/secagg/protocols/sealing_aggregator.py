"""What every hiding protocol does at the coordinator: hear complaints, and collect signatures."""

from collections import Counter

from blindsum_common.membership.identity import check_signature
from blindsum_common.secagg.keys import plan_hash, survivors_statement
from blindsum_common.secagg.protocols.aggregator import Aggregator, Spool
from blindsum_common.v1.sum_pb2 import Agreements, Contribution, Instruction, Plan, SiteList


class SealingAggregator(Aggregator):
    _always_signs = True

    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool)
        self._hash = plan_hash(self.serialised_plan)
        self._roster = {keys.site: keys for keys in plan.roster}
        self._index = {site: index for index, site in enumerate(self._roster)}
        self._signatures: dict[str, bytes] = {}
        self._complaints: dict[str, set[str]] = {}
        self._opened: set[str] = set()  # Those whose opening is whole.

    def receive(self, site: str, contribution: Contribution) -> None:
        may_complain = self.phase in self.long_phases and site in self.waiting
        complains = contribution.number == self.plan.number and contribution.complaint.sites
        if complains and may_complain:
            accused = set(contribution.complaint.sites) & self._roster.keys()
            self._complaints[site] = accused
            self.drop(site, f"could not unseal the shares of {', '.join(sorted(accused))}")
        else:
            super().receive(site, contribution)

    @property
    def hopeless(self) -> bool:
        if self.phase == "shares":  # Nobody uploads without shares from the whole roster.
            return bool(self.dropped)
        if self.phase in ("opening", "done"):  # A site that has answered is free to go.
            return len(self._opened) + len(self.waiting) < self.plan.threshold
        return super().hopeless

    @property
    def at_fault(self) -> set[str]:
        # One site's word against another's settles nothing; two against one does.
        counts = Counter(site for accused in self._complaints.values() for site in accused)
        dealers = {site for site, count in counts.items() if count > 1}
        wronged = {site for site, accused in self._complaints.items() if accused & dealers}
        return (super().at_fault - wronged) | dealers

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase != "agreement":
            return super()._take(site, contribution)
        statement = survivors_statement(self._hash, self.survivors)
        identity = self._roster[site].identity
        check_signature(identity, contribution.agreement, statement, "the survivors")
        self._signatures[site] = contribution.agreement
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        number = self.plan.number
        if self.phase == "upload":
            self.phase = "agreement" if self.dropped or self._always_signs else "opening"
            survivors = SiteList(sites=self.survivors)
            return self._tell_all(Instruction(number=number, survivors=survivors))
        if self.phase == "agreement":
            self.phase = "opening"
            agreements = Agreements(signatures=self._signatures)
            return self._tell_all(Instruction(number=number, agreements=agreements))
        return super()._next_phase()
