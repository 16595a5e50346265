"""A member's calls to the coordinator."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from blindsum.terminal import PRINTED, Notices
from blindsum_client.connection.channel import CALL_SECONDS, Dialler, UnreachableError
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import BlindsumError
from blindsum_common.membership.identity import seconds_to_renewal
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import SUMMARY_FILE, Summary
from blindsum_common.text import printable
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1 import coordinator_pb2 as pb
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from blindsum_common.v1.site_pb2 import DatasetListing, LedgerCopy

if TYPE_CHECKING:
    from blindsum.jobs.submission import Submission

_RETRY_SECONDS = 1.0
_LONGEST_CALL_SECONDS = 86_400.0  # gRPC takes a deadline that is very far off for a past one.


class CoordinatorClient:
    """A client of the coordinator's API, with the credentials in a member's folder."""

    def __init__(self, folder: Path, notices: Notices = PRINTED) -> None:
        self._notices = notices
        self._folder = MemberFolder(folder)
        self._folder.credentials()

    def _calls(self) -> AbstractContextManager[CoordinatorServiceStub]:
        """Open a channel to the coordinator, first renewing the certificate if that is due."""
        if seconds_to_renewal(self._folder.membership.parsed_certificate) <= 0:
            from blindsum_client.connection.joining import renew_if_due

            try:
                renew_if_due(self._folder)
            except UnreachableError:
                raise
            except (BlindsumError, OSError) as error:
                self._notices.warn(f"The certificate is due for renewal, which failed: {error}")
        return Dialler.of(self._folder).calls()

    def time(self) -> float:
        """Return the time on the coordinator's clock."""
        with self._calls() as stub:
            return float(stub.ListSites(pb.ListSitesRequest(), timeout=CALL_SECONDS).time)

    def sites(self, among: Sequence[str] = (), epsilon: float = 0.0) -> list[dict[str, Any]]:
        """List all sites, and if an `epsilon` is given, how many jobs of it fit each dataset.

        Only the sites `among`, if given, count as a site's unconfirmed peers.
        """
        with self._calls() as stub:
            response = stub.ListSites(pb.ListSitesRequest(among=among), timeout=CALL_SECONDS)
        return [
            {
                "name": site.name,
                "online": site.online,
                "fingerprint": site.fingerprint,
                "unconfirmed_peers": (
                    site.unconfirmed_peers if site.HasField("unconfirmed_peers") else None
                ),
                "trusts_coordinator": site.trusts_coordinator,
                "datasets": [
                    {
                        "name": dataset.name,
                        "unit": dataset.unit,
                        "epsilon_left": (
                            dataset.epsilon_left if dataset.HasField("epsilon_left") else None
                        ),
                        **({"jobs_left": _jobs_left(dataset, epsilon)} if epsilon else {}),
                    }
                    for dataset in site.catalogue.datasets
                ],
            }
            for site in response.sites
        ]

    def ledger_copy(self) -> LedgerCopy:
        """Fetch the coordinator's copy of this site's ledger."""
        with self._calls() as stub:
            response = stub.GetLedgerCopy(pb.GetLedgerCopyRequest(), timeout=CALL_SECONDS)
        copy: LedgerCopy = response.ledger
        return copy

    def submit(self, submission: "Submission") -> str:
        """Upload a job, and return its id.

        A broken connection is retried. If this fails all the same, the next call with an equal
        submission goes on from what arrived, or returns the id of the job that was queued.
        """
        from blindsum.jobs.transfer import upload

        keys = self._folder.submissions
        return upload(self._calls, keys, submission.package, submission.weights, self._notices)

    def jobs(self) -> list[Summary]:
        found: list[Summary] = []
        request = pb.ListJobsRequest()
        with self._calls() as stub:
            while True:
                response = stub.ListJobs(request, timeout=CALL_SECONDS)
                found += map(_summary, response.jobs)
                if not response.next_page_token:
                    return found
                request.page_token = response.next_page_token

    def status(self, job_id: str) -> Summary:
        with self._calls() as stub:
            request = pb.GetJobRequest(job_id=printable(job_id))
            return _summary(stub.GetJob(request, timeout=CALL_SECONDS).status)

    def cancel(self, job_id: str) -> Summary:
        with self._calls() as stub:
            request = pb.CancelJobRequest(job_id=printable(job_id))
            return _summary(stub.CancelJob(request, timeout=CALL_SECONDS).status)

    def delete(self, job_id: str, *, dry_run: bool = False) -> Summary:
        """Delete an ended job, and return its last summary. A dry run only checks that it could."""
        with self._calls() as stub:
            request = pb.DeleteJobRequest(job_id=printable(job_id), validate_only=dry_run)
            return _summary(stub.DeleteJob(request, timeout=CALL_SECONDS).status)

    def watch(
        self, job_id: str, *, persist: bool = True, timeout: float = math.inf
    ) -> Iterator[tuple[list[str], Summary]]:
        """Yield new lines of `rounds.jsonl`, with the latest summary, until the job ends.

        With `persist`, a connection lost after the first update is retried, so that watching
        outlasts a restart of the coordinator. After `timeout` seconds, this yields no more.
        """
        deadline = time.monotonic() + timeout
        seen = 0
        summary = None
        lost = False
        while summary is None or not summary.ended or seen < summary.rounds:
            if (left := deadline - time.monotonic()) <= 0:
                return
            try:
                for lines, summary in self._updates(job_id, seen, left):
                    seen += len(lines)
                    lost = False
                    yield lines, summary
            except UnreachableError:
                if summary is None or not persist:
                    raise
                if not lost:
                    self._notices.warn(
                        "Lost the coordinator. Trying again; Ctrl-C stops watching, not the job."
                    )
                lost = True
                time.sleep(_RETRY_SECONDS)

    def _updates(
        self, job_id: str, after: int, seconds: float
    ) -> Iterator[tuple[list[str], Summary]]:
        """Yield the updates of one call, which lasts at most so many seconds."""
        request = pb.WatchJobRequest(job_id=printable(job_id), after_round=after)
        timeout = min(seconds, _LONGEST_CALL_SECONDS)
        deadline = time.monotonic() + timeout
        with self._calls() as stub:
            try:
                for response in stub.WatchJob(request, timeout=timeout):
                    yield list(response.rounds), _summary(response.status)
            except grpc.RpcError as error:
                # If the coordinator notices the deadline first, the call counts as cancelled.
                is_late = time.monotonic() >= deadline
                if not (is_late or error.code() == grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise

    def evidence(self, job_id: str) -> Evidence:
        with self._calls() as stub:
            request = pb.GetEvidenceRequest(job_id=printable(job_id))
            response = stub.GetEvidence(request, timeout=CALL_SECONDS)
        return Evidence.model_validate_json(response.evidence)

    def fetch(self, job_id: str) -> Iterator[tuple[str, bytes]]:
        """Yield the files of a job's results in pieces, each with its file's path.

        They first arrive whole in a temporary folder, with a broken connection retried.
        """
        from blindsum.jobs.transfer import Download

        self.status(job_id)  # A coordinator that is away is reported at once.
        with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
            for path in Download(self._calls, job_id, Path(scratch), self._notices).complete():
                with Path(scratch, path).open("rb") as file:
                    yield path, file.read(CHUNK_BYTES)  # Even an empty file has a piece.
                    while data := file.read(CHUNK_BYTES):
                        yield path, data

    def download(self, job_id: str, out: Path) -> tuple[Summary, str]:
        """Write a job's results to a folder. Return their summary, and say what was done.

        A broken connection is retried. If this fails all the same, `out` keeps its earlier
        results, and the next call goes on from what arrived.
        """
        from blindsum.jobs.results import move_results
        from blindsum.jobs.transfer import Download, partial_folder

        self.status(job_id)  # A mistaken id makes no folder.
        with partial_folder(out) as new:
            Download(self._calls, job_id, new, self._notices).complete()
            summary = Summary.model_validate_json((new / SUMMARY_FILE).read_bytes())
            return summary, move_results(new, out)


def _jobs_left(listing: DatasetListing, epsilon: float) -> int | None:
    from blindsum_common.job.capacity import Capacity

    if not listing.HasField("epsilon_left"):
        return None
    left = listing.epsilon_left, listing.divergence_left, listing.renyi_order
    return Capacity(*left, listing.order_is_fixed, listing.delta).jobs_that_fit(epsilon)


def _summary(status: pb.JobStatus) -> Summary:
    return Summary.model_validate_json(status.summary)
