"""One job at one site, from the offer to its end."""

import asyncio
import functools
import shutil
from pathlib import Path

from blindsum.bundle import write_bundle
from blindsum.errors import InputError
from blindsum.files import private_folder
from blindsum.hashing import digest
from blindsum.job.table import TableTask
from blindsum.study import Study
from blindsum.text import listing
from blindsum.v1 import site_pb2
from blindsum.v1.site_pb2 import ConnectRequest, Standing
from blindsum.v1.sum_pb2 import Reason
from blindsum_client import admission
from blindsum_client.contributing import Contributing
from blindsum_client.gate import Gate
from blindsum_client.ledger import Account, BudgetError, Dataset
from blindsum_client.policy import Policy, RefusalError, load_policy
from blindsum_client.premises import Premises
from blindsum_client.reasons import report
from blindsum_client.vertical.course import Seating
from blindsum_client.vertical.party import Party
from blindsum_client.work import Failure, Prepared, Setup
from blindsum_client.worker.supervisor import Supervisor

POLL_SECONDS = 0.5


class Participation:
    def __init__(self, premises: Premises, study: Study) -> None:
        self.study = study
        self.contributing: Contributing | Party | None = None
        self._premises = premises
        self._log = premises.log.bind(job=study.id)
        self._standing: Standing | None = None
        self._worker: Supervisor | None = None
        self._units: int | None = None
        self._broken: Failure | None = None
        self._withdrawal: asyncio.Future[Reason] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Returns if the site refuses or withdraws. Otherwise it is cancelled when the job ends."""
        try:
            try:
                await self._accept()
                while not (await asyncio.wait([self._withdrawal], timeout=POLL_SECONDS))[0]:
                    self._require_consent()
                    if isinstance(self.contributing, Contributing):
                        self.contributing.review()
                reason = self._withdrawal.result()
                self._log.warning("withdrew from the job")
            except Exception as error:
                reason = report(error, self._log, "refused")
            self._stand(Standing(stance=site_pb2.STANCE_REFUSED, reason=reason))
        finally:
            contributing, self.contributing = self.contributing, None
            if contributing:
                contributing.leave_sum()
            if self._worker:
                await self._worker.close()

    def repeat_standing(self) -> None:
        """For a coordinator that has forgotten it."""
        if standing := self.contributing.standing() if self.contributing else self._standing:
            self._premises.link.post(ConnectRequest(job_id=self.study.id, standing=standing))

    async def _accept(self) -> None:
        premises, study, job = self._premises, self.study, self.study.job
        terms = await asyncio.to_thread(admission.Terms.of, job)
        while not (admitted := self._admit(terms)):
            await asyncio.sleep(POLL_SECONDS)
        policy, dataset, account = admitted
        self._stand(Standing(stance=site_pb2.STANCE_PREPARING))
        folder = private_folder(private_folder(premises.folder.jobs) / study.id)
        seconds = job.timeout if premises.timers else None
        by_place = account.split_by_place
        split_key = account.split_key if by_place else premises.folder.validation_secret()
        setup = worker_setup(premises.identity.name, study, dataset, folder, account.split_key)
        setup = setup.model_copy(
            update={"ranks": policy.ranks, "split_key": split_key.hex(), "split_by_place": by_place}
        )
        verify = functools.partial(self._verify, policy)
        self._worker = Supervisor(premises.workers, setup, seconds, verify)
        await self._worker.start()
        worker, units, log = self._worker, self._units or 0, self._log
        if job.vertical:
            seating = Seating(premises, study, job.vertical, worker, units, policy.min_overlap, log)
            self.contributing = Party(seating, self._give_up)
        else:
            name, speed = premises.identity.name, policy.examples_per_second
            gate = Gate(name, study, terms.calibration, premises.ledger, account, speed)
            self.contributing = Contributing(
                premises,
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
        self.repeat_standing()

    def _admit(self, terms: admission.Terms) -> tuple[Policy, Dataset, Account] | None:
        """Reserve the job's cost, or return None if the site's administrator may yet allow that."""
        premises, study = self._premises, self.study
        self._require_consent()
        if study.job.vertical and premises.identity.name not in study.job.vertical.parties:
            raise RefusalError("parties", "this site is not a party to the job")
        budget = premises.ledger.budget(study.job.dataset)
        if budget is None or budget.dataset.path is None:
            self._stand(Standing(stance=site_pb2.STANCE_NO_DATASET))
            return None
        try:
            policy = load_policy(premises.folder.policy)
        except (InputError, OSError) as error:
            self._log.error(str(error))
            raise RefusalError("policy", "this site's policy file cannot be read") from None
        account = premises.ledger.account(study.id)
        try:
            admission.check(study, premises.identity.name, terms, policy, budget, account)
            partners = [*study.job.vertical.parties] if study.job.vertical else []
            if partners and (strangers := premises.trust.unconfirmed(partners)):
                self._await_confirmation(strangers)
                return None
            wanted = admission.approval_needed(study, policy)
            if wanted and not premises.approvals.is_approved(wanted):
                self._ask(wanted)
                return None
            if account is None:
                account = admission.new_account(study, terms, budget)
                account = premises.ledger.reserve(account, terms.calibration, budget.dataset.unit)
                premises.post_ledger()
        except BudgetError as error:
            shown = policy.show_datasets and policy.show_budgets
            raise (error if shown else RefusalError(error.rule, error.discreet)) from None
        return policy, budget.dataset, account

    def _require_consent(self) -> None:
        if (self._premises.folder.withdrawn / self.study.id).exists():
            raise RefusalError("withdrawn", "the site's administrator withdrew it from the job")

    def _ask(self, wanted: str) -> None:
        self._premises.approvals.ask(wanted, self.study)
        reason = Reason(rule="approval", detail=f"waits for approval of {wanted}")
        if self._stand(Standing(stance=site_pb2.STANCE_PENDING, reason=reason)):
            self._log.info(
                f'"{self.study.job.name}" waits for approval. Read it with '
                f"`blindsum client approve {self._premises.folder.path} {wanted} --show`"
            )

    def _await_confirmation(self, partners: list[str]) -> None:
        names = listing(partners, 5)
        reason = Reason(rule="trust", detail=f"has not confirmed {names}")
        if self._stand(Standing(stance=site_pb2.STANCE_PENDING, reason=reason)):
            self._log.warning(
                f'"{self.study.job.name}" is a vertical job, and waits until you have confirmed '
                f"{names}. Start with `blindsum client trust {self._premises.folder.path}`"
            )

    def _verify(self, policy: Policy, prepared: Prepared) -> None:
        if prepared.broken and (
            policy.allow_exact_failures or not self.study.job.privacy.per_example
        ):
            raise prepared.broken.error()
        account = self._premises.ledger.account(self.study.id)
        begun = account and (account.released or account.last_number)
        if account and begun and account.fingerprint != prepared.fingerprint:
            raise RefusalError("data changed", "the site's dataset changed during the job")
        if not prepared.units and not self.study.job.privacy.enabled:
            task, why = self.study.job.task, "the dataset has no usable rows to train on"
            if isinstance(task, TableTask):
                why += f": check that {task.target[:100]!r} has the values that the job describes"
            raise RefusalError("data", why)
        if self._units is None:
            for warning in prepared.warnings:
                self._log.warning(warning)
            if broken := prepared.broken:
                self._log.warning(broken.message, exception=broken.trace)
            # What was seen only on the rows may turn on one of them, however large the site.
            self._broken = None if broken and broken.kind == "rows" else broken
        self._premises.ledger.note(self.study.id, fingerprint=prepared.fingerprint)
        self._units = prepared.units

    def _give_up(self, reason: Reason) -> None:
        if not self._withdrawal.done():
            self._withdrawal.set_result(reason)

    def _stand(self, standing: Standing) -> bool:
        """Tell the coordinator of a new position. False if it is the old one."""
        if standing == self._standing:
            return False
        self._standing = standing
        self._premises.link.post(ConnectRequest(job_id=self.study.id, standing=standing))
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
