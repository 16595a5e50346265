"""Entering an examined dataset in the ledger."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from blindsum_client.datasets.examining import Choices, Examined, examine
from blindsum_client.datasets.fingerprints import Fingerprint
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Dataset, Ledger
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions


def fingerprint_key(folder: MemberFolder) -> bytes:
    return folder.secret("fingerprints of rows")


def register(ledger: Ledger, dataset: Dataset, examined: Examined, *, other_people: bool) -> None:
    """A dataset with the rows of another draws on the same budget, unless it is `other_people`."""
    known = ledger.budget(dataset.name)
    linked, apart = ({*known.dataset.linked}, {*known.dataset.apart}) if known else (set(), set())
    twins = _twins(ledger, dataset, examined.fingerprint)
    if not known and not other_people:
        _require_no_unknown_rows(ledger)
    if other_people:
        apart |= {twin.name for twin in twins} - linked
    for twin in twins:
        if twin.name in apart or dataset.name in twin.apart:
            continue
        if twin.unit != dataset.unit:
            unit = f"--person {twin.person!r}" if twin.person else "--one-row-each"
            raise InputError(
                f'{dataset.path} has rows of the dataset "{twin.name}", whose ledger is for each '
                f"{twin.unit}. Give {unit}, and they share that ledger. If the rows are other "
                "people's, give --other-people."
            )
        linked.add(twin.name)
    dataset = dataclasses.replace(
        dataset, registration=examined.registration, linked=sorted(linked), apart=sorted(apart)
    )
    ledger.add(dataset, examined.fingerprint)


def settle_registered(folder: MemberFolder, ledger: Ledger, warn: Callable[[str], None]) -> None:
    """Examine each offered dataset that has no registration, as after an upgrade."""
    for dataset in [budget.dataset for budget in ledger.budgets()]:
        if dataset.registration is not None or dataset.path is None:
            continue
        remedy = f"blindsum client update {folder.path} {dataset.name!r} {dataset.path!r}"
        try:
            examined = _examined(dataset, fingerprint_key(folder))
        except InputError as error:
            warn(f'Dataset "{dataset.name}": {error} Then run `{remedy}`.')
            continue
        found = examined.registration
        twins = [it.name for it in _twins(ledger, dataset, examined.fingerprint)]
        settled = dataclasses.replace(dataset, registration=found, linked=[*dataset.linked, *twins])
        ledger.add(settled, examined.fingerprint)
        news = [
            *[f"No table job can use it. {found.problem}"] * (found.form is None),
            *[f"It keeps back {', '.join(map(repr, found.kept_back))}."] * bool(found.kept_back),
            *[f"It has rows of {', '.join(twins)}, and shares that budget."] * bool(twins),
            *filter(None, [examined.repeating_persons, examined.alike_ids]),
        ]
        if news:
            warn(f'Dataset "{dataset.name}": {" ".join(news)} To change that: `{remedy}`.')


def _require_no_unknown_rows(ledger: Ledger) -> None:
    """A dataset whose file was gone before it could be fingerprinted may be the one being added."""
    fingerprints = ledger.fingerprints()
    for budget in ledger.budgets():
        if budget.own_accounts and (name := budget.dataset.name) not in fingerprints:
            raise InputError(
                f'The dataset "{name}" has spent some of its budget, and this site has no '
                "fingerprint of its rows. If these are the same people, give them that name. "
                "Otherwise give --other-people."
            )


def _examined(dataset: Dataset, key: bytes) -> Examined:
    """Nobody is there to settle a doubt, so a file that raises one is registered with no form."""
    path = Path(dataset.path or "")
    try:
        choices = Choices(FormOptions(columns=dataset.header), dataset.person)
        return examine(path, choices, None, key)
    except InputError as error:
        examined = examine(path, Choices(not_a_table=True), None, key)
        registration = examined.registration.model_copy(
            update={"problem": str(error), "not_a_table": False}
        )
        return dataclasses.replace(examined, registration=registration)


def _twins(ledger: Ledger, dataset: Dataset, fingerprint: Fingerprint) -> list[Dataset]:
    """The other datasets that have, or once had, some of the same rows."""
    fingerprints = ledger.fingerprints()
    return [
        other
        for other in (budget.dataset for budget in ledger.budgets())
        if other.name != dataset.name
        and other.name in fingerprints
        and (other.path == dataset.path or fingerprint.overlaps(fingerprints[other.name]))
    ]
