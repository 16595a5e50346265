"""One job at one site, from the offer to its end.

A job reads one version of the data: the one whose fingerprint the ledger noted on acceptance. Its
workers find that in the job's snapshot. While they cannot, or while there is no whole version to
accept, the job is paused. It then starts again from its account, just as after a restart.
"""

import asyncio
import functools
import shutil
from pathlib import Path

from blindsum_client.context import SiteContext
from blindsum_client.daemon import admission
from blindsum_client.daemon.consent import Consent
from blindsum_client.daemon.data_source import DataSource, UnsettledError, source_of
from blindsum_client.daemon.round_handler import RoundHandler
from blindsum_client.datasets.registration import require_columns
from blindsum_client.executors.interface import DATA_FAILURES, Failure, Prepared, Setup, WorkError
from blindsum_client.folder import SNAPSHOT
from blindsum_client.policy.rules import Policy, RefusalError
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Account, Dataset
from blindsum_client.reasons import NO_ROOM, report_failure
from blindsum_client.vertical.handler import PartyHandler
from blindsum_client.vertical.split_learning import PartyContext
from blindsum_client.worker.liveness import WorkerStoppedError
from blindsum_client.worker.supervisor import Supervisor, Worker
from blindsum_common.errors import StorageError
from blindsum_common.hashing import digest
from blindsum_common.job.study import Study
from blindsum_common.storage.files import private_folder
from blindsum_common.tasks.bundle import write_bundle
from blindsum_common.v1 import site_pb2
from blindsum_common.v1.site_pb2 import ConnectRequest, SiteStatus
from blindsum_common.v1.sum_pb2 import Reason

POLL_SECONDS = 0.5
# A paused job looks at its dataset's path less and less often, and tries again when that changes.
# It also tries now and then without a change, since permissions or other files may be the cause.
_LONGEST_POLL_SECONDS, _RETRY_SECONDS = 8.0, 60.0
_ROOM_SECONDS = 5.0
_PAUSED = Reason(rule="data", detail="waits for its data; the site's log has more")
_STOPPED = Reason(rule="worker", detail="its worker process was stopped, and is being replaced")


class SiteJob:
    """Decides on an offered job, starts its worker, and hands its sums to a handler."""

    def __init__(self, context: SiteContext, study: Study) -> None:
        self.study = study
        self.handler: RoundHandler | PartyHandler | None = None
        self._context = context
        self._log = context.log.bind(job=study.id)
        self._consent = Consent(context, study, self._report, self._log)
        self._status: SiteStatus | None = None
        self._worker: Supervisor | None = None
        self._units: int | None = None
        self._broken: Failure | None = None
        self._accepted: str | None = None  # The fingerprint of the job's version of the data.
        self._found = ""  # That of the version that the last worker found.
        self._source = DataSource(Path())
        self._pause_cause = ""
        # Why the site leaves the job, or the error for which it pauses.
        self._interruption: asyncio.Future[Reason | WorkError] = asyncio.Future()

    async def run(self) -> None:
        """Take part until cancelled at the job's end. It returns if the site refuses or leaves."""
        try:
            try:
                while not isinstance(outcome := await self._take_part(), Reason):
                    if isinstance(outcome, StorageError):
                        await self._await_room(outcome)
                    else:
                        await self._pause(outcome)
                reason = outcome
                self._log.warning("withdrew from the job")
            except Exception as error:
                reason = report_failure(error, self._log, "refused")
            self._report(SiteStatus(decision=site_pb2.DECISION_REFUSED, reason=reason))
        finally:
            await self._stand_down()

    def crashed(self, error: WorkError) -> None:
        """Implements `Observer`. The coordinator hears only of a stop, which no row can cause."""
        self._log.warning(f"{error} A new worker takes over.")
        status = self.handler.status() if self.handler else self._status
        if isinstance(error, WorkerStoppedError) and status and not status.reason.rule:
            frame = ConnectRequest(job_id=self.study.id, status=status)
            frame.status.reason.CopyFrom(_STOPPED)
            self._context.link.post(frame)

    def cannot_open(self, error: WorkError) -> None:
        if self.handler and error.kind in DATA_FAILURES:
            self._interrupt(error)

    def silent(self, seconds: float) -> None:
        self._log.warning(
            f"The worker has not answered for {seconds:g} s. If it hangs, kill it and a new one "
            "takes over. Otherwise it has until the job's training.timeout."
        )

    def repeat_status(self) -> None:
        """Send the site's status again, for a coordinator that has forgotten it."""
        if status := self.handler.status() if self.handler else self._status:
            self._context.link.post(ConnectRequest(job_id=self.study.id, status=status))

    async def _take_part(self) -> Reason | WorkError | StorageError:
        """Accept the job and serve it, until a reason to leave or an error to pause for."""
        self._interruption = asyncio.Future()
        try:
            await self._accept()
        except StorageError as error:
            return error
        except WorkError as error:
            if isinstance(error, UnsettledError) or (
                self._accepted and error.kind in DATA_FAILURES
            ):
                return error
            raise
        self._pause_cause = ""
        while not (await asyncio.wait([self._interruption], timeout=POLL_SECONDS))[0]:
            self._consent.require()
            if isinstance(self.handler, RoundHandler):
                self.handler.review()
        return self._interruption.result()

    async def _stand_down(self) -> None:
        handler, self.handler = self.handler, None
        if handler:
            handler.leave_sum()
        if self._worker:
            await self._worker.close()

    async def _await_room(self, error: StorageError) -> None:
        """Say that the job cannot be accepted while the disk is full, and wait a little."""
        await self._stand_down()
        self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=NO_ROOM))
        if str(error) != self._pause_cause:
            self._pause_cause = str(error)
            self._log.error(f"paused: {error}")
        await asyncio.sleep(_ROOM_SECONDS)

    async def _pause(self, error: WorkError) -> None:
        """Say why the job waits, and return when it is worth another try."""
        if self.handler:
            self._status = None
        await self._stand_down()
        context, source = self._context, self._source
        self._report(SiteStatus(decision=site_pb2.DECISION_PENDING, reason=_PAUSED))
        if str(error) != self._pause_cause:
            self._pause_cause, site = str(error), context.folder.path
            wanted = (
                "the data that it accepted are back" if self._accepted else "the data are whole"
            )
            self._log.warning(
                f"paused: {error} The job goes on when {wanted} at {source.name}. If they are "
                f"elsewhere, run `blindsum client update`. To leave the job, run "
                f"`blindsum client withdraw {site} {self.study.id}`."
            )
        if not self._accepted:
            context.folder.delete_snapshot(self.study.id)
        dataset, waited, poll = self._dataset(), 0.0, POLL_SECONDS
        while waited < _RETRY_SECONDS:
            await asyncio.sleep(poll)
            waited, poll = waited + poll, min(1.25 * poll, _LONGEST_POLL_SECONDS)
            self._consent.require()
            if self._dataset() != dataset or await source.has_changed():
                return

    def _dataset(self) -> Dataset | None:
        budget = self._context.ledger.budget(self.study.job.dataset)
        return budget.dataset if budget else None

    async def _start_worker(self, policy: Policy, dataset: Dataset, account: Account) -> Supervisor:
        """Start a worker on the accepted version of the data, or accept the one that it finds."""
        context, study, job = self._context, self.study, self.study.job
        snapshot, by_place = context.folder.snapshot(study.id), account.split_by_place
        is_bound = account.released or account.last_number or snapshot.exists()
        self._accepted = account.fingerprint if is_bound and account.fingerprint else None
        if account.fingerprint and not is_bound:  # Nothing has left, so any version will do.
            context.ledger.note(study.id, fingerprint="")
            require_columns(job, context.identity.name, dataset.registration)
        self._units = None
        folder = private_folder(private_folder(context.folder.jobs) / study.id)
        split_key = account.split_key if by_place else context.folder.validation_secret()
        setup = worker_setup(context.identity.name, study, dataset, folder, account.split_key)
        setup = setup.model_copy(
            update={
                "ranks": policy.ranks,
                "device": policy.device,
                "split_key": split_key.hex(),
                "split_by_place": by_place,
            }
        )

        def new_worker(setup: Setup) -> Worker:
            version = {"snapshot": snapshot, "accepted": self._accepted}
            return context.workers(setup.model_copy(update=version))

        seconds = job.timeout if context.timers else None
        verify = functools.partial(self._verify, policy)
        self._worker = Supervisor(new_worker, setup, seconds, verify, self)
        self._source = source_of(setup)
        await self._source.examine()
        if self._accepted:
            await self._worker.start()
        else:
            await self._accept_version(self._worker)
        return self._worker

    async def _accept_version(self, worker: Supervisor) -> None:
        """Have the worker read the data, and note their version unless they changed meanwhile."""
        context, source = self._context, self._source
        context.folder.delete_snapshot(self.study.id)
        source.require_present()
        if context.timers:
            await source.await_quiet()
        try:
            await worker.start()
        except (WorkError, RefusalError) as error:
            await source.require_settled(error)
            raise
        # A task's own code may write into its folder, so there the snapshot checks for itself.
        if not (self.study.job.code and source.path.is_dir()):
            await source.require_unchanged()
        context.ledger.note(self.study.id, fingerprint=self._found)
        self._accepted = self._found

    async def _accept(self) -> None:
        context, study, job = self._context, self.study, self.study.job
        terms = await asyncio.to_thread(admission.Terms.of, job)
        while not (admitted := self._consent.admit(terms)):
            await asyncio.sleep(POLL_SECONDS)
        policy, dataset, account = admitted
        if not self._pause_cause:
            self._report(SiteStatus(decision=site_pb2.DECISION_PREPARING))
        worker = await self._start_worker(policy, dataset, account)
        units, log = self._units or 0, self._log
        if job.vertical:
            party_context = PartyContext(
                context, study, job.vertical, worker, units, policy.min_overlap, log
            )
            self.handler = PartyHandler(party_context, self._interrupt)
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
                self._interrupt,
            )
        cost = f"epsilon {account.epsilon:.4g} reserved" if account.protects else "no guarantee"
        self._log.info(f'accepted "{job.name}" on dataset "{job.dataset}": {cost}')
        self.repeat_status()

    def _verify(self, policy: Policy, prepared: Prepared) -> None:
        if prepared.broken and (
            policy.allow_exact_failures or not self.study.job.privacy.per_example
        ):
            raise prepared.broken.error()
        if self._accepted and self._accepted != prepared.fingerprint:
            raise WorkError(
                "data",
                f"{self._source.name} no longer gives the data that the job accepted, and the job "
                "has no sound snapshot of them.",
            )
        may_be_empty = self.study.job.privacy.enabled or self.study.job.filters_rows
        if not prepared.units and not may_be_empty:
            why = "the dataset has no usable rows to train on"
            if (schema := self.study.job.task.schema_at("")) and schema.target:
                why += f": check that {schema.target[:100]!r} has the values that the job describes"
            raise RefusalError("data", why)
        if device := prepared.device:
            (self._log.warning if device.failed else self._log.info)(f"device: {device.text}")
        if self._units is None:
            for warning in prepared.warnings:
                self._log.warning(warning)
            if broken := prepared.broken:
                self._log.warning(broken.message, exception=broken.trace)
            # What was seen only on the rows may turn on one of them, however large the site.
            self._broken = None if broken and broken.kind == "rows" else broken
        self._found = prepared.fingerprint
        self._units = prepared.units

    def _interrupt(self, cause: Reason | WorkError) -> None:
        if not self._interruption.done():
            self._interruption.set_result(cause)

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
    """Lay out a job's folder. Of what an earlier daemon left there, the state and snapshot stay."""
    state = private_folder(folder / "state")
    for leftover in set(folder.iterdir()) - {state, folder / SNAPSHOT}:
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
