"""The gRPC edge: each call checks its caller, then hands over to the coordinator."""

import contextlib
import itertools
import time
from collections.abc import AsyncIterator

from blindsum_common.errors import InputError
from blindsum_common.membership.identity import fingerprint
from blindsum_common.results.summary import Summary
from blindsum_common.runtime.log import Log
from blindsum_common.transport.network import pages
from blindsum_common.v1 import coordinator_pb2 as pb
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceServicer
from blindsum_common.v1.site_pb2 import ConnectRequest
from blindsum_server.api.access import MEMBERS, Access, Context
from blindsum_server.api.downloads import Downloads
from blindsum_server.api.revocation_exchange import RevocationExchange
from blindsum_server.api.uploads import Uploads
from blindsum_server.coordinator import Coordinator
from blindsum_server.membership.registry import Credential, DeniedError
from blindsum_server.storage.deletion import require_deletable
from blindsum_server.storage.store import unknown_job

_LISTED_JOBS = 200


class Service(CoordinatorServiceServicer):
    """The handlers of the calls that `coordinator.proto` defines."""

    def __init__(
        self, coordinator: Coordinator, access: Access, revocations: RevocationExchange, log: Log
    ) -> None:
        self._coordinator = coordinator
        self._access = access
        self._call = access.call
        self._revocations = revocations
        self._uploads = Uploads(coordinator)
        self._downloads = Downloads(coordinator)
        self._log = log

    def expire_transfers(self) -> None:
        """Delete what is kept for cut uploads and downloads, once its time is up."""
        self._uploads.expire()
        self._downloads.expire()

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolResponse:
        async with self._call(context, ["invite"], unconfirmed=True) as invite:
            self._access.count_issue(invite)
            response = self._coordinator.registry.enrol(invite.serial, request)
            self._log.info(f"{response.role} {response.name} enrolled", member=response.name)
            return response

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.RenewResponse:
        async with self._call(context, MEMBERS) as member:
            self._access.count_issue(member)
            certificate = self._coordinator.registry.renew(member, request)
            self._log.info(f"{member.name} renewed its certificate", member=member.name)
            return pb.RenewResponse(certificate=certificate)

    async def Connect(  # type: ignore[override]
        self, request_iterator: AsyncIterator[ConnectRequest], context: Context
    ) -> None:
        async with self._call(context, ["site"]) as site:
            frames = self._coordinator.sessions.converse(site.name, request_iterator)
            async with contextlib.aclosing(frames):
                async for frame in frames:
                    await context.write(frame)

    async def ListSites(
        self, request: pb.ListSitesRequest, context: Context
    ) -> pb.ListSitesResponse:
        async with self._call(context, MEMBERS):
            sessions = self._coordinator.sessions
            sites = {it.name: fingerprint(it.identity) for it in self._coordinator.registry.sites()}
            named = set(request.among or sites)
            among = frozenset(site for site in sites.items() if site[0] in named)
            response = pb.ListSitesResponse(time=time.time())
            for name, key in sites.items():
                listing = response.sites.add(
                    name=name,
                    online=sessions.is_online(name),
                    fingerprint=key,
                    catalogue=sessions.catalogues.get(name),
                )
                if confirmed := sessions.confirmed.get(name):
                    listing.unconfirmed_peers = confirmed.count_strangers((name, key), among)
                    listing.trusts_coordinator = confirmed.everyone
            return response

    async def GetLedgerCopy(
        self, request: pb.GetLedgerCopyRequest, context: Context
    ) -> pb.GetLedgerCopyResponse:
        async with self._call(context, ["site"]) as site:
            return pb.GetLedgerCopyResponse(ledger=self._coordinator.ledger_copies.get(site.name))

    async def WatchRevocations(  # type: ignore[override]
        self, request: pb.WatchRevocationsRequest, context: Context
    ) -> None:
        async with self._call(context, ["site"], unconfirmed=True) as site:
            self._revocations.take(site.name, request.signed_list)
            async for signed in self._revocations.lists():
                await context.write(pb.WatchRevocationsResponse(signed_list=signed))

    async def GetUpload(
        self, request: pb.GetUploadRequest, context: Context
    ) -> pb.GetUploadResponse:
        async with self._call(context, ["analyst"]) as analyst:
            return pb.GetUploadResponse(received=self._uploads.received(analyst.name, request.key))

    async def SubmitJob(
        self, request_iterator: AsyncIterator[pb.SubmitJobRequest], context: Context
    ) -> pb.SubmitJobResponse:
        async with self._call(context, ["analyst"]) as analyst:
            job_id = await self._uploads.submit(analyst.name, request_iterator)
            return pb.SubmitJobResponse(job_id=job_id)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        async with self._call(context, MEMBERS) as caller:
            jobs = self._coordinator.store.newest(_LISTED_JOBS)
            if token := request.page_token:
                jobs = [*itertools.dropwhile(lambda job: job.id != token, jobs)]
                if not jobs and self._coordinator.store.was_deleted(token):
                    raise InputError("A job was deleted while they were listed. List them again.")
            seen = (self._status(caller, job) for job in jobs if _may_see(caller, job))
            paged = pages(seen, pb.JobStatus.ByteSize)
            page, later = next(paged), next(paged, None)
            return pb.ListJobsResponse(jobs=page, next_page_token=later[0].job_id if later else "")

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        async with self._call(context, MEMBERS) as caller:
            summary = self._visible(caller, request.job_id)
            return pb.GetJobResponse(status=self._status(caller, summary))

    async def WatchJob(  # type: ignore[override]
        self, request: pb.WatchJobRequest, context: Context
    ) -> None:
        async with self._call(context, MEMBERS) as caller:
            self._visible(caller, request.job_id)
            after = min(request.after_round, 2**31 - 1)
            async for lines, summary in self._coordinator.watch(request.job_id, after):
                status = self._status(caller, summary)
                for page in pages(lines, lambda line: len(line.encode())):
                    await context.write(pb.WatchJobResponse(rounds=page, status=status))

    async def CancelJob(
        self, request: pb.CancelJobRequest, context: Context
    ) -> pb.CancelJobResponse:
        async with self._call(context, ["analyst"]) as analyst:
            await self._coordinator.cancel(request.job_id, analyst.name)
            summary = self._coordinator.summary(request.job_id)
            return pb.CancelJobResponse(status=self._status(analyst, summary))

    async def DeleteJob(
        self, request: pb.DeleteJobRequest, context: Context
    ) -> pb.DeleteJobResponse:
        async with self._call(context, ["analyst"]) as analyst:
            summary = self._coordinator.summary(request.job_id)
            if analyst.name != summary.submitter:
                raise DeniedError(
                    f"Only {summary.submitter}, who submitted this job, can delete it. So can the "
                    "coordinator's operator, with `blindsum server delete-job`."
                )
            require_deletable(self._coordinator.store, summary.id)
            status = self._status(analyst, summary)
            if not request.validate_only:
                await self._coordinator.delete(summary.id, analyst.name)
            return pb.DeleteJobResponse(status=status)

    async def FetchJob(  # type: ignore[override]
        self, request: pb.FetchJobRequest, context: Context
    ) -> None:
        async with self._call(context, ["analyst", "site"]) as caller:
            summary = self._visible(caller, request.job_id)
            if why := self._why_not_fetch(caller, summary):
                raise DeniedError(why)
            async for piece in self._downloads.pieces(caller.name, request):
                await context.write(piece)

    async def GetEvidence(
        self, request: pb.GetEvidenceRequest, context: Context
    ) -> pb.GetEvidenceResponse:
        async with self._call(context, MEMBERS) as caller:
            study = self._coordinator.store.study(self._visible(caller, request.job_id).id)
            evidence = self._coordinator.evidence(study)
            return pb.GetEvidenceResponse(evidence=evidence.model_dump_json())

    def _visible(self, caller: Credential, job_id: str) -> Summary:
        """Return a job's summary. A job that the caller may not see is reported as unknown."""
        summary = self._coordinator.summary(job_id)
        if not _may_see(caller, summary):
            raise unknown_job(job_id)
        return summary

    def _why_not_fetch(self, caller: Credential, summary: Summary) -> str | None:
        if caller.role == "viewer":
            return "A viewer cannot fetch results."
        if caller.role == "site" and caller.name not in (*summary.sites, *summary.fetchers):
            return f"{caller.name} took no part in this job, so cannot fetch it."
        if caller.name in (summary.submitter, *summary.fetchers):
            return None
        fetchers = self._coordinator.store.study(summary.id).job.fetchers
        if fetchers is not None and caller.name not in fetchers:
            return f"{caller.name} is not among this job's `fetchers`."
        return None

    def _status(self, caller: Credential, summary: Summary) -> pb.JobStatus:
        """A job's status. It has a study's estimates only for those who may fetch them."""
        if (summary.headlines or summary.figures) and self._why_not_fetch(caller, summary):
            summary = summary.model_copy(update={"headlines": [], "figures": {}})
        text = summary.model_dump_json()
        return pb.JobStatus(job_id=summary.id, state=summary.state, summary=text)


def _may_see(caller: Credential, job: Summary) -> bool:
    return caller.role != "site" or caller.name in (*job.accepted, *job.fetchers)
