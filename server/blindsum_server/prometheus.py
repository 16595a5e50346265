"""The coordinator's state as Prometheus metrics. Nothing here is more than a viewer may see."""

import contextlib
import time
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from blindsum_common.errors import BlindsumError
from blindsum_common.results.summary import RoundRecord, State, Summary

_MOST_JOBS = 100
_HELP = {
    "sites_enrolled": "Sites that are enrolled.",
    "sites_online": "Sites that are connected.",
    "certificate_expiry_timestamp_seconds": "When a member's newest certificate expires.",
    "job_state": "1 for the state that a job is in.",
    "job_rounds": "Rounds that a job has finished.",
    "job_rounds_planned": "Rounds that a job asked for.",
    "job_epsilon": "The most that any site has spent on a job.",
    "job_validation": "A job's last validation score.",
    "job_warning": "1 while a warning holds.",
    "job_round_duration_seconds": "How long the last round took.",
    "job_round_timestamp_seconds": "When the last round finished.",
    "job_step_norm": "The norm of the last change in the weights.",
    "job_traffic_bytes_total": "Bytes from and to all sites, since the coordinator started.",
    "site_rounds_total": "Rounds that a site joined or dropped out of, since then.",
    "site_upload_seconds": "From the plan to the end of a site's upload, in the last round.",
    "site_contribution_score": "A site's contribution score, where there are groups.",
}
_Sample = tuple[str, dict[str, str], float | None]


@dataclass(frozen=True)
class _Job:
    summary: Summary
    last: RoundRecord | None = None
    closed_at: float | None = None
    traffic: Counter[str] = field(default_factory=Counter)
    rounds: Counter[tuple[str, str]] = field(default_factory=Counter)


class Metrics(Collector):
    """The Prometheus collector of the coordinator's members, jobs and rounds.

    Its state is replaced and never changed in place, since the HTTP server's thread reads it.
    """

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._members: list[_Sample] = []

    @contextlib.contextmanager
    def served(self, address: str) -> Iterator[None]:
        """Serve the metrics over HTTP at host:port while the block runs."""
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            server, _ = start_http_server(int(port), host.strip("[]"), registry)
        except OSError as error:
            raise BlindsumError(
                f"Cannot serve metrics on {address}: {error.strerror}. Change `metrics`."
            ) from None
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def note_members(self, enrolled: int, online: int, expiries: Mapping[str, float]) -> None:
        name = "certificate_expiry_timestamp_seconds"
        ends: list[_Sample] = [(name, {"member": member}, at) for member, at in expiries.items()]
        self._members = [("sites_enrolled", {}, enrolled), ("sites_online", {}, online), *ends]

    def note_job(self, summary: Summary, *records: RoundRecord) -> None:
        """Record a job's latest summary, and any rounds that it has just finished."""
        jobs = dict(self._jobs)
        job = replace(jobs.pop(summary.id, _Job(summary)), summary=summary)
        for record in records:
            outcomes = [(site, "joined") for site in record.participants]
            outcomes += [(site, "dropped") for site in record.dropped]
            traffic = job.traffic + Counter(up=record.bytes_up, down=record.bytes_down)
            job = _Job(summary, record, time.time(), traffic, job.rounds + Counter(outcomes))
        self._jobs = dict([*jobs.items(), (summary.id, job)][-_MOST_JOBS:])

    def keep_jobs(self, ids: Container[str]) -> None:
        """Drop the series of every job but these."""
        self._jobs = {job_id: job for job_id, job in self._jobs.items() if job_id in ids}

    def collect(self) -> Iterator[Metric]:
        families = {}
        for name, text in _HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(f"blindsum_{name.removesuffix('_total')}", text, kind)
        samples = list(self._members)
        for job_id, job in self._jobs.items():
            for name, labels, value in _samples(job):
                samples.append((name, {"job_id": job_id, **labels}, value))
        for name, labels, value in samples:
            if value is not None:
                families[name].add_sample(f"blindsum_{name}", labels, value)
        yield from families.values()


def _samples(job: _Job) -> Iterator[_Sample]:
    summary, last = job.summary, job.last
    yield from (("job_state", {"state": it}, it == summary.state) for it in get_args(State))
    yield "job_rounds", {}, summary.rounds
    yield "job_rounds_planned", {}, summary.rounds_planned
    yield "job_epsilon", {}, summary.epsilon
    yield from (("job_validation", {"metric": k}, v) for k, v in summary.metrics.items())
    yield from (("job_warning", {"kind": k}, 1) for k in summary.warnings if not summary.ended)
    yield from (("job_traffic_bytes_total", {"direction": k}, v) for k, v in job.traffic.items())
    for (site, outcome), count in job.rounds.items():
        yield "site_rounds_total", {"site": site, "outcome": outcome}, count
    if last:
        yield "job_round_duration_seconds", {}, last.seconds
        yield "job_round_timestamp_seconds", {}, job.closed_at
        yield "job_step_norm", {}, last.step
        yield from (("site_upload_seconds", {"site": k}, v) for k, v in last.site_seconds.items())
        yield from (
            ("site_contribution_score", {"site": k}, v) for k, v in last.contributions.items()
        )
