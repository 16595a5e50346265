"""`blindsum client`: the commands on a site's datasets and their budgets."""

import dataclasses
import json as jsonlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from blindsum.errors import InputError
from blindsum.text import require_name
from blindsum_cli.commands.options import Columns, Folder, Json, Person, names
from blindsum_cli.terminal import say, warn

app = Typer()

DatasetName = Annotated[str, Argument(metavar="DATASET", help="The name that jobs ask for.")]
DataPath = Annotated[Path, Argument(metavar="PATH", help="A table, or what a Python task reads.")]


@app.command()
def add(
    folder: Folder,
    dataset: DatasetName,
    path: DataPath,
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
def update(folder: Folder, dataset: DatasetName, path: DataPath, columns: Columns = None) -> None:
    """Point a dataset at a new file, or offer it again. Its ledger goes on as it was."""
    from blindsum_cli.datasets import registered, review
    from blindsum_client.folder import MemberFolder
    from blindsum_client.ledger import Ledger

    ledger = Ledger(MemberFolder(folder).require_site().ledger)
    known = registered(ledger, dataset)
    path.stat()
    header = known.dataset.header if columns is None else names(columns) or None
    moved = dataclasses.replace(known.dataset, path=str(path.absolute()), header=header)
    ledger.add(moved)
    say(f'"{dataset}" is now {moved.path}, with epsilon {known.epsilon_left:.4g} left.')
    review(moved, ledger)
    for job_id in known.open_jobs:
        warn(f"{job_id} began on the old data. The site leaves it on restarting with other data.")


@app.command()
def remove(folder: Folder, dataset: DatasetName) -> None:
    """Stop offering a dataset, and withdraw from its jobs. Its file and its ledger stay."""
    from blindsum_cli.datasets import registered
    from blindsum_client.folder import MemberFolder
    from blindsum_client.ledger import Ledger
    from blindsum_client.withdrawal import withdraw

    site = MemberFolder(folder).require_site()
    ledger = Ledger(site.ledger)
    ledger.add(dataclasses.replace(registered(ledger, dataset).dataset, path=None))
    for job_id in registered(ledger, dataset).open_jobs:
        withdraw(site, ledger, job_id)
        say(f"Withdrew from {job_id}.")
    say(f'"{dataset}" is no longer offered. Its ledger stays, and holds if it is added again.')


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
    from blindsum_client.vertical.labels import LabelStore

    site = MemberFolder(folder).require_site()
    chosen = [
        (budget, LabelStore(site.labels, budget.dataset.name).terms())
        for budget in Ledger(site.ledger).budgets()
        if dataset in (None, budget.dataset.name)
    ]
    if dataset is not None and not chosen:
        raise InputError(f"This site has no dataset {dataset!r}. Leave the name out to list all.")
    if json:
        print(jsonlib.dumps([budget_facts(*one) for one in chosen], indent=2))
    elif not chosen:
        say(f"No datasets yet. Add one with `blindsum client add {folder} DATASET PATH`.")
    else:
        for one in chosen:
            show_budget(*one)
