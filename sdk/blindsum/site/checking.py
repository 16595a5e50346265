"""`client check`: what would go wrong, found before anything is sent or spent."""

import asyncio
import os
import secrets
import tempfile
from pathlib import Path

from blindsum.jobs.loading import load_with_model
from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.submission import Submission
from blindsum.terminal import say, warn
from blindsum_client.admin.registering import examine_unregistered
from blindsum_client.connection.route import check_clock
from blindsum_client.daemon.admission import Terms
from blindsum_client.daemon.site_job import worker_setup
from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import require_columns
from blindsum_client.executors.interface import Prepared, Setup, WorkError
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.rules import RefusalError, load_policy
from blindsum_client.privacy.ledger import Budget, BudgetError, Dataset, Ledger, OnHoldError
from blindsum_client.vertical.labels import LabelStore, LabelTerms
from blindsum_client.worker.device_trial import try_device
from blindsum_client.worker.process import ProcessWorker
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.privacy.randomness import KEY_BYTES
from blindsum_common.tabular.reading.formats import open_table
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tasks.bundle import code_hash, read_bundle
from blindsum_common.tasks.yolo import YoloTask
from blindsum_common.text import count_of


def check_member(folder: MemberFolder, job_file: Path | None) -> bool:
    """Print the findings, and return whether all is well. A job is judged apart from the link."""
    remote = CoordinatorClient(folder.path)
    job = load_with_model(job_file, remote=remote, simulated=None) if job_file else None
    connected = _check_connection(folder) & _check_keys(folder)
    if folder.membership.role != "site" and not job:
        return connected
    ledger = Ledger(folder.require_site().ledger)
    examine_unregistered(folder, ledger, warn)
    device = load_policy(folder.policy).device
    if job_file and job:
        usable = device == "auto" or _check_device(device, [])
        return usable and _check_job(folder, ledger.budget(job.dataset), job, job_file.parent)
    found = [_check_file(budget.dataset) for budget in ledger.budgets()]
    found.append(_check_device(device, [budget.dataset for budget in ledger.budgets()]))
    for gap in ledger.gaps():
        found.append(_finding(False, f"ledger: {gap.cause}. Run `blindsum client reconcile`."))
    return connected and all(found)


def _check_connection(folder: MemberFolder) -> bool:
    member = folder.membership
    try:
        check_clock(CoordinatorClient(folder.path).time())
    except BlindsumError as error:
        return _finding(False, f"connection: {error}")
    _finding(True, f"connection: {member.address} knows the {member.role} {member.name}")
    expires = folder.membership.parsed_certificate.not_valid_after_utc
    return _finding(True, f"certificate: valid until {expires:%F}, and renewed halfway there")


def _check_keys(folder: MemberFolder) -> bool:
    loose = [key for key in folder.path.glob("*.key") if key.stat().st_mode & 0o077]
    for key in loose if os.name == "posix" else []:
        return _finding(False, f"keys: others can read {key}. Run: chmod 600 {folder.path}/*.key")
    return True


def _check_device(setting: str, datasets: list[Dataset]) -> bool:
    """Try the device, unless the choice is automatic and the site has only tables."""
    offered = [dataset.registration for dataset in datasets if dataset.path]
    if setting == "auto" and all(registration and registration.form for registration in offered):
        return _finding(
            True, "device: cpu for table jobs. Add --job to try a task that uses torch."
        )
    try:
        return _finding(True, f"device: {try_device(setting).text}")
    except BlindsumError as error:
        return _finding(False, f"device: {error}")


def _check_file(dataset: Dataset) -> bool:
    name = f'data: dataset "{dataset.name}"'
    if dataset.path and (it := dataset.registration) and it.form and it.is_query:
        try:
            open_table(Path(dataset.path), it.form)
        except InputError as error:
            return _finding(False, f"{name}: {error}")
        return _finding(True, f"{name} is a query of {dataset.path}")
    if dataset.path is None or os.access(dataset.path, os.R_OK):
        return _finding(True, f"{name} is {dataset.path or 'no longer offered'}")
    if os.path.lexists(dataset.path):
        return _finding(False, f"{name}: cannot read {dataset.path}. Let this account read it.")
    return _finding(
        False, f"{name}: {dataset.path} is gone. Restore it, or use `blindsum client update`."
    )


def _check_job(folder: MemberFolder, budget: Budget | None, job: Job, source: Path) -> bool:
    if budget is None or budget.dataset.path is None:
        return _finding(
            False, f'dataset: "{job.dataset}" is not offered. Use `blindsum client add`.'
        )
    allowed, dataset = _check_terms(folder, job, budget), budget.dataset
    try:
        require_columns(job, folder.membership.name, dataset.registration)
    except RefusalError as error:
        return _finding(False, f"{error.rule}: {error}. {error.remedy}")
    try:
        if job.code:
            wanted = code_hash(job.code, read_bundle(job.code, source))
            if not Approvals(folder.approvals).is_approved(wanted):
                command = f"blindsum client approve {folder.path} {wanted}"
                return _finding(
                    False, f"code: not run, as it is not approved. Read it, then: {command}"
                )
        if job.vertical and folder.membership.name not in job.vertical.parties:
            return _finding(False, f"parties: the job does not name {folder.membership.name}.")
        if isinstance(job.task, YoloTask):  # Its checkpoint stays with the analyst.
            job = job.model_copy(update={"task": job.task.model_copy(update={"weights": None})})
        schema = job.schema_at(folder.membership.name)
        if job.task.executor != "tabular" or schema is None:
            prepared = _try_task(folder, Submission.build(job, source), dataset)
            if prepared.device and load_policy(folder.policy).device == "auto":
                _finding(True, f"device: {prepared.device.text}")
            if prepared.broken:
                raise prepared.broken.error()
            lines, warnings = (
                prepared.report
                if job.vertical
                else [f"{count_of(prepared.units, dataset.unit)} to train on"],
                prepared.warnings,
            )
        else:
            path = Path(budget.dataset.path)
            rows = read_registered(path, dataset.registration, schema, person=dataset.person)
            lines, warnings = describe_fit(rows, schema)
    except (BlindsumError, OSError) as error:
        for line in error.trace.splitlines() if isinstance(error, WorkError) else []:
            say(line)
        return _finding(False, f"data: {error}")
    _finding(True, f"data: read {dataset.path}")
    for line in ["", *lines, "", *(f"Warning: {warning}" for warning in warnings)]:
        say(line)
    say("Nothing was sent, and no budget was spent.")
    return allowed


def _check_terms(folder: MemberFolder, job: Job, budget: Budget) -> bool:
    terms = Terms.of(job)
    refusals: list[RefusalError] = load_policy(folder.policy).refusals(
        job, budget.dataset.unit, terms.epsilon, folder.membership.name
    )
    try:
        if budget.on_hold:
            raise OnHoldError
        if terms.calibration:
            budget.order_for(terms.calibration, terms.delta)
    except (BudgetError, OnHoldError) as error:
        refusals.append(error)
    if job.vertical and (epsilon := job.privacy.label_epsilon):
        try:
            LabelStore(folder.labels, budget).require(LabelTerms.of(job.vertical, epsilon))
        except RefusalError as error:
            refusals.append(error)
    for refusal in refusals:
        _finding(False, f"{refusal.rule}: {refusal}" + f". {refusal.remedy}" * bool(refusal.remedy))
    cost = f"take epsilon {terms.epsilon:.4g}, and one of about {budget.epsilon_left:.3g} fits"
    cost = cost if job.privacy.enabled else 'mark the ledger "no guarantee"'
    return not refusals and _finding(True, f"policy and budget: the job would {cost}")


def _try_task(folder: MemberFolder, submission: Submission, dataset: Dataset) -> Prepared:
    async def prepare(setup: Setup) -> Prepared:
        policy = load_policy(folder.policy)
        worker = ProcessWorker(
            setup.model_copy(update={"ranks": policy.ranks, "device": policy.device})
        )
        try:
            return await worker.prepare()
        finally:
            await worker.close()

    study, key = Study.parse("check", submission.package), secrets.token_bytes(KEY_BYTES)
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        name = folder.membership.name
        return asyncio.run(prepare(worker_setup(name, study, dataset, Path(scratch), key)))


def _finding(good: bool, text: str) -> bool:
    say(f"{'ok     ' if good else 'PROBLEM'} {text}")
    return good
