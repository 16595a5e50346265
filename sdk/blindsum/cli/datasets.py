"""`blindsum client`: the commands on a site's datasets and their budgets."""

import dataclasses
import json as jsonlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from blindsum.cli.form_options import with_form_options
from blindsum.cli.options import Folder, JobEpsilon, Json, Person, names
from blindsum.terminal import say
from blindsum_common.errors import InputError
from blindsum_common.text import require_name

if TYPE_CHECKING:
    from blindsum_common.tabular.reading.form import FormOptions

app = Typer()

DatasetName = Annotated[str, Argument(metavar="DATASET", help="The name that jobs ask for.")]
DataPath = Annotated[
    Path, Argument(metavar="PATH", help="A table, a database's URL, or what a Python task reads.")
]
OneRowEach = Annotated[bool, Option("--one-row-each", help="No person has more than one row.")]
Ids = Annotated[
    Literal["exact", "loose"] | None,
    Option(help="With loose, IDs such as 007 and 7, or ab and AB, are one person."),
]
Offer = Annotated[
    str | None, Option(metavar="A,B,...", help="Let jobs use these, though they look like IDs.")
]
KeepBack = Annotated[str | None, Option(metavar="A,B,...", help="Let no table job use these.")]
NotATable = Annotated[
    bool | None,
    Option(
        "--not-a-table/--table",
        help="Whether only a Python task's own code reads the file.",
        show_default=False,
    ),
]
OtherPeople = Annotated[
    bool, Option("--other-people", help="Its rows only look like those of another dataset.")
]


@app.command()
@with_form_options
def add(
    folder: Folder,
    dataset: DatasetName,
    path: DataPath,
    epsilon: Annotated[float, Option(metavar="E", help="The lifetime budget, over all jobs.")],
    delta: Annotated[float, Option(metavar="D", help="The lifetime delta.")] = 1e-4,
    person: Person = None,
    one_row_each: OneRowEach = False,
    ids: Ids = None,
    offer: Offer = None,
    keep_back: KeepBack = None,
    not_a_table: NotATable = None,
    other_people: OtherPeople = False,
    *,
    form: "FormOptions",
) -> None:
    """Offer a dataset under a name, and set its file format, privacy unit and budget."""
    from blindsum.site.datasets import SiteDatasets
    from blindsum_client.datasets.examining import Choices
    from blindsum_client.privacy.ledger import Dataset

    if not 0 < epsilon <= 1e9:
        raise InputError(f"--epsilon {epsilon:g} is not a budget. Give a number above 0, like 10.")
    if not 0 < delta < 1:
        raise InputError(f"--delta {delta:g} is not between 0 and 1. The default is 1e-4.")
    site = SiteDatasets(folder)
    name = require_name(dataset, "a dataset")
    columns = names(offer) or (), names(keep_back) or ()
    choices = Choices(form, person, one_row_each, _loose(ids), *columns, not_a_table)
    header = None if form.columns is None else [*form.columns]
    added = Dataset(name, str(path.absolute()), person, header, epsilon, delta)
    budget, examined = site.enter(added, choices, other_people=other_people)
    say(
        f'Added "{name}": epsilon {budget.epsilon:g} and delta {budget.delta:g} for each '
        f"{added.unit}, for life."
    )
    site.show(budget, examined)


@app.command()
@with_form_options
def update(
    folder: Folder,
    dataset: DatasetName,
    path: DataPath,
    person: Person = None,
    one_row_each: OneRowEach = False,
    ids: Ids = None,
    offer: Offer = None,
    keep_back: KeepBack = None,
    not_a_table: NotATable = None,
    other_people: OtherPeople = False,
    *,
    form: "FormOptions",
) -> None:
    """Point a dataset at a new file, or change how it is read. Its ledger is kept."""
    from blindsum.site.datasets import SiteDatasets
    from blindsum_client.datasets.examining import Choices

    site = SiteDatasets(folder)
    known = site.registered(dataset).dataset
    header = known.header
    if form.columns is not None:
        header = list(form.columns) if form.columns else None
    if person is None and not one_row_each:
        person = known.person
    form = dataclasses.replace(form, columns=header)
    columns = names(offer) or (), names(keep_back) or ()
    choices = Choices(form, person, one_row_each, _loose(ids), *columns, not_a_table)
    moved = dataclasses.replace(known, path=str(path.absolute()), person=person, header=header)
    budget, examined = site.enter(moved, choices, other_people=other_people)
    say(
        f'"{dataset}" is now {budget.dataset.path}, with epsilon {budget.epsilon_left:.4g} left '
        f"for each {moved.unit}."
    )
    site.show(budget, examined)
    for job_id in budget.open_jobs:
        say(f"{job_id} goes on with the data that it accepted, if it has accepted any.")


def _loose(ids: str | None) -> bool | None:
    return None if ids is None else ids == "loose"


@app.command()
def remove(folder: Folder, dataset: DatasetName) -> None:
    """Stop offering a dataset, and withdraw from its jobs. Its file and its ledger stay."""
    from blindsum.site.datasets import SiteDatasets
    from blindsum_client.admin.withdrawal import withdraw

    site = SiteDatasets(folder)
    site.ledger.add(dataclasses.replace(site.registered(dataset).dataset, path=None))
    for job_id in site.registered(dataset).open_jobs:
        withdraw(site.folder, site.ledger, job_id)
        say(f"Withdrew from {job_id}.")
    say(f'"{dataset}" is no longer offered. Its ledger stays, and holds for its rows.')


@app.command()
def budget(
    folder: Folder,
    dataset: Annotated[str | None, Argument(metavar="[DATASET]", show_default=False)] = None,
    epsilon: JobEpsilon = 3.0,
    json: Json = False,
) -> None:
    """Show each dataset's lifetime budget, and the jobs that have drawn on it."""
    from blindsum.site.budgets import budget_facts, show_budget
    from blindsum_client.folder import MemberFolder
    from blindsum_client.privacy.ledger import Ledger
    from blindsum_client.vertical.labels import LabelStore

    site = MemberFolder(folder).require_site()
    chosen = [
        (budget, LabelStore(site.labels, budget).terms(), epsilon)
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
