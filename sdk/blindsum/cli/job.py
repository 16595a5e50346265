"""`blindsum job` and `blindsum sites`: a study lead's commands."""

import csv
import json as jsonlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import As, JobEpsilon, JobFile, JobId, Json, Person, Set, by_site, names
from blindsum.terminal import note, say, table, warn
from blindsum_common.errors import InputError

if TYPE_CHECKING:
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum_common.results.summary import Summary
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer(help="Write, submit and follow jobs.", no_args_is_help=True)


def _remote(folder: Path) -> "CoordinatorClient":
    from blindsum.jobs.remote import CoordinatorClient

    return CoordinatorClient(folder)


@app.command()
@with_form_options
def draft(
    target: Annotated[str, Option(metavar="COL", help="The column to predict.")],
    dataset: Annotated[str, Option(metavar="NAME", help="The name that sites register.")],
    sample: Annotated[
        Path | None, Argument(metavar="SAMPLE", help="A table that is fit to publish.")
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
    *,
    form: "FormOptions",
) -> None:
    """Print a commented job file for a table, or for several parties' columns."""
    from blindsum.drafting import draft_job, draft_vertical

    if party or id:
        if not (party and id) or sample or person or form.columns or dictionary:
            raise InputError(
                "A vertical job takes --id COL and a --party NAME=SAMPLE for each party, and no "
                "other SAMPLE, --person, --columns or --dictionary."
            )
        samples = by_site("--party", party, "NAME=SAMPLE, as in bank=bank.csv")
        paths = {name: Path(path) for name, path in samples.items()}
        text = draft_vertical(paths, id, target, dataset, names(features), form)
    elif sample is None:
        raise InputError("Name the SAMPLE: a table, or with --dictionary a data dictionary.")
    else:
        text = draft_job(
            sample,
            target=target,
            dataset=dataset,
            person=person,
            features=names(features),
            options=form,
            dictionary=dictionary,
        )
    sys.stdout.buffer.write(text.encode())


@app.command()
def sample(job: JobFile, rows: Annotated[int, Option(metavar="N")] = 100) -> None:
    """Print made-up rows that fit a job, as CSV: a template for sites, and data to simulate on."""
    from blindsum.drafting import sample_rows
    from blindsum_common.job.load import load_job

    made_up = sample_rows(load_job(job), rows)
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
    from blindsum.jobs.loading import load_with_model
    from blindsum.jobs.submission import Submission, preview, with_sites
    from blindsum.jobs.unconfirmed import job_warnings
    from blindsum_common.job.load import parse_overrides

    remote = _remote(member)
    loaded = load_with_model(job, parse_overrides(overrides or []), remote)
    listed = remote.sites(loaded.sites or ())
    loaded = with_sites(loaded, listed)
    submission = Submission.build(loaded, job.parent, remote)
    lines, warnings = preview(submission, len(listed))
    warnings += job_warnings(loaded, listed)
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
    from blindsum.jobs.results import holds_detector, write_results
    from blindsum_common.results.summary import SOFT_LABELS_FILE

    remote = _remote(member)
    summary = remote.status(job_id)
    out = out or Path(job_id)
    note(write_results(out, remote.fetch(job_id)))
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
    from blindsum.jobs.unconfirmed import federation_lines, trust_text
    from blindsum_common.job.capacity import jobs_text

    listed = _remote(member).sites(epsilon=epsilon)
    if json:
        print(jsonlib.dumps(listed, indent=2))
        return
    rows = []
    for site in listed:
        datasets = [
            f"{d['name']} ({d['unit']}"
            + ("" if d["epsilon_left"] is None else f", epsilon {d['epsilon_left']:.4g} left")
            + ("" if d["jobs_left"] is None else f": {jobs_text(d['jobs_left'], epsilon)}")
            + ")"
            for d in site["datasets"]
        ]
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
