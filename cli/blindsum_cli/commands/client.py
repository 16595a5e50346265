"""`blindsum client`: a site administrator's commands."""

import asyncio
import json as jsonlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from blindsum.errors import InputError
from blindsum.text import require_name
from blindsum_cli.commands.options import Columns, Folder, Json, JsonLog, Person, names
from blindsum_cli.terminal import say, table

app = Typer(help="Join a federation, and run a site.", no_args_is_help=True)

DatasetName = Annotated[str, Argument(metavar="DATASET", help="The name that jobs ask for.")]


@app.command()
def join(folder: Folder, invite: Annotated[Path, Argument(metavar="INVITE")]) -> None:
    """Enrol with an invite, as a site or an analyst. Keys are made here and stay here."""
    from blindsum.identity import fingerprint
    from blindsum_client import joining
    from blindsum_client.folder import MemberFolder

    own = MemberFolder(folder)
    member = joining.join(own, invite)
    say(f"Joined {member.address} as the {member.role} {member.name}.")
    if member.role == "site":
        say(f"Fingerprint: {fingerprint(own.identity().public)}")
        say(f"Read {folder / own.policy.name}, then:")
        say(f"  blindsum client add {folder} DATASET PATH --epsilon 10")
        say(f"  blindsum client run {folder}")
    else:
        say(f"Next: blindsum sites --as {folder}")


@app.command()
def add(
    folder: Folder,
    dataset: DatasetName,
    path: Annotated[Path, Argument(metavar="PATH", help="A table, or what a Python task reads.")],
    epsilon: Annotated[float, Option(metavar="E", help="The lifetime budget, over all jobs.")],
    delta: Annotated[float, Option(metavar="D", help="The lifetime delta.")] = 1e-4,
    person: Person = None,
    columns: Columns = None,
) -> None:
    """Offer a dataset under a name, and fix its privacy unit and lifetime budget."""
    from blindsum_cli.datasets import review
    from blindsum_client.folder import MemberFolder
    from blindsum_client.ledger import Dataset, Ledger

    site = MemberFolder(folder).require_site()
    if not 0 < epsilon <= 1e9:
        raise InputError(f"--epsilon {epsilon:g} is not a budget. Give a number above 0, like 10.")
    if not 0 < delta < 1:
        raise InputError(f"--delta {delta:g} is not between 0 and 1. The default is 1e-4.")
    if person is not None and not person.strip():
        raise InputError("--person is empty. Name a column, or leave the option out.")
    path.stat()
    name, where = require_name(dataset, "a dataset"), str(path.absolute())
    ledger, added = (
        Ledger(site.ledger),
        Dataset(name, where, person, names(columns), epsilon, delta),
    )
    ledger.add(added)
    say(f'Added "{name}": epsilon {epsilon:g} and delta {delta:g} for each {added.unit}, for life.')
    review(added, ledger)


@app.command()
def run(folder: Folder, json: JsonLog = False) -> None:
    """Run the site's daemon until stopped. It only dials out."""
    from blindsum.log import make_log
    from blindsum_client.daemon import run_daemon
    from blindsum_client.folder import MemberFolder

    asyncio.run(run_daemon(MemberFolder(folder), make_log(sys.stdout, json=json)))


@app.command()
def check(
    folder: Folder,
    job: Annotated[Path | None, Option("--job", metavar="JOB", help="A job file.")] = None,
) -> None:
    """Check the connection, and how well the data fit a job. Nothing is sent or spent."""
    from blindsum_cli.checking import check_member
    from blindsum_client.folder import MemberFolder

    if not check_member(MemberFolder(folder), job):
        raise Exit(1)


@app.command()
def budget(
    folder: Folder,
    dataset: Annotated[str | None, Argument(metavar="[DATASET]", show_default=False)] = None,
    json: Json = False,
) -> None:
    """Show each dataset's lifetime budget, and the jobs that have drawn on it."""
    from blindsum_cli.budgets import budget_facts, show_budget
    from blindsum_client.folder import MemberFolder
    from blindsum_client.ledger import Ledger

    budgets = Ledger(MemberFolder(folder).require_site().ledger).budgets()
    chosen = [budget for budget in budgets if dataset in (None, budget.dataset.name)]
    if dataset is not None and not chosen:
        raise InputError(f"This site has no dataset {dataset!r}. Leave the name out to list all.")
    if json:
        print(jsonlib.dumps([budget_facts(budget) for budget in chosen], indent=2))
    elif not chosen:
        say(f"No datasets yet. Add one with `blindsum client add {folder} DATASET PATH`.")
    else:
        for one in chosen:
            show_budget(one)


@app.command()
def approve(
    folder: Folder,
    which: Annotated[
        str | None, Argument(metavar="[HASH]", help="A hash, or a job's id.", show_default=False)
    ] = None,
    show: Annotated[bool, Option("--show", help="Print its code, and approve nothing.")] = False,
) -> None:
    """List the code and jobs that wait for approval, show one, or approve it."""
    from blindsum_client.approvals import Approvals
    from blindsum_client.folder import MemberFolder

    approvals = Approvals(MemberFolder(folder).require_site().approvals)
    if which is None:
        rows = [
            [
                *(r.hash, "approved" if approvals.is_approved(r.hash) else "waiting"),
                *(r.covers, r.job_id, r.submitter),
            ]
            for r in approvals.requests()
        ]
        table(["hash", "state", "covers", "first asked by", "analyst"], rows, "Nothing is waiting.")
        if any("waiting" in row for row in rows):
            say(f"Read one with `blindsum client approve {folder} HASH --show`.")
    elif show:
        for line in approvals.describe(approvals.find(which)):
            say(line)
        say(f"To approve it: blindsum client approve {folder} {approvals.find(which).hash}")
    else:
        say(f"Approved {approvals.approve(which)}.")
