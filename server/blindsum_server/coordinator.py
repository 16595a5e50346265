"""The coordinator: a queue of jobs over the sites that are connected. It has no sockets."""

import asyncio
import contextlib
import datetime
import json
import math
import re
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from blindsum_common.algorithms.base import Algorithm
from blindsum_common.algorithms.validation.task import without_weights
from blindsum_common.errors import BlindsumError, InputError, StorageError
from blindsum_common.job.checks import require_working_rule
from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.study import JOB_ID, Study
from blindsum_common.membership.identity import Federation
from blindsum_common.model.manifest import FlatModel
from blindsum_common.model.state_dict import read_initial
from blindsum_common.results.evidence import Download, Evidence
from blindsum_common.results.summary import VERTICAL, Organisation, RoundRecord, State, Summary
from blindsum_common.runtime.log import Log
from blindsum_common.secagg.keys import KeyChecker
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.storage.files import private_folder
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.transport.network import PROTOCOL_VERSION
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse, JobPackage
from blindsum_common.v1.sum_pb2 import Signal
from blindsum_server.aggregation.cohort import Cohort, ConnectCohort
from blindsum_server.aggregation.secagg_round import JobContext
from blindsum_server.aggregation.spools import Spools
from blindsum_server.authority import pem
from blindsum_server.folder import ServerFolder
from blindsum_server.jobs.active_job import ActiveJob
from blindsum_server.jobs.base import RunnerSetup
from blindsum_server.jobs.export import Export
from blindsum_server.jobs.memory import model_gb, room_for_models
from blindsum_server.jobs.runner import Runner
from blindsum_server.jobs.vertical import VerticalRunner
from blindsum_server.membership.ledger_copies import LedgerCopies
from blindsum_server.membership.registry import Registry
from blindsum_server.membership.sessions import Session, Sessions
from blindsum_server.prometheus import Metrics
from blindsum_server.storage.checkpoint_index import CheckpointIndex
from blindsum_server.storage.deletion import delete_job, finish_deletions
from blindsum_server.storage.job_folder import JobFolder
from blindsum_server.storage.store import JobStore, open_store, unknown_job

MAX_UNFINISHED_JOBS = 100
_ROUNDS_AT_ONCE = 200

AlgorithmFactory: TypeAlias = Callable[[Study], Algorithm[Any] | None]


def registered_algorithm(study: Study) -> Algorithm[Any] | None:
    """The algorithm that a job's kind has. A vertical job has none."""
    return algorithm_of(study.job, study.manifest, study.digest)


class Coordinator:
    """Keeps the queue of jobs, and gives each active one a runner and the connected sites.

    Jobs are refused or queued so as to stay within `memory_gb`.

    The other keywords are for simulations. Turn `timers` off where sites take turns in one
    process, and time means nothing. `algorithms` lets a leakage check watch the opened totals.
    """

    def __init__(
        self,
        folder: ServerFolder,
        log: Log,
        memory_gb: float = math.inf,
        *,
        timers: bool = True,
        connect_cohort: ConnectCohort | None = None,
        algorithms: AlgorithmFactory = registered_algorithm,
    ) -> None:
        self.folder = folder
        self._engine = open_store(folder, lead=True)
        self.registry = Registry(folder, self._engine)
        self.audit = self.registry.audit
        self.store = JobStore(self._engine, self.audit)
        self.metrics = Metrics()
        self.ledger_copies = LedgerCopies(self._engine)
        self.sessions = Sessions(self, self.ledger_copies, folder.settings.reconnect_seconds, log)
        self._log = log
        self._room = room_for_models(memory_gb)
        self._algorithms = algorithms
        self._connect_cohort = connect_cohort
        self._federation = Federation(pem(folder.authority.certificate))
        self._phase_seconds = folder.settings.phase_seconds if timers else math.inf
        self._active: dict[str, ActiveJob] = {}
        self._loop = asyncio.get_running_loop()
        self._saved = asyncio.Event()
        self._expiring: dict[str, str] = {}
        for leftover in folder.jobs.glob(".part-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        finish_deletions(folder, self.store)

    def start(self) -> None:
        """Start as many of the unfinished jobs as may be active, oldest first."""
        for summary in self.store.unfinished():
            if len(self._active) >= self.folder.settings.max_active_jobs:
                break
            if summary.id not in self._active:
                if not self._has_room(summary.id):
                    break
                self._activate(summary)

    def _has_room(self, job_id: str) -> bool:
        """Whether a job fits beside the active ones. Alone, one that was accepted always starts."""
        if not self._active or math.isinf(self._room):
            return True
        try:
            studies = [self.store.study(each) for each in (job_id, *self._active)]
        except InputError:  # Starting such a job ends it, with the reason.
            return True
        return sum(map(model_gb, studies)) <= self._room

    async def close(self) -> None:
        """Unfinished jobs go on from their last checkpoint at the next start."""
        tasks = [job.task for job in self._active.values()]
        self._active.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for session in list(self.sessions.by_site.values()):
            self.sessions.close(session, "the coordinator is stopping")
        self.ledger_copies.flush()
        self._engine.dispose()

    def parse(self, submitter: str, package: JobPackage, tag: bytes | None = None) -> Study:
        """Check a submission before its weights arrive, and give it an id from `tag`, if any."""
        if len(self.store.unfinished()) >= MAX_UNFINISHED_JOBS:
            raise BlindsumError(
                f"The queue is at its limit of {MAX_UNFINISHED_JOBS} jobs. Cancel one, or wait."
            )
        package.submitter = submitter
        study, most = Study.parse("job", package), self.folder.settings.max_model_gb
        name, size = study.job.name, model_gb(study)
        if size > most:
            raise InputError(
                f"The model is {size:.3g} GB as float32, over this coordinator's limit of "
                f"{most:g}. Use a smaller one, or ask its operator to raise max_model_gb."
            )
        if size > self._room:
            raise InputError(
                f"The model is {size:.3g} GB as float32, and this coordinator has memory for "
                f"{self._room:.3g}. Use a smaller one, or ask its operator to raise --memory-gb."
            )
        protocol_of(study.job, "the coordinator")
        require_working_rule(study.job)
        if (task := study.job.vertical) and task.score:
            self._require_trained(task, study.code_hash, task.score)
        possible = len(self.registry.sites()) + len(self.registry.invited_sites())
        if not (study.job.sites or self._connect_cohort) and (
            problem := study.job.too_few_for_groups(possible)
        ):
            raise InputError(f"The rule {problem}.")
        return Study.parse(job_id_of(name, tag or secrets.token_bytes(4)), package)

    def _require_trained(self, task: VerticalTask, code_hash: str | None, job_id: str) -> None:
        state, earlier = self.summary(job_id).state, self.store.study(job_id)
        trained = earlier.job.vertical if earlier.code_hash == code_hash else None
        if not trained or trained.score or trained.trained_as() != task.trained_as():
            raise InputError(f"{job_id} did not train this [task]. Submit that job's own files.")
        if state != "finished":
            raise InputError(f"{job_id} is {state}. Only a finished job's model can score.")

    async def submit(self, study: Study, weights: Path) -> None:
        job, folder, algorithm = study.job, self._job_folder(study), self._algorithms(study)
        laying_out = asyncio.create_task(asyncio.to_thread(_lay_out, algorithm, weights, folder))
        try:
            index = await asyncio.shield(laying_out)
        except BaseException:
            await asyncio.wait([laying_out])  # A repeated submission writes to the same folder.
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        summary = Summary(
            id=study.id,
            name=job.name,
            submitter=study.package.submitter,
            submitted=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            detail="queued",
            fetchers=job.fetchers or [],
            site_protocol=PROTOCOL_VERSION,
            rounds_planned=algorithm.rounds if algorithm else job.training.rounds,
            algorithm=algorithm.name if algorithm else VERTICAL,
            label_epsilon=job.privacy.label_epsilon
            if job.vertical and not job.vertical.score
            else None,
            protocol=job.aggregation.protocol,
            unit=job.privacy.unit,
            epsilon=0.0 if job.privacy.enabled else None,
            delta=job.privacy.delta if job.privacy.enabled else None,
        )
        self.store.add(study, summary, index)
        self._log.info(f'{summary.submitter} submitted "{job.name}"', job=study.id)
        self.start()

    def summary(self, job_id: str) -> Summary:
        summary = self.store.summary(job_id) if JOB_ID.fullmatch(job_id) else None
        if summary is None:
            raise unknown_job(job_id)
        if (active := self._active.get(job_id)) and active.stalled and not summary.ended:
            return summary.model_copy(update={"state": "waiting", "detail": active.stalled})
        return summary

    async def watch(self, job_id: str, after: int) -> AsyncIterator[tuple[list[str], Summary]]:
        """New lines of rounds.jsonl and the summary, whenever either changes, until the end."""
        last = None
        while True:
            saved, summary = self._saved, self.summary(job_id)
            lines = self.store.rounds(job_id, after, _ROUNDS_AT_ONCE)
            after += len(lines)
            if lines or summary != last:
                yield lines, summary
            last = summary
            if after >= summary.rounds:
                if summary.ended:
                    return
                await saved.wait()

    async def cancel(self, job_id: str, by: str) -> None:
        summary = self.summary(job_id)
        if summary.ended:
            return
        if active := self._active.get(job_id):
            active.end("cancelled", f"cancelled by {by}")
            active.task.cancel()
            await asyncio.wait([active.task])
        else:
            self._end_queued(summary, "cancelled", f"cancelled by {by}")

    async def delete(self, job_id: str, by: str) -> None:
        """Delete an ended job, once its runner has let go of its files."""
        if self.summary(job_id).ended and (active := self._active.get(job_id)):
            await asyncio.wait([active.task])
        await asyncio.to_thread(delete_job, self.folder, self.store, job_id, by)
        self.metrics.keep_jobs(self.store.ids())
        self._log.info(f"deleted by {by}", job=job_id)

    def review(self) -> None:
        """Look for what no event announces: stalls, and certificates near their end."""
        self.ledger_copies.flush()
        self.metrics.keep_jobs(self.store.ids())  # The operator may have deleted one.
        expiries, sites = self.registry.expiries(), self.registry.sites()
        online = sum(self.sessions.is_online(site.name) for site in sites)
        self.metrics.note_members(len(sites), online, expiries)
        # They are renewed at half their life, so by now something has gone wrong.
        soon = time.time() + min(30, self.folder.settings.certificate_days / 4) * 86400
        expiring = {
            name: f"the certificate of {name} ends on {datetime.date.fromtimestamp(at)}, and it "
            "renews that only by connecting before then"
            for name, at in expiries.items()
            if at < soon
        }
        for name in sorted(expiring.keys() - self._expiring.keys()):
            self._log.warning(expiring[name], warning="certificate", member=name)
        self._expiring = expiring
        for job in self._active.values():
            with contextlib.suppress(StorageError):  # The job itself pauses for that.
                job.review(expiring)

    def expel_if_revoked(self, name: str) -> None:
        """Close a revoked site's session at once, so that no sum waits for it."""
        session = self.sessions.by_site.get(name)
        if session and all(site.name != name for site in self.registry.sites()):
            self.sessions.close(session, "it was revoked")

    def export(self, job_id: str) -> Export:
        if not (stored := self.store.checkpoints(job_id)):
            raise unknown_job(job_id)
        summary, index = stored
        study, rounds = self.store.study(job_id), self.store.rounds(job_id)
        return Export(study, summary, rounds, self.evidence(study), self._job_folder(study), index)

    def evidence(self, study: Study) -> Evidence:
        settings = self.folder.settings
        fetched = self.audit.entries(event="download", job=study.id)
        return Evidence(
            job=without_weights(json.loads(study.package.job)),
            code_hash=study.code_hash,
            weights=study.compressor.plain_bytes // 4,
            coordinator=Organisation(name=settings.organisation, country=settings.country),
            downloads=[Download.model_validate(entry) for entry in fetched],
            audit_head=self.audit.head().model_dump(),
        )

    def opened(self, session: Session, open_jobs: Iterable[str]) -> None:
        unfinished = {summary.id for summary in self.store.unfinished()}
        for job_id in open_jobs:
            if job_id not in unfinished and JOB_ID.fullmatch(job_id):
                session.link.post(ConnectResponse(job_id=job_id, end=Signal()))
        for job in self._active.values():
            job.cohort.offer(session)

    def received(self, session: Session, frame: ConnectRequest, size: int) -> None:
        if active := self._active.get(frame.job_id):
            active.cohort.receive(session, frame, size)

    def closed(self, session: Session) -> None:
        for job in self._active.values():
            job.cohort.lose(session)

    def _activate(self, summary: Summary) -> None:
        try:
            study = self.store.study(summary.id)
        except InputError as error:
            self._end_queued(summary, "failed", str(error))
            return
        log, folder = self._log.bind(job=summary.id), self._job_folder(study)
        context = JobContext(
            Cohort(study, log),
            KeyChecker(self._federation, study.digest),
            Spools(folder.path),
            self._phase_seconds,
            self._connect_cohort,
        )
        setup = RunnerSetup(context, self.registry, self.store, folder, summary, self._save, log)
        algorithm = self._algorithms(study)
        runner = Runner(setup, algorithm) if algorithm else VerticalRunner(setup)
        self.metrics.note_job(summary)
        self._active[study.id] = job = ActiveJob(runner, folder, self._announce, log)
        job.task.add_done_callback(lambda _: self._release(job))
        for session in self.sessions.by_site.values():
            job.cohort.offer(session)

    def _release(self, job: ActiveJob) -> None:
        if self._active.pop(job.cohort.study.id, None):
            job.cohort.dismiss()
            with contextlib.suppress(StorageError):  # Then the coordinator is about to stand by.
                self.start()

    def _end_queued(self, summary: Summary, state: State, detail: str) -> None:
        self._save(summary.model_copy(update={"state": state, "detail": detail}))
        self._log.info(f"{state} | {detail}", job=summary.id, state=state)
        for session in self.sessions.by_site.values():
            session.link.post(ConnectResponse(job_id=summary.id, end=Signal()))

    def _save(
        self, summary: Summary, *records: RoundRecord, index: CheckpointIndex | None = None
    ) -> None:
        self.store.save(summary, *records, index=index)
        if self.folder.settings.metrics:
            self._loop.call_soon_threadsafe(self.metrics.note_job, summary, *records)
        self._loop.call_soon_threadsafe(self._announce)

    def _announce(self) -> None:
        self._saved.set()
        self._saved = asyncio.Event()

    def _job_folder(self, study: Study) -> JobFolder:
        return JobFolder(self.folder.jobs / study.id, study.manifest)


def job_id_of(name: str, tag: bytes) -> str:
    """Return the id of a job: the start of its name, and of a tag that tells it from others."""
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:24].strip("-") or "job"
    return f"{stem}-{tag[:4].hex()}"


def _lay_out(algorithm: Algorithm[Any] | None, weights: Path, folder: JobFolder) -> CheckpointIndex:
    """Make a new job's folder, with the checkpoint that it starts from."""
    if algorithm is None:  # A vertical job's model is at its parties.
        private_folder(folder.path)
        return CheckpointIndex()
    model, frozen = FlatModel(algorithm.manifest), None
    if algorithm.manifest.tensors:
        model, frozen = read_initial(algorithm.manifest, weights)
    return folder.create(algorithm.save(algorithm.start(model)), frozen)
