"""`blindsum job` and `blindsum sites`: a study lead's commands."""

import csv
import functools
import json as jsonlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import As, JobEpsilon, JobFile, JobId, Json, Person, Set, by_site, names
from blindsum.terminal import note, say, table, warn

if TYPE_CHECKING:
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum_common.results.summary import Summary
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer(help="Write, submit and follow jobs.", no_args_is_help=True)

ModelAs = Annotated[
    Path | None, Option("--as", metavar="DIR", help="To fetch a model that is named by id.")
]


def _remote(folder: Path) -> "CoordinatorClient":
    from blindsum.jobs.remote import CoordinatorClient

    return CoordinatorClient(folder)


@app.command()
@with_form_options
def draft(
    sample: Annotated[
        Path | None,
        Argument(
            metavar="SAMPLE",
            help="A table that is fit to publish; to evaluate, a results folder or a job's id.",
        ),
    ] = None,
    kind: Annotated[
        Literal["table", "describe", "regression", "survival", "evaluate"],
        Option(help="A model that predicts, or another part of a study.", case_sensitive=False),
    ] = "table",
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="The name that sites register.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="COL", help="The column to predict or explain.")
    ] = None,
    family: Annotated[
        Literal["logistic", "linear", "poisson"] | None,
        Option(help="Of a regression. By default it follows the target.", case_sensitive=False),
    ] = None,
    time: Annotated[str | None, Option(metavar="COL", help="The length of follow-up.")] = None,
    event: Annotated[
        str | None, Option(metavar="COL", help="Whether follow-up ended with the event.")
    ] = None,
    event_values: Annotated[
        str | None,
        Option(metavar="A,B,...", help="The values of --event or --target that mean the event."),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COL", help="Give figures for each category, or each `site`.")
    ] = None,
    person: Person = None,
    features: Annotated[str | None, Option(metavar="A,B,...", help="Use only these.")] = None,
    dictionary: Annotated[
        bool, Option("--dictionary", help="SAMPLE is a data dictionary: a row for each column.")
    ] = False,
    party: Annotated[
        list[str] | None,
        Option(metavar="NAME=SAMPLE", help="For a vertical job: a party's columns. Repeat it."),
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="COL", help="The column by which parties match rows.")
    ] = None,
    member: ModelAs = None,
    *,
    form: "FormOptions",
) -> None:
    """Print a commented job file for a table, or for several parties' columns."""
    from blindsum.drafting.request import DraftRequest

    samples = by_site("--party", party or [], "NAME=SAMPLE, as in bank=bank.csv")
    request = DraftRequest(
        kind=kind,
        dataset=dataset,
        target=target,
        family=family,
        by=by,
        time=time,
        event=event,
        event_values=names(event_values),
        person=person,
        features=names(features),
        dictionary=dictionary,
        parties={name: Path(path) for name, path in samples.items()},
        id=id,
        connect=functools.partial(_remote, member) if member else None,
        form=form,
    )
    text = request.draft(sample)
    sys.stdout.buffer.write(text.encode())


@app.command()
def sample(
    job: JobFile, rows: Annotated[int, Option(metavar="N")] = 100, member: ModelAs = None
) -> None:
    """Print made-up rows that fit a job, as CSV: a template for sites, and data to simulate on."""
    from blindsum.drafting import sample_rows
    from blindsum.jobs.loading import load_with_model

    loaded = load_with_model(job, None, _remote(member) if member else None, simulated=None)
    made_up = sample_rows(loaded, rows)
    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as out:
        csv.writer(out, lineterminator="\n").writerows(made_up)


@app.command()
def submit(
    job: JobFile,
    member: As,
    wait: Annotated[bool, Option("--wait", help="Follow the job to its end.")] = False,
    overrides: Set = None,
) -> None:
    """Queue a job, and print its id."""
    from blindsum.jobs.submission import prepare
    from blindsum_common.job.load import parse_overrides

    remote = _remote(member)
    submission, lines, warnings = prepare(job, parse_overrides(overrides or []), remote)
    for line in lines:
        note(line)
    for warning in warnings:
        warn(warning)
    job_id = remote.submit(submission)
    print(job_id, flush=True)
    if wait:
        from blindsum.jobs.progress import follow

        _conclude(follow(remote.watch(job_id), sys.stderr), member)


@app.command("list")
def list_jobs(member: As, json: Json = False) -> None:
    """List the newest jobs."""
    from blindsum_common.results.summary import epsilon_text

    jobs = _remote(member).jobs()
    if json:
        print(jsonlib.dumps([job.model_dump() for job in jobs], indent=2))
        return
    rows = [
        [
            job.id,
            job.name,
            job.state,
            f"{job.rounds}/{job.rounds_planned}",
            "no DP" if job.epsilon is None else epsilon_text(job.epsilon),
            job.submitter,
        ]
        for job in jobs
    ]
    table(["id", "name", "state", "rounds", "epsilon", "analyst"], rows, "No jobs yet.")


@app.command()
def status(job_id: JobId, member: As, json: Json = False) -> None:
    """Show where a job stands."""
    _show(_remote(member).status(job_id), json)


@app.command()
def watch(
    job_id: JobId,
    member: As,
    json: Json = False,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="Write TensorBoard events here too.")
    ] = None,
) -> None:
    """Follow a job to its end. With --json, print the lines of rounds.jsonl."""
    from blindsum.jobs.progress import follow
    from blindsum.jobs.tensorboard import with_events

    updates = _remote(member).watch(job_id)
    updates = with_events(updates, tensorboard) if tensorboard else updates
    _conclude(follow(updates, sys.stdout, json=json), member)


@app.command()
def cancel(job_id: JobId, member: As, json: Json = False) -> None:
    """End a job, keeping its model so far. What sites have spent stays spent."""
    _show(_remote(member).cancel(job_id), json)


@app.command()
def fetch(
    job_id: JobId,
    member: As,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default, the job's id.")] = None,
    json: Json = False,
) -> None:
    """Write a job's model, summary and rounds to a folder."""
    from blindsum.jobs.results import holds_detector
    from blindsum_common.results.summary import SOFT_LABELS_FILE

    out = out or Path(job_id)
    summary, done = _remote(member).download(job_id, out)
    note(done)
    _show(summary, json)
    if not summary.ended:
        warn("The job has not ended. Fetch it again when it has.")
    elif (out / SOFT_LABELS_FILE).exists():
        note(f"Next: blindsum job student JOB {out}")
    elif holds_detector(out):
        note(f"Next: blindsum job checkpoint JOB {out}")


@app.command()
def student(
    job: JobFile,
    results: Annotated[Path, Argument(metavar="DIR", help="As `job fetch` wrote it.")],
    overrides: Set = None,
) -> None:
    """Train the model of a distill job from its soft labels, on this machine."""
    from blindsum.jobs.results import write_student
    from blindsum_common.job.load import load_job, parse_overrides

    note(write_student(load_job(job, parse_overrides(overrides or [])), job.parent, results))


@app.command()
def checkpoint(
    job: JobFile,
    results: Annotated[Path, Argument(metavar="DIR", help="As `job fetch` wrote it.")],
    overrides: Set = None,
) -> None:
    """Turn the tensors of a yolo job into a checkpoint that Ultralytics loads."""
    from blindsum.jobs.results import write_checkpoints
    from blindsum_common.job.load import load_job, parse_overrides

    note(write_checkpoints(load_job(job, parse_overrides(overrides or [])), results))


def sites(member: As, epsilon: JobEpsilon = 3.0, json: Json = False) -> None:
    """Show who is enrolled and online, with the datasets and budgets that they choose to show."""
    from blindsum.jobs.unconfirmed import dataset_text, federation_lines, trust_text

    listed = _remote(member).sites(epsilon=epsilon)
    if json:
        print(jsonlib.dumps(listed, indent=2))
        return
    rows = []
    for site in listed:
        datasets = [dataset_text(it, epsilon) for it in site["datasets"]]
        state = "online" if site["online"] else "offline"
        rows.append(
            [site["name"], state, site["fingerprint"], trust_text(site), "; ".join(datasets)]
        )
    headings = ["site", "state", "fingerprint", "peers", "datasets"]
    table(headings, rows, "No sites have enrolled yet.")
    for line in federation_lines(listed):
        say(line)


def _show(summary: "Summary", json: bool) -> None:
    if json:
        print(summary.model_dump_json(indent=2))
    else:
        for line in summary.lines():
            say(line)


def _conclude(summary: "Summary", member: Path) -> None:
    """Print a job's last summary and the next step, or exit with 1 if it did not finish."""
    from blindsum_common.results.summary import VERTICAL

    for line in summary.lines():
        note(line)
    if summary.state != "finished":
        raise Exit(1)
    # A vertical job has nothing to fetch: its model and scores stay at the parties.
    if summary.rounds and summary.algorithm != VERTICAL:
        note(f"Next: blindsum job fetch {summary.id} --as {member} --out DIR")
