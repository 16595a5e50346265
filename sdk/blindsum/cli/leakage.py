"""`blindsum leakage`: testing in simulation what a job reveals about its data."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import JobFile, Person, Set, by_site
from blindsum.terminal import note, say
from blindsum_common.errors import BlindsumError

if TYPE_CHECKING:
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer()


@app.command()
@with_form_options
def leakage(
    job: JobFile,
    site: Annotated[list[str], Option(metavar="NAME=PATH", help="A site's data. Repeat it.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where leakage.json and pictures go.")],
    overrides: Set = None,
    person: Person = None,
    *,
    form: "FormOptions",
) -> None:
    """Test what your own job reveals, in simulation, with its protections off and on."""
    from blindsum.leakage import check_leakage
    from blindsum_common.job.load import parse_overrides

    sites = by_site("--site", site, "NAME=PATH, as in bern=bern.csv")
    settings = parse_overrides(overrides or [])
    if person is not None:
        settings["privacy.person"] = person
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = check_leakage(job, sites, out, overrides=settings, options=form, tell=note)
    for line in report.lines():
        say(line)
    if report.exceeded:
        raise BlindsumError(
            "The job leaks more than its epsilon allows. Do not run it on real data. Look for task "
            "code that mixes examples, and if there is none, report this as a bug."
        )
