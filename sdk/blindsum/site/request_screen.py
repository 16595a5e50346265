"""The screen on which an administrator decides a request, worked out by the site from the job.

A submitter's text must not pass for the site's. So only the site's labels start in the first
column, the submitter's words are in quotes or behind a bar, and control characters are spelled out.
Lines are wrapped here, since a terminal would wrap them into the first column. Nothing is cut
short, and the guarantee and the cost come last, where no length of text can push them out of view.
"""

import json
import re
import shutil
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from blindsum.site import request_terms
from blindsum_client.datasets.registration import columns_read
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import ApprovalRequest, Approvals
from blindsum_client.policy.rules import load_policy
from blindsum_client.privacy.ledger import Budget, Ledger
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import NO_MODEL, Manifest
from blindsum_common.settings.columns import Column
from blindsum_common.settings.data import data_of
from blindsum_common.settings.toml import validate
from blindsum_common.tasks.bundle import code_hash
from blindsum_common.tasks.start import Start
from blindsum_common.text import count_of, printable
from blindsum_common.v1.site_pb2 import JobPackage

_LABEL_WIDTH, _LEAST_WIDTH, _MOST_WIDTH = 11, 40, 120
_BAR = "| "
# The keys of `[task]` that have a place of their own on the screen, or that hold a model.
_SHOWN_ELSEWHERE = {"kind", "columns", "parties", "entry", "files", "options", "trained", "start"}
_OF_THE_TARGET = {"target", "classes", "min", "max", "missing"}
_KINDS = {
    "table": "Trains a model on a table",
    "python": "Trains a model with the submitter's own code",
    "yolo": "Trains an object detector",
    "describe": "Describes a cohort",
    "regression": "Fits a regression",
    "survival": "Estimates survival",
    "evaluate": "Scores an existing model",
    "vertical": "Joins this site's rows with other parties' by ID, for a model split among them",
}


def request_lines(site: MemberFolder, ledger: Ledger, request: ApprovalRequest) -> list[str]:
    """Return the summary of a request: who asks and why, what is read and leaves, and the cost."""
    study, name = _study(request), site.membership.name
    job, policy = study.job, load_policy(site.policy)
    budget, approvals = ledger.budget(job.dataset), Approvals(site.approvals)
    _require_whole_code(job, request, approvals.files(request))
    sections = {
        "Job": [f"{request.job_id} ({approvals.state(request)}), named {_quote(job.name)}"],
        "Asked by": [f"{_quote(request.submitter)}, as the coordinator names the analyst"],
        "Purpose": _barred(job.purpose) if job.purpose else ["None is stated."],
        "Task": _task(job),
        "Settings": [_settings(job)],
        "Sites": _sites(job, name),
        "Reads": _reads(job, name, budget),
        "Rows": _rows(job, name),
        "Leaves": request_terms.leaves(study, name, policy),
        "Guarantee": request_terms.guarantee(job, name, policy, budget),
        "Cost": request_terms.cost(study, name, policy, budget, ledger.account(study.id)),
        "Approval": _scope(approvals, request),
    }
    return [line for label, texts in sections.items() for line in _section(label, texts)]


def code_lines(files: Mapping[str, bytes]) -> list[str]:
    """Return all of a job's code. A bar starts each line of it, and a plus continues one."""
    lines: list[str] = []
    for name, data in files.items():
        lines += _section("File", [_quote(name)])
        # Split only where Python ends a line, so that what looks like a comment is one.
        for source in data.splitlines():
            text = printable(source.decode(errors="backslashreplace").expandtabs())
            room = _room(text, len(_BAR))
            first, *rest = [text[at : at + room] for at in range(0, len(text) or 1, room)]
            lines += [_BAR + first, *(f"+ {piece}" for piece in rest)]
        lines.append("")
    return lines


def _study(request: ApprovalRequest) -> Study:
    job = validate(Job, json.loads(request.job), "The job")
    manifest = Manifest.model_validate_json(request.manifest) if request.manifest else NO_MODEL
    package = JobPackage(job=request.job, submitter=request.submitter)
    return Study(request.job_id, package, job, manifest, None, b"")


def _require_whole_code(job: Job, request: ApprovalRequest, files: Mapping[str, bytes]) -> None:
    if job.code is None:
        return
    is_whole = files.keys() == {job.code.entry_file, *job.code.files}
    if not is_whole or (request.covers == "code" and code_hash(job.code, files) != request.hash):
        raise InputError(
            f"This site's copy of the code of {request.job_id} is not what the job brought. Delete "
            "the folder named by its hash and its .json file from approvals/, and the daemon "
            "writes them again."
        )


def _section(label: str, texts: Iterable[str]) -> Iterator[str]:
    for text in map(printable, texts):
        indent = _BAR if text.startswith(_BAR) else "  "
        room = _room(text, _LABEL_WIDTH)
        for line in textwrap.wrap(text, room, subsequent_indent=indent, break_on_hyphens=False):
            yield label.ljust(_LABEL_WIDTH) + line
            label = ""


def _room(text: str, margin: int) -> int:
    """How many of a text's characters surely fit on a line of the terminal, beside a margin."""
    columns = shutil.get_terminal_size((100, 24)).columns
    room = max(min(columns, _MOST_WIDTH), _LEAST_WIDTH) - margin
    is_wide = any(unicodedata.east_asian_width(character) in ("W", "F") for character in text)
    return room // 2 if is_wide else room


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _quoted(values: Iterable[object]) -> str:
    return ", ".join(map(_quote, values))


def _barred(text: str) -> list[str]:
    """Return a submitter's text by its own lines, since an SQL comment ends with its line."""
    return [_BAR + line for line in re.split(r"[\r\n]", text) if line.strip()]


def _task(job: Job) -> Iterator[str]:
    task = job.task
    if task.has_model and not job.trains:
        yield "Summarises the data, and trains nothing."
    else:
        yield f"{_KINDS[task.kind]}."
    if isinstance(start := getattr(task, "start", None), Start):
        yield f"It starts from a model, said to be that of the job {start.job}."
    if job.code:
        yield (
            f"It runs {_quote(job.code.entry)} from the files above, with the options "
            f"{_quote(job.code.options)}."
        )


def _settings(job: Job) -> str:
    """List the keys that have no other place on the screen, unless they have their defaults."""
    schema = job.schema_at(job.vertical.label_holder if job.vertical else "")
    shown = _SHOWN_ELSEWHERE | (_OF_THE_TARGET if schema and not job.vertical else set())
    tables = {"task": job.task.model_dump(mode="json", exclude=shown, exclude_defaults=True)}
    tables |= job.model_dump(
        mode="json",
        include={"training", "privacy", "aggregation", "compression"},
        exclude_defaults=True,
    )
    if not job.task.has_model:  # Such a job fixes the rest of `[training]` itself.
        tables["training"] = job.training.model_dump(include={"validation"})
    return "; ".join(
        f"[{name}] " + ", ".join(f"{key}={_quote(value)}" for key, value in table.items())
        for name, table in tables.items()
        if table
    )


def _sites(job: Job, site: str) -> Iterator[str]:
    if task := job.vertical:
        yield f"{_quoted(task.parties)}. The labels are at {_quote(task.label_holder)}."
        for name, party in task.parties.items():
            if name != site and party.columns:
                yield f"{_quote(name)} brings {_quoted(party.columns)}."
        return
    sites = _quoted(job.sites) if job.sites else "Any that offer the dataset"
    fetchers = "any analyst, and the sites that take part"
    if job.fetchers is not None:
        fetchers = ", ".join(["the submitter", *map(_quote, job.fetchers)])
    yield f"{sites}. The coordinator holds the results, for {fetchers}."


def _reads(job: Job, site: str, budget: Budget | None) -> Iterator[str]:
    dataset = f"the dataset {_quote(job.dataset)}"
    schema, read = job.schema_at(site), columns_read(job, site)
    if job.code:
        yield f"The code can read all of {dataset}, and whatever else this site's account can."
    if schema is None or read is None:
        if not job.code:
            yield f"The images of {dataset}, and their boxes."
        return
    names, ids = read
    yield f"{count_of(len(names), 'column')} of {dataset}: {_quoted(names) or 'it counts rows'}."
    if ids:
        yield f"The IDs in {_quoted(ids)}, to match people with the other parties."
    if budget and budget.dataset.person:
        yield f"{_quote(budget.dataset.person)}, only to keep each person's rows together."
    for name, expression in data_of(schema).derive.items():
        yield f"It derives {_quote(name)} as"
        yield from _barred(expression)
    columns = dict(schema.columns)
    if isinstance(job.task, SurvivalTask):  # Its settings describe the time and the event.
        columns = job.task.columns
    if schema.target:
        yield f"Target: {_column(schema.target, schema.described[schema.target])}."
    if columns:
        yield f"Values: {'; '.join(_column(*item) for item in columns.items())}."


def _column(name: str, column: Column) -> str:
    if column.categories is None:
        values = "{:.10g} to {:.10g}".format(*column.bounds)
    else:
        values = f"in {_quote(column.categories)}"
    if column.wildcards:
        values += " with wildcards"
    if column.missing:
        values += f" but not {_quote(column.missing)}"
    return f"{_quote(name)} {values}"


def _rows(job: Job, site: str) -> Iterator[str]:
    schema = job.schema_at(site)
    if schema and (where := data_of(schema).where):
        yield "Only those where"
        yield from _barred(where)
    elif job.vertical:
        yield "Those whose ID all parties have."
    else:
        yield "Those that the code chooses." if job.code else "All. The job has no filter."
    if isinstance(job.task, EvaluateTask) and site in job.task.trainers(job):
        yield "The job says that this site trained the model, so it reads only held-out units."


def _scope(approvals: Approvals, request: ApprovalRequest) -> Sequence[str]:
    if request.covers == "job":
        return ["It covers this job alone, exactly as it stands."]
    others = [
        it.job_id
        for it in approvals.requests()
        if it.hash == request.hash and it != request and approvals.state(it) == "waiting"
    ]
    return [
        "It covers the code and its options, NOT ONLY THIS JOB. Any other job with the same hash "
        "then runs unasked, for any analyst, dataset, purpose and settings that your policy "
        "allows. To decide on each job, set approve_every_job = true in policy.toml.",
        *([f"These also wait for it, and would start: {', '.join(others)}."] if others else []),
    ]
