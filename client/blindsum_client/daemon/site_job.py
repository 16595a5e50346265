"""One job at one site, from the offer to its end."""

import asyncio
import functools
import shutil
from pathlib import Path

from blindsum_client.context import SiteContext
from blindsum_client.daemon import admission
from blindsum_client.daemon.round_handler import RoundHandler
from blindsum_client.executors.interface import Failure, Prepared, Setup
from blindsum_client.policy.rules import Policy, RefusalError, load_policy
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Account, BudgetError, Dataset
from blindsum_client.reasons import report_failure
from blindsum_client.vertical.handler import PartyHandler
from blindsum_client.vertical.split_learning import PartyContext
from blindsum_client.worker.supervisor import Supervisor
from blindsum_common.errors import InputError
from blindsum_common.hashing import digest
from blindsum_common.job.study import Study
from blindsum_common.storage.files import private_folder
from blindsum_common.tasks.bundle import write_bundle
from blindsum_common.text import listing
from blindsum_common.v1 import site_pb2
from blindsum_common.v1.site_pb2 import ConnectRequest, SiteStatus
from blindsum_common.v1.sum_pb2 import Reason

POLL_SECONDS = 0.5


class SiteJob:
    """Decides on an offered job, starts its worker, and hands its sums to a handler."""

    def __init__(self, context: SiteContext, study: Study) -> None:
        self.study = study
        self.handler: RoundHandler | PartyHandler | None = None
        self._context = context
        self._log = context.log.bind(job=study.id)
        self._status: SiteStatus | None = None
        self._worker: Supervisor | None = None
        self._units: int | None = None
        self._broken: Failure | None = None
        self._withdrawal: asyncio.Future[Reason] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Take part until cancelled at the job's end. It returns if the site refuses or leaves."""
        try:
            try:
                await self._accept()
                while not (await asyncio.wait([self._withdrawal], timeout=POLL_SECONDS))[0]:
                    self._require_consent()
                    if isinstance(self.handler, RoundHandler):
                        self.handler.review()
                reason = self._withdrawal.result()
                self._log.warning("withdrew from the job")
            except Exception as error:
                reason = report_failure(error, self._log, "refused")
            self._report(SiteStatus(decision=site_pb2.DECISION_REFUSED, reason=reason))
        finally:
            handler, self.handler = self.handler, None
            if handler:
                handler.leave_sum()
            if self._worker:
                await self._worker.close()

    def repeat_status(self) -> None:
        """Send the site's status again, for a coordinator that has forgotten it."""
        if status := self.handler.status() if self.handler else self._status:
            self._context.link.post(ConnectRequest(job_id=self.study.id, status=status))

    async def _accept(self) -> None:
        context, study, job = self._context, self.study, self.study.job
        terms = await asyncio.to_thread(admission.Terms.of, job)
        while not (admitted := self._admit(terms)):
            await asyncio.sleep(POLL_SECONDS)
        policy, dataset, account = admitted
        self._report(SiteStatus(decision=site_pb2.DECISION_PREPARING))
        folder = private_folder(private_folder(context.folder.jobs) / study.id)
        seconds = job.timeout if context.timers else None
        by_place = account.split_by_place
        split_key = account.split_key if by_place else context.folder.validation_secret()
        setup = worker_setup(context.identity.name, study, dataset, folder, account.split_key)
        setup = setup.model_copy(
            update={"ranks": policy.ranks, "split_key": split_key.hex(), "split_by_place": by_place}
        )
        verify = functools.partial(self._verify, policy)
        self._worker = Supervisor(context.workers, setup, seconds, verify)
        await self._worker.start()
        worker, units, log = self._worker, self._units or 0, self._log
        if job.vertical:
            party_context = PartyContext(
                context, study, job.vertical, worker, units, policy.min_overlap, log
            )
            self.handler = PartyHandler(party_context, self._give_up)
        else:
            name, speed = context.identity.name, policy.examples_per_second
            gate = Gate(name, study, terms.calibration, context.ledger, account, speed)
            self.handler = RoundHandler(
                context,
                study,
                gate,
                worker,
                units,
                self._broken,
                policy,
                account.last_number,
                log,
                self._give_up,
            )
        cost = f"epsilon {account.epsilon:.4g} reserved" if account.protects else "no guarantee"
        self._log.info(f'accepted "{job.name}" on dataset "{job.dataset}": {cost}')
        self.repeat_status()

    def _admit(self, terms: admission.Terms) -> tuple[Policy, Dataset, Account] | None:
        """Reserve the job's cost, or return None if the site's administrator may yet allow that."""
        context, study = self._context, self.study
        self._require_consent()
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
        account = context.ledger.account(study.id)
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
            if account is None:
                account = admission.new_account(study, terms, budget)
                account = context.ledger.reserve(account, terms.calibration, budget.dataset.unit)
                context.post_ledger()
        except BudgetError as error:
            shown = policy.show_datasets and policy.show_budgets
            raise (error if shown else RefusalError(error.rule, error.discreet)) from None
        return policy, budget.dataset, account

    def _require_consent(self) -> None:
        if (self._context.folder.withdrawn / self.study.id).exists():
            raise RefusalError("withdrawn", "the site's administrator withdrew it from the job")

    def _ask(self, wanted: str) -> None:
        self._context.approvals.ask(wanted, self.study)
        reason = Reason(rule="approval", detail=f"waits for approval of {wanted}")
        if self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=reason)):
            self._log.info(
                f'"{self.study.job.name}" waits for approval. Read it with '
                f"`blindsum client approve {self._context.folder.path} {wanted} --show`"
            )

    def _await_confirmation(self, partners: list[str]) -> None:
        names = listing(partners, 5)
        reason = Reason(rule="trust", detail=f"has not confirmed {names}")
        if self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=reason)):
            self._log.warning(
                f'"{self.study.job.name}" is a vertical job, and waits until you have confirmed '
                f"{names}. Start with `blindsum client trust {self._context.folder.path}`"
            )

    def _verify(self, policy: Policy, prepared: Prepared) -> None:
        if prepared.broken and (
            policy.allow_exact_failures or not self.study.job.privacy.per_example
        ):
            raise prepared.broken.error()
        account = self._context.ledger.account(self.study.id)
        begun = account and (account.released or account.last_number)
        if account and begun and account.fingerprint != prepared.fingerprint:
            raise RefusalError("data changed", "the site's dataset changed during the job")
        may_be_empty = self.study.job.privacy.enabled or self.study.job.filters_rows
        if not prepared.units and not may_be_empty:
            why = "the dataset has no usable rows to train on"
            if (schema := self.study.job.task.schema_at("")) and schema.target:
                why += f": check that {schema.target[:100]!r} has the values that the job describes"
            raise RefusalError("data", why)
        if self._units is None:
            for warning in prepared.warnings:
                self._log.warning(warning)
            if broken := prepared.broken:
                self._log.warning(broken.message, exception=broken.trace)
            # What was seen only on the rows may turn on one of them, however large the site.
            self._broken = None if broken and broken.kind == "rows" else broken
        self._context.ledger.note(self.study.id, fingerprint=prepared.fingerprint)
        self._units = prepared.units

    def _give_up(self, reason: Reason) -> None:
        if not self._withdrawal.done():
            self._withdrawal.set_result(reason)

    def _report(self, status: SiteStatus) -> bool:
        """Tell the coordinator of a new status. False if it is the old one."""
        if status == self._status:
            return False
        self._status = status
        self._context.link.post(ConnectRequest(job_id=self.study.id, status=status))
        return True


def worker_setup(
    site: str, study: Study, dataset: Dataset, folder: Path, split_key: bytes
) -> Setup:
    """Lay out a job's folder. Of what an earlier daemon left there, only the local state stays."""
    state = private_folder(folder / "state")
    for leftover in set(folder.iterdir()) - {state}:
        shutil.rmtree(leftover)
    write_bundle(study.package.files, private_folder(folder / "code"))
    return Setup(
        site=site,
        job=study.package.job,
        manifest=study.package.manifest,
        code=folder / "code",
        state=state,
        data=Path(dataset.path or ""),
        person=dataset.person,
        registration=dataset.registration,
        code_hash=study.code_hash or "",
        split_key=split_key.hex(),
        data_key=digest("seed of the data", split_key).hex(),
    )
