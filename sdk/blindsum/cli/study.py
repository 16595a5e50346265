"""`blindsum job`: the commands that come before and after training."""

import json as jsonlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import JobFile, Json, Set, by_site, names
from blindsum.terminal import note, say, warn
from blindsum_common.errors import InputError

if TYPE_CHECKING:
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer()

OptionalAs = Annotated[
    Path | None, Option("--as", metavar="DIR", help="The folder made by `client join`.")
]


@app.command()
@with_form_options
def plan(
    job: JobFile,
    member: OptionalAs = None,
    sizes: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Each site's rows; 20x500 is twenty sites of 500."),
    ] = None,
    bandwidth: Annotated[
        float, Option(metavar="MBIT", help="The speed of the slowest site's link.")
    ] = 100,
    latency: Annotated[float, Option(metavar="MS", help="The time of a round trip.")] = 30,
    speed: Annotated[
        float | None, Option(metavar="N", help="Examples that a site trains on in a second.")
    ] = None,
    sample: Annotated[
        Path | None,
        Option(metavar="TABLE", help="Public rows like the sites', in place of made-up ones."),
    ] = None,
    event_rate: Annotated[
        float | None, Option(metavar="P", help="The share of made-up rows that have the event.")
    ] = None,
    overrides: Set = None,
    *,
    form: "FormOptions",
) -> None:
    """Estimate a job's noise or its intervals, epsilon, traffic and time. No budget is spent."""
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum.planning.plan import plan_job
    from blindsum_common.job.load import parse_overrides

    found = plan_job(
        job,
        parse_overrides(overrides or []),
        CoordinatorClient(member) if member else None,
        sizes=names(sizes),
        bandwidth=bandwidth,
        latency=latency,
        speed=speed,
        sample=sample,
        event_rate=event_rate,
        form=form,
    )
    if found.assumption:
        warn(found.assumption)
    for line in found.lines:
        say(line)
    for warning in found.warnings:
        warn(warning)


@app.command()
def assess(
    job: JobFile,
    member: OptionalAs = None,
    site: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="In place of --as: simulate. Repeat it.")
    ] = None,
    epsilon: Annotated[float, Option(metavar="E", help="What it takes from each budget.")] = 1.0,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Measure how much the sites differ, and summarise each column, as a small job."""
    from blindsum import simulation
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum.jobs.submission import Submission
    from blindsum_common.algorithms.studies.base import StudyTask
    from blindsum_common.job.kinds import KINDS
    from blindsum_common.job.load import load_job, parse_overrides, read_job
    from blindsum_common.settings.defaults import task_kind

    if (member is None) == (not site):
        raise InputError("Give either --as DIR to ask the federation, or a --site for each file.")
    settings = {"privacy.epsilon": epsilon} | parse_overrides(overrides or []) | {"assess": "only"}
    task = read_job(job, settings).get("task")
    kind = KINDS.get(task_kind(task)) if isinstance(task, dict) else None
    if kind and issubclass(kind.section, StudyTask):
        raise InputError(
            "`job assess` is for a job that trains a model, and this one trains nothing. To see "
            'how sites differ, submit a job of kind "describe" with by = "site".'
        )
    if member:
        remote = CoordinatorClient(member)
        job_id = remote.submit(Submission.build(load_job(job, settings), job.parent))
        note(f"Submitted {job_id}.")
        last_detail = ""
        for _, summary in remote.watch(job_id):
            if summary.detail not in ("", last_detail) and not summary.ended:
                last_detail = summary.detail
                note(last_detail)
    else:
        sites = by_site("--site", site or [], "NAME=PATH, as in bern=bern.csv")
        with tempfile.TemporaryDirectory(prefix="blindsum-") as out:
            summary = simulation.simulate(job, sites, out, overrides=settings, quiet=True)
    if json:
        print(summary.model_dump_json(indent=2))
    else:
        for line in summary.lines():
            say(line)
    if summary.state != "finished":
        raise Exit(1)


@app.command()
def compare(
    jobs: Annotated[
        list[str], Argument(metavar="JOB...", help="Results folders, or with --as jobs' ids.")
    ],
    member: OptionalAs = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Rank by this, and not auc, accuracy or rmse.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare finished table jobs on the same held-out units. No budget is spent."""
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum.models import comparison

    found = comparison.compare(jobs, CoordinatorClient(member) if member else None, metric)
    if json:
        print(jsonlib.dumps(found.as_json(), indent=2))
    else:
        for line in found.lines():
            say(line)


@app.command()
def report(
    jobs: Annotated[
        list[str], Argument(metavar="ID...", help="Jobs' ids; without --as, results folders.")
    ],
    member: OptionalAs = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="By default, ID, or `report` for several.")
    ] = None,
    json: Json = False,
) -> None:
    """Write report.html, with results and methods, and dpia.md, an annex for a DPIA."""
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum.reporting import JobHistory, write_report

    remote, several = CoordinatorClient(member) if member else None, len(jobs) > 1
    histories = [JobHistory.ask(remote, it) if remote else JobHistory.read(Path(it)) for it in jobs]
    for it in histories:
        if it.denial:
            warn(f"The report lacks the results of {it.summary.id}. {it.denial}")
    paths = write_report(histories, out or Path("report" if several else jobs[0]))
    note("Wrote {} and {}.".format(*paths))
    if json and several:
        print(jsonlib.dumps([it.summary.model_dump(mode="json") for it in histories], indent=2))
    elif json:
        print(histories[0].summary.model_dump_json(indent=2))
