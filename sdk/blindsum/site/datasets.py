"""Registering a file as a site's dataset, and showing its administrator how it will be read."""

import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path

from blindsum.terminal import say, warn
from blindsum_client.admin.registering import examine_unregistered, fingerprint_key, register
from blindsum_client.datasets.examining import Choices, Examined, examine
from blindsum_client.datasets.registration import Registration
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Budget, Dataset, Ledger
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import (
    FORMAT_NAMES,
    SEPARATOR_NAMES,
    STATISTICS_FORMATS,
    Form,
    FormOptions,
)
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.typed.queries import SQLITE
from blindsum_common.text import count_of, listing

_SHOWN = 200


class SiteDatasets:
    """Registers, looks up and describes the datasets of the site in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = MemberFolder(folder).require_site()
        self.ledger = Ledger(self.folder.ledger)
        examine_unregistered(self.folder, self.ledger, warn)

    def registered(self, name: str) -> Budget:
        """Return the budget of a registered dataset, or raise InputError if there is none."""
        if budget := self.ledger.budget(name):
            return budget
        known = ", ".join(budget.dataset.name for budget in self.ledger.budgets()) or "none"
        raise InputError(f"This site has no dataset {name!r}. It has: {known}.")

    def enter(
        self, dataset: Dataset, choices: Choices, *, other_people: bool
    ) -> tuple[Budget, Examined]:
        """Examine the dataset's file and register it, or raise InputError and change nothing."""
        if choices.person is not None and not cell_key(choices.person):
            raise InputError("--person is empty. Name a column, or leave the option out.")
        if choices.person is not None and choices.one_row_each:
            raise InputError("Give --person or --one-row-each, not both.")
        path = Path(dataset.path or "")
        known = self.ledger.budget(dataset.name)
        path.stat()  # Raises OSError if the file is missing.
        if known and cell_key(known.dataset.person or "") == cell_key(dataset.person or ""):
            dataset = dataclasses.replace(dataset, person=known.dataset.person)
        before = known.dataset.registration if known else None
        examined = examine(path, choices, before, fingerprint_key(self.folder))
        if examined.repeating_persons:
            raise InputError(
                f"{examined.repeating_persons} Give --person with that column, or --one-row-each "
                "if it is something else and nobody has two rows."
            )
        if (form := examined.registration.form) and form.database:
            # Queries of one database then have one path, and so share a budget.
            dataset = dataclasses.replace(dataset, path=form.database.removeprefix(SQLITE))
        register(self.ledger, dataset, examined, other_people=other_people)
        if known and (note := _held_out_note(known, examined.registration.form)):
            examined = dataclasses.replace(examined, notes=[*examined.notes, note])
        return self.registered(dataset.name), examined

    def show(self, budget: Budget, examined: Examined) -> None:
        """Print what was found in a dataset's file: its size, format, columns and any warnings."""
        if budget.twins:
            names = ", ".join(f'"{twin.name}"' for twin in budget.twins)
            source = "database" if examined.registration.is_query else "file"
            warn(
                f"{names} is the same {source}, or has some of the same rows. They share one "
                f"budget, which has epsilon {budget.epsilon_left:.4g} left."
            )
        registration = examined.registration
        if registration.form is None:
            say("Only Python and YOLO tasks can read it. No table job can, for this reason:")
            warn(registration.problem)
            return
        size = count_of(examined.rows, "row")
        if examined.persons is not None:
            size += f" of {count_of(examined.persons, 'person')}"
        say(f"It has {size}. {' '.join(_form_lines(registration.form))}")
        for line in _date_lines(registration.form):
            say(line)
        if labelled := [*map(quoted, registration.form.labels)]:
            say(f"Jobs can name values by label or by code in {listing(labelled, _SHOWN)}.")
        if flags := " ".join(_flags(registration.options)):
            say(f"Settled with {flags}, which `client update` keeps for a file like this.")
        is_unicode = registration.form.encoding.startswith("utf")
        if examined.accented and (not is_unicode or "\ufffd" in examined.accented):
            say(f"One text reads {quoted(examined.accented)}. If that is garbled, give --encoding.")
        for line in _column_lines(registration):
            say(line)
        for note in filter(None, [*examined.notes, examined.alike_ids]):
            warn(note)


def _held_out_note(known: Budget, form: Form | None) -> str:
    """Return a warning if a table's new form may change which units earlier jobs held out."""
    before = known.dataset.registration.form if known.dataset.registration else None
    if not (before and form and any(account.released for account in known.own_accounts)):
        return ""
    columns, earlier = ({*map(cell_key, it.columns)} for it in (form, before))
    if known.dataset.person is None and columns != earlier:
        cause = "Rows are held out by all their cells, and the columns have changed. So"
    elif form.format == before.format:
        return ""
    elif known.dataset.person is None:
        cause = "Rows are held out by all their cells. If this format spells any otherwise,"
    else:
        cause = "People are held out by their IDs. If this format drops leading zeros, or adds any,"
    return (
        f"{cause} other units are held out from now on. An `evaluate` job would then score an "
        "earlier model partly on its training rows. Tell the study lead."
    )


def _form_lines(form: Form) -> Iterator[str]:
    if form.format in STATISTICS_FORMATS:
        yield f"Form: {FORMAT_NAMES[form.format]}, {form.encoding},"
    elif form.format in FORMAT_NAMES:
        yield f"Form: {FORMAT_NAMES[form.format]},"
    elif form.format == "workbook":
        yield f"Form: the sheet {quoted(form.sheet)},"
    else:
        separator = SEPARATOR_NAMES.get(form.separator, repr(form.separator))
        lines = "cells can span lines" if form.multiline else "one row a line"
        yield f"Form: {form.encoding}, separator {separator}, {lines},"
    if form.format not in FORMAT_NAMES:
        place = f"header on line {form.lines_above + 1}" if form.header_lines else "no header"
        yield f"{place}, with row names," if form.row_names else f"{place},"
    others = ""
    if form.decimal_exceptions:
        others = f" except in {listing([*map(quoted, form.decimal_exceptions)], 10)}"
    mark = "point" if form.decimal == "." else "comma"
    yield f"decimal {mark}{others}."


def _date_lines(form: Form) -> Iterator[str]:
    dates = form.dates or {}
    shown = {name: it for name, it in dates.items() if it not in ("empty", "unsettled")}
    if shown:
        columns = [f"{quoted(name)} ({spelling})" for name, spelling in shown.items()]
        yield f"Dates: {listing(columns, _SHOWN)}."
    if {*shown.values()} - {"iso"}:
        yield f"A year of two digits is read as {form.last_year - 99} to {form.last_year}."
    if unsettled := [quoted(name) for name, it in dates.items() if it == "unsettled"]:
        yield (
            f"The file does not show how the dates in {listing(unsettled, _SHOWN)} are written. "
            "For jobs to use them, run `client update` with --dates day-first or --dates "
            "month-first, or with --dates NAME=ORDER where that has not settled one."
        )
    if empty := [quoted(name) for name, it in dates.items() if it == "empty"]:
        yield (
            f"No row has a value in {listing(empty, _SHOWN)}. Analysts can tell that, and which "
            "columns hold dates, unless you keep those back."
        )


def _flags(options: FormOptions) -> Iterator[str]:
    """Yield the flags that would give these options, except `--columns` and `--query`."""
    for name, value in vars(options).items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif name == "multiline" and value is False:
            yield "--no-multiline"
        elif value and name not in ("columns", "query"):
            yield f"{flag} {shlex.quote(str(value))}"


def _column_lines(registration: Registration) -> Iterator[str]:
    yield f"Offered to jobs: {listing([*map(quoted, registration.offered)], _SHOWN) or 'none'}."
    if kept := [f"{quoted(name)} ({why})" for name, why in registration.kept_back.items()]:
        yield f"Kept back: {listing(kept, _SHOWN)}."
    yield "Column names are not private. If these are data, give the names with --columns."
    yield "To change which are offered, run `client update` with --offer or --keep-back."
