"""The contents of `dpia.md`: what holds for each job, said once for all of which it is true."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from blindsum.reporting import facts
from blindsum.reporting.history import JobHistory
from blindsum_common.results.summary import Organisation, bytes_text
from blindsum_common.tasks.yolo import YoloTask

FactT = TypeVar("FactT", bound=Hashable)


def annex_context(histories: Sequence[JobHistory]) -> dict[str, object]:
    """What the annex's template needs. Each fact comes with the numbers of the jobs it is about."""
    jobs, rounds = [it.job for it in histories], [it for own in histories for it in own.rounds]

    def merged(of: Callable[[JobHistory], Iterable[FactT]]) -> list[tuple[FactT, str]]:
        found: dict[FactT, dict[str, None]] = {}
        for number, history in enumerate(histories, 1):
            for fact in of(history):
                found.setdefault(fact, {})[str(number)] = None
        return [(fact, _which([*own], len(histories))) for fact, own in found.items()]

    def lines(of: Callable[[JobHistory], Iterable[str]]) -> list[str]:
        return [f"{text} ({which})" if which else text for text, which in merged(of)]

    return {
        "histories": histories,
        "trains": any(job.trains for job in jobs),
        "predicts": any(map(facts.predicts, jobs)),
        "has_code": any(job.code for job in jobs),
        "simulations": lines(_simulation),
        "processing": lines(lambda it: [facts.processing(it.job)]),
        "purposes": lines(lambda it: [_purpose(it)]),
        "reading": lines(_reading),
        "columns": merged(lambda it: facts.columns(it.job)),
        "flows": merged(lambda it: facts.flows(it.job, it.summary)),
        "up": bytes_text(sum(it.bytes_up for it in rounds)),
        "down": bytes_text(sum(it.bytes_down for it in rounds)),
        "parties": merged(_parties),
        "recipients": lines(_recipients),
        "safeguards": lines(lambda it: facts.safeguards(it.job)),
        "accuracy": lines(lambda it: [_accuracy(it)]),
        "heads": lines(_audit_head),
        "guarantees": [facts.guarantee(it.job, it.summary) for it in histories],
        "risks": lines(lambda it: facts.risks(it.job, it.summary)),
    }


def _which(numbers: Sequence[str], count: int) -> str:
    """Name some of the jobs, or return "" for all of them."""
    if len(numbers) == count:
        return ""
    return f"job{'s' if numbers[1:] else ''} {', '.join(numbers)}"


def _simulation(history: JobHistory) -> Iterator[str]:
    if history.simulated:
        yield "One machine held every site's file, so no safeguard stood between real parties."


def _purpose(history: JobHistory) -> str:
    if purpose := history.job.purpose:
        return f"Purpose, as the submitter stated it: {purpose}"
    return "The submitter stated no purpose."


def _reading(history: JobHistory) -> Iterator[str]:
    job = history.job
    if any(facts.columns(job)):
        yield "Only the columns below were used."
    elif job.code:
        yield (
            f"The job's own code chose what to read from each site's dataset: {job.code.entry}, "
            f"with the hash {history.evidence.code_hash}."
        )
    elif isinstance(job.task, YoloTask):
        classes = ", ".join(job.task.classes)
        yield f"The job read images and their boxes, of these classes: {classes}."
    else:
        yield "Rows were counted, and no column was described."
    if job.privacy.unit == "person" and not job.code:
        yield "Each site also read what names the person."


def _parties(history: JobHistory) -> Iterator[tuple[str, str, str]]:
    summary = history.summary
    members = [("The coordinator", history.evidence.coordinator)]
    for site in sorted({*summary.sites, *summary.accepted}):
        members.append((site, summary.organisations.get(site, Organisation())))
    for member, declared in members:
        yield member, declared.name or "not declared", declared.country or "not declared"


def _recipients(history: JobHistory) -> Iterator[str]:
    for site, why in history.summary.refusals.items():
        yield f"{site} refused ({why})."
    yield facts.recipients(history.job, history.summary)
    for download in history.evidence.downloads:
        yield f"{download.member} fetched the results at {download.time}."
    if not history.evidence.downloads:
        yield "The audit log shows no download of the results so far."


def _accuracy(history: JobHistory) -> str:
    if history.job.task.has_model or history.summary.state != "finished":
        return history.summary.scores_text() or "Not measured"
    return "The report gives the estimates, with 95% intervals"


def _audit_head(history: JobHistory) -> Iterator[str]:
    head = history.evidence.audit_head
    yield f"The coordinator's log stood at entry {head.get('number')}, hash {head.get('hash')}"
