"""Commands that need no federation."""

import json as jsonlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import JobFile, Json, Person, Set, by_site
from blindsum.terminal import note, say, warn
from blindsum_common.errors import InputError

if TYPE_CHECKING:
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer()

ModelDir = Annotated[Path, Argument(metavar="MODEL_DIR", help="A results folder.")]
Table = Annotated[Path, Argument(metavar="TABLE")]


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where results go.")] = Path("blindsum-demo"),
) -> None:
    """Train on real data with a coordinator and three sites on this machine."""
    from blindsum.cli.demo import run_demo

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_demo(out)


@app.command()
@with_form_options
def simulate(
    job: JobFile,
    out: Annotated[Path, Option(metavar="DIR", help="Where results go.")],
    site: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="A site's data. Repeat it.")
    ] = None,
    folder: Annotated[
        Path | None, Option("--sites", metavar="DIR", help="A folder with an entry for each site.")
    ] = None,
    data: Annotated[Path | None, Option(metavar="PATH", help="One dataset, to --split.")] = None,
    split: Annotated[
        str | None, Option(metavar="HOW", help="column:NAME, even:SITES or dirichlet:SITES:ALPHA.")
    ] = None,
    dropout: Annotated[float, Option(metavar="P", help="The share that leave each sum.")] = 0.0,
    ray_address: Annotated[
        str | None, Option(metavar="ADDRESS", help="An existing cluster, for --engine ray.")
    ] = None,
    overrides: Set = None,
    engine: Annotated[
        Literal["inline", "processes", "ray"],
        Option(help="One process, real daemons over TLS, or Ray.", case_sensitive=False),
    ] = "inline",
    person: Person = None,
    misbehave: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=KIND",
            help="A site that does flip, negate, garbage, noise, zeros, copy or sybil.",
        ),
    ] = None,
    member: Annotated[
        Path | None,
        Option("--as", metavar="DIR", help="To fetch a model that the job names by id."),
    ] = None,
    *,
    form: "FormOptions",
) -> None:
    """Run a job on local files, with the real protocol. No site's budget is spent."""
    from blindsum import simulation
    from blindsum.jobs.remote import CoordinatorClient
    from blindsum_common.job.load import parse_overrides

    if sum(map(bool, (site, folder, data))) != 1 or bool(data) != bool(split):
        raise InputError(
            "Give a --site NAME=PATH for each site, or --sites, or --data and --split."
        )
    sites = folder or data or by_site("--site", site or [], "NAME=PATH, as in bern=bern.csv")
    bad = by_site("--misbehave", misbehave or [], "NAME=KIND, as in bern=flip")
    settings = parse_overrides(overrides or [])
    if person is not None:
        settings["privacy.person"] = person
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    summary = simulation.simulate(
        job,
        sites,
        out,
        overrides=settings,
        engine=engine,
        form=vars(form),
        misbehave=bad,
        split=split,
        dropout=dropout,
        ray_address=ray_address,
        remote=CoordinatorClient(member) if member else None,
    )
    for line in summary.lines():
        say(line)


@app.command()
@with_form_options
def predict(
    model_dir: ModelDir,
    table: Table,
    out: Annotated[Path, Option(metavar="CSV", help="Where to write the predictions.")],
    id: Annotated[
        str | None, Option("--id", metavar="COL", help="A column to copy beside the predictions.")
    ] = None,
    horizon: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="For a survival model: the risk by this time. Repeat it."),
    ] = None,
    *,
    form: "FormOptions",
) -> None:
    """Write a line of predictions for each row of a table, to be set beside it."""
    from blindsum.models import prediction

    for warning in prediction.predict(model_dir, table, out, form, id, horizon or ()):
        warn(warning)
    note(f"Wrote {out}.")


@app.command()
@with_form_options
def evaluate(
    model_dir: ModelDir,
    table: Table,
    by: Annotated[
        str | None, Option(metavar="COL", help="Also score each group of this column.")
    ] = None,
    threshold: Annotated[
        list[float] | None,
        Option(metavar="P", help="For sensitivity and the like, in place of 0.5. Repeat it."),
    ] = None,
    json: Json = False,
    *,
    form: "FormOptions",
) -> None:
    """Score a model on a local table, with its calibration. Nothing is sent."""
    from blindsum.models import scoring

    evaluation = scoring.evaluate(model_dir, table, form, by, threshold or None)
    print(jsonlib.dumps(evaluation.as_json(), indent=2) if json else "\n".join(evaluation.lines()))
