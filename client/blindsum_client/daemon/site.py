"""A site's side of its session with the coordinator, over gRPC or in a simulation."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from typing import TypeAlias

from blindsum_client.admin.registering import examine_unregistered
from blindsum_client.context import SiteContext
from blindsum_client.daemon.round_handler import RoundHandler
from blindsum_client.daemon.site_job import SiteJob
from blindsum_client.folder import SNAPSHOT, MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.availability import Availability
from blindsum_client.policy.rules import load_policy
from blindsum_client.policy.trust import Trust
from blindsum_client.privacy.ledger import Ledger
from blindsum_client.privacy.ledger.echo import RemoteLedgerCopy
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_common.errors import InputError, ProtocolError, StorageError
from blindsum_common.job.study import JOB_ID, Study
from blindsum_common.membership.trust import Confirmed
from blindsum_common.runtime.log import Log
from blindsum_common.transport.link import Link, unpack
from blindsum_common.transport.network import PROTOCOL_VERSION
from blindsum_common.v1.site_pb2 import (
    DECISION_REFUSED,
    Catalogue,
    ConnectRequest,
    ConnectResponse,
    Hello,
    JobPackage,
    SiteStatus,
    Welcome,
)
from blindsum_common.v1.sum_pb2 import Reason, Signal

MAX_JOBS = 32
_CATALOGUE_SECONDS = 2.0

Exchange: TypeAlias = Callable[[AsyncIterator[ConnectRequest]], AsyncIterable[ConnectResponse]]


class Site:
    """One running site: it takes the coordinator's offers, and routes messages to its jobs."""

    def __init__(
        self, folder: MemberFolder, workers: WorkerFactory, log: Log, *, timers: bool = True
    ) -> None:
        self._context = SiteContext(
            folder,
            folder.identity(),
            folder.federation(),
            ledger := Ledger(folder.ledger),
            Approvals(folder.approvals),
            workers,
            log,
            timers,
            Availability(ledger.audit),
            Trust(folder, self._announce_peers),
            RemoteLedgerCopy(folder, ledger),
        )
        examine_unregistered(folder, ledger, log.warning)
        for snapshot in folder.jobs.glob(f"*/{SNAPSHOT}"):
            account = ledger.account(snapshot.parent.name)
            if account is None or account.closed:
                folder.delete_snapshot(snapshot.parent.name)
        self._session = b""
        self._jobs: dict[str, tuple[SiteJob, asyncio.Task[None]]] = {}
        self._sent_catalogue: Catalogue | None = None

    async def converse(self, exchange: Exchange, connected: Callable[[], None]) -> None:
        """Exchange messages with the coordinator over one stream, until that ends.

        Jobs keep running between streams, and the next stream resumes the session. `connected` is
        called when the coordinator's welcome has arrived.
        """
        welcomed: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        advertising = None
        try:
            async for frame in unpack(exchange(self._outgoing(self._hello(), welcomed))):
                if not welcomed.done():
                    welcomed.set_result(self._resume(frame.welcome, frame.received))
                    advertising = asyncio.create_task(self._advertise())
                    connected()
                elif self._context.link.accept(frame):
                    await self._receive(frame)
        except (ProtocolError, StorageError):
            self._session = b""  # A message was not dealt with, and a new session repeats it.
            raise
        finally:
            welcomed.cancel()
            self._context.link.new_stream()
            if advertising:
                advertising.cancel()

    def say_goodbye(self) -> None:
        """Tell the coordinator that the site is stopping, so that it does not wait for it."""
        self._context.link.post(ConnectRequest(goodbye=Signal()))

    async def close(self) -> None:
        """Stop the workers. Accepted jobs keep their accounts, and go on after a restart."""
        for job_id in list(self._jobs):
            await self._stop(job_id)
        self._context.ledger.close()

    def _hello(self) -> Hello:
        open_jobs = {*self._jobs}.union(*(b.open_jobs for b in self._context.ledger.budgets()))
        # The coordinator answers with the end of each of these that it no longer runs.
        asking = {request.job_id for request in self._context.approvals.requests()}
        job_ids = [*open_jobs, *(asking - open_jobs)]
        session = b"" if self._context.link.closed else self._session
        return Hello(protocol_version=PROTOCOL_VERSION, session=session, open_jobs=job_ids)

    async def _outgoing(
        self, hello: Hello, welcomed: asyncio.Future[int]
    ) -> AsyncGenerator[ConnectRequest, None]:
        """Yield a stream's frames. Nothing is read here, since gRPC would hide an error."""
        yield ConnectRequest(received=self._context.link.received, hello=hello)
        stream = await welcomed
        async for frame in self._context.link.frames(stream):
            yield frame

    def _resume(self, welcome: Welcome, received: int) -> int:
        """Resume the session or start a new one, and return the number of the new stream."""
        if not welcome.session:
            raise ProtocolError("the coordinator's first message was not a welcome")
        self._context.echo.check(welcome.ledger)
        if welcome.session != self._session:
            for gap in self._context.ledger.gaps():
                self._context.log.error(
                    f"{gap.cause}, so the ledger may have forgotten a release. Nothing leaves "
                    f"until you run `blindsum client reconcile {self._context.folder.path}`."
                )
            self._context.echo.forget_sent()
            self._context.link.close()
            self._context.link = Link(ConnectRequest)
            self._session = welcome.session
            self._sent_catalogue = None
            # Damaged pins are reported later, when they make the site refuse an aggregation.
            with contextlib.suppress(InputError):
                self._announce_peers(self._context.trust.current())
            for site_job, _ in self._jobs.values():
                if site_job.handler:
                    site_job.handler.leave_sum()
        self._context.link.acknowledge(received)
        return self._context.link.new_stream()

    async def _receive(self, frame: ConnectResponse) -> None:
        body = frame.WhichOneof("body")
        if not JOB_ID.fullmatch(frame.job_id):
            raise ProtocolError("a message names no job")
        if body == "offer":
            await self._handle_offer(frame.job_id, frame.offer)
        elif body == "end":
            if frame.job_id in self._jobs:
                self._context.log.info("the job is over", job=frame.job_id)
            await self._stop(frame.job_id)
            self._context.approvals.clear(frame.job_id)
            self._close_job(frame.job_id)
        elif (job := self._jobs.get(frame.job_id)) and (handler := job[0].handler):
            if body == "input" and isinstance(handler, RoundHandler):
                handler.inputs.receive(frame.input)
            elif body == "instruction":
                handler.receive(frame.instruction)

    async def _handle_offer(self, job_id: str, package: JobPackage) -> None:
        try:
            study = Study.parse(job_id, package)
            if job_id in self._jobs:
                site_job = self._jobs[job_id][0]
                if site_job.study.digest != study.digest:
                    raise ProtocolError("the coordinator offered two jobs under one id")
                site_job.repeat_status()
                return
            if len(self._jobs) >= MAX_JOBS:
                raise InputError(f"This site already has {MAX_JOBS} jobs.")
        except InputError as error:
            self._context.log.warning(f"refused: {error}", job=job_id)
            status = SiteStatus(
                decision=DECISION_REFUSED, reason=Reason(rule="job", detail=str(error))
            )
            self._context.link.post(ConnectRequest(job_id=job_id, status=status))
            return
        site_job = SiteJob(self._context, study)
        self._jobs[job_id] = site_job, asyncio.create_task(self._run_job(site_job))

    async def _run_job(self, site_job: SiteJob) -> None:
        await site_job.run()
        self._jobs.pop(site_job.study.id, None)
        self._context.approvals.clear(site_job.study.id)
        # If the disk is full, the account is closed when the coordinator next ends the job.
        with contextlib.suppress(StorageError):
            self._close_job(site_job.study.id)

    async def _stop(self, job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            job[1].cancel()
            await asyncio.wait([job[1]])

    def _close_job(self, job_id: str) -> None:
        """Delete a job's files except for the state that stays local, and close its account.

        The account comes last, since the coordinator repeats the ending for as long as it is open.
        """
        self._context.folder.delete_snapshot(job_id)
        folder = self._context.folder.jobs / job_id
        for part in folder.glob("*"):
            if part.name != "state" or not any(part.iterdir()):
                shutil.rmtree(part, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()
        self._context.ledger.end(job_id)
        self._context.post_ledger()

    def _announce_peers(self, confirmed: Confirmed) -> None:
        self._context.link.post(ConnectRequest(confirmed=confirmed.message()))

    async def _advertise(self) -> None:
        """Keep the coordinator up to date on confirmed peers, the ledger and the catalogue."""
        while True:
            with contextlib.suppress(InputError):
                self._context.trust.current()
            self._context.post_ledger()
            catalogue = self._catalogue()
            if catalogue != self._sent_catalogue:
                self._sent_catalogue = catalogue
                self._context.link.post(ConnectRequest(catalogue=catalogue))
            if not self._context.timers:
                return
            await asyncio.sleep(_CATALOGUE_SECONDS)

    def _catalogue(self) -> Catalogue:
        catalogue = Catalogue()
        try:
            policy = load_policy(self._context.folder.policy)
        except (InputError, OSError):
            return catalogue  # A broken policy is reported when a job is refused for it.
        catalogue.organisation, catalogue.country = policy.organisation, policy.country
        if not policy.show_datasets:
            return catalogue
        for budget in self._context.ledger.budgets():
            if budget.dataset.path is not None:
                listing = catalogue.datasets.add(name=budget.dataset.name, unit=budget.dataset.unit)
                if policy.show_budgets:
                    left = budget.capacity
                    listing.epsilon_left = left.epsilon
                    listing.divergence_left = left.divergence
                    listing.renyi_order = left.order
                    listing.order_is_fixed = left.order_is_fixed
                    listing.delta = left.delta
        return catalogue
