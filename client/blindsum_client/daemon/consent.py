"""Holding an offered job until the site's policy, budget and administrator all allow it."""

from collections.abc import Callable

from blindsum_client.context import SiteContext
from blindsum_client.daemon import admission
from blindsum_client.policy.rules import Policy, RefusalError, load_policy
from blindsum_client.privacy.ledger import Account, Budget, BudgetError, Dataset
from blindsum_common.errors import InputError
from blindsum_common.job.study import Study
from blindsum_common.runtime.log import Log
from blindsum_common.text import listing
from blindsum_common.v1 import site_pb2
from blindsum_common.v1.site_pb2 import SiteStatus
from blindsum_common.v1.sum_pb2 import Reason


class Consent:
    """A site's consent to one job. `report` sends a status, and returns whether it was new."""

    def __init__(
        self, context: SiteContext, study: Study, report: Callable[[SiteStatus], bool], log: Log
    ) -> None:
        self._context = context
        self._study = study
        self._report = report
        self._log = log

    def admit(self, terms: admission.Terms) -> tuple[Policy, Dataset, Account] | None:
        """Reserve the job's cost, or return None if the site's administrator may yet allow that."""
        context, study = self._context, self._study
        self._require_not_withdrawn()
        account = context.ledger.account(study.id)
        if declined := self._declined():
            if account:
                raise RefusalError(declined.rule, declined.detail)
            # The job is kept, so that the site can still join if the decline is undone.
            if self._report(SiteStatus(decision=site_pb2.DECISION_REFUSED, reason=declined)):
                self._log.info(f"refused (declined): {declined.detail}")
            return None
        if study.job.vertical and context.identity.name not in study.job.vertical.parties:
            raise RefusalError("parties", "this site is not a party to the job")
        budget = context.ledger.budget(study.job.dataset)
        if budget is None or budget.dataset.path is None:
            self._report(SiteStatus(decision=site_pb2.DECISION_NO_DATASET))
            return None
        try:
            policy = load_policy(context.folder.policy)
        except (InputError, OSError) as error:
            self._log.error(str(error))
            raise RefusalError("policy", "this site's policy file cannot be read") from None
        try:
            admission.check(study, context.identity.name, terms, policy, budget, account)
            partners = [*study.job.vertical.parties] if study.job.vertical else []
            if partners and (strangers := context.trust.unconfirmed(partners)):
                self._await_confirmation(strangers)
                return None
            wanted = admission.approval_needed(study, policy)
            if wanted and not context.approvals.is_approved(wanted):
                self._ask(wanted)
                return None
            return policy, budget.dataset, account or self._reserve(terms, budget)
        except BudgetError as error:
            shown = policy.show_datasets and policy.show_budgets
            raise (error if shown else RefusalError(error.rule, error.discreet)) from None

    def require(self) -> None:
        """Raise RefusalError if the administrator has taken the site out of an admitted job."""
        self._require_not_withdrawn()
        if declined := self._declined():  # It was declined just as it was being admitted.
            raise RefusalError(declined.rule, declined.detail)

    def _require_not_withdrawn(self) -> None:
        if (self._context.folder.withdrawn / self._study.id).exists():
            raise RefusalError("withdrawn", "the site's administrator withdrew it from the job")

    def _declined(self) -> Reason | None:
        why = self._context.approvals.why_declined(self._study.id)
        if why is None:
            return None
        detail = "the site's administrator declined the job"
        return Reason(rule="declined", detail=f"{detail}: {why}" if why else detail)

    def _reserve(self, terms: admission.Terms, budget: Budget) -> Account:
        study, job = self._study, self._study.job
        account = admission.new_account(study, terms, budget)
        account = self._context.ledger.reserve(
            account,
            terms.calibration,
            budget.dataset.unit,
            name=job.name,
            submitter=study.package.submitter,
            purpose=job.purpose,
            dataset=job.dataset,
            code=study.code_hash,
            protects=account.protects,
            epsilon=account.epsilon,
            delta=account.delta,
        )
        self._context.post_ledger()
        return account

    def _ask(self, wanted: str) -> None:
        self._context.approvals.ask(wanted, self._study)
        reason = Reason(rule="approval", detail=f"waits for approval of {wanted}")
        if self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=reason)):
            self._log.info(
                f'"{self._study.job.name}" waits for approval. Read it with '
                f"`blindsum client approve {self._context.folder.path} {wanted} --show`"
            )

    def _await_confirmation(self, partners: list[str]) -> None:
        names = listing(partners, 5)
        reason = Reason(rule="trust", detail=f"has not confirmed {names}")
        if self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=reason)):
            self._log.warning(
                f'"{self._study.job.name}" is a vertical job, and waits until you have confirmed '
                f"{names}. Start with `blindsum client trust {self._context.folder.path}`"
            )
