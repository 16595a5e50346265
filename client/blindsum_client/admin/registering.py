"""Entering an examined dataset in the ledger."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from blindsum_client.datasets.examining import Choices, Examined, examine
from blindsum_client.datasets.fingerprints import DatasetFingerprint
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Dataset, Ledger
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions


def fingerprint_key(folder: MemberFolder) -> bytes:
    """Return the site's secret key for the hashes in its datasets' fingerprints."""
    return folder.secret("fingerprints of rows")


def register(ledger: Ledger, dataset: Dataset, examined: Examined, *, other_people: bool) -> None:
    """Enter an examined dataset in the ledger.

    A dataset that has rows of another shares that one's budget, unless the administrator says that
    the rows are `other_people`'s.
    """
    known = ledger.budget(dataset.name)
    linked = set(known.dataset.linked) if known else set()
    apart = set(known.dataset.apart) if known else set()
    twins = _overlapping_datasets(ledger, dataset, examined.fingerprint)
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


def examine_unregistered(folder: MemberFolder, ledger: Ledger, warn: Callable[[str], None]) -> None:
    """Examine each offered dataset that has no registration, as after an upgrade."""
    for dataset in [budget.dataset for budget in ledger.budgets()]:
        if dataset.registration is not None or dataset.path is None:
            continue
        remedy = f"blindsum client update {folder.path} {dataset.name!r} {dataset.path!r}"
        try:
            examined = _examine_unattended(dataset, fingerprint_key(folder))
        except InputError as error:
            warn(f'Dataset "{dataset.name}": {error} Then run `{remedy}`.')
            continue
        found = examined.registration
        twins = [it.name for it in _overlapping_datasets(ledger, dataset, examined.fingerprint)]
        settled = dataclasses.replace(dataset, registration=found, linked=[*dataset.linked, *twins])
        ledger.add(settled, examined.fingerprint)
        notes = []
        if found.form is None:
            notes.append(f"No table job can use it. {found.problem}")
        if found.kept_back:
            notes.append(f"It keeps back {', '.join(map(repr, found.kept_back))}.")
        if twins:
            notes.append(f"It has rows of {', '.join(twins)}, and shares that budget.")
        notes += [note for note in (examined.repeating_persons, examined.alike_ids) if note]
        if notes:
            warn(f'Dataset "{dataset.name}": {" ".join(notes)} To change that: `{remedy}`.')


def _require_no_unknown_rows(ledger: Ledger) -> None:
    """Refuse a new dataset while one that has spent budget has no fingerprint.

    That one's file was gone before it could be fingerprinted, so it may hold the same people.
    """
    fingerprints = ledger.fingerprints()
    for budget in ledger.budgets():
        if budget.own_accounts and (name := budget.dataset.name) not in fingerprints:
            raise InputError(
                f'The dataset "{name}" has spent some of its budget, and this site has no '
                "fingerprint of its rows. If these are the same people, give them that name. "
                "Otherwise give --other-people."
            )


def _examine_unattended(dataset: Dataset, key: bytes) -> Examined:
    """Examine a dataset's file when no administrator is there to answer questions.

    A file that is damaged or ambiguous is registered with no form, so no table job can use it.
    """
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


def _overlapping_datasets(
    ledger: Ledger, dataset: Dataset, fingerprint: DatasetFingerprint
) -> list[Dataset]:
    """The other datasets that have, or once had, some of the same rows."""
    fingerprints = ledger.fingerprints()
    return [
        other
        for other in (budget.dataset for budget in ledger.budgets())
        if other.name != dataset.name
        and other.name in fingerprints
        and (other.path == dataset.path or fingerprint.overlaps(fingerprints[other.name]))
    ]
