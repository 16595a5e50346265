"""Counting again what a ledger has forgotten, from a later list of its own spending."""

import dataclasses

import sqlalchemy as sa

from blindsum_client.ledger.entries import Dataset
from blindsum_client.ledger.second_record import Spending
from blindsum_client.ledger.tables import Tables


def recover(tables: Tables, db: sa.Connection, spending: Spending) -> list[str]:
    """Raise the ledger to all that the list may have spent. Returns the jobs that this changed."""
    known = tables.datasets(db)
    for dataset in spending.datasets:
        tables.save_dataset(db, _merged(known.get(dataset.name), dataset))
    for name, fingerprint in spending.fingerprints.items():
        tables.add_fingerprint(db, name, fingerprint)
    covered = {job_id for gap in tables.gaps(db) for job_id in gap.covered}
    recovered = []
    for listed in spending.accounts:
        own, most = tables.account(db, listed.job_id), listed.spent_in_full()
        counted = own is not None and own.closed and own.released and own.spent >= most.spent
        if not counted and listed.job_id not in covered:
            tables.save_account(db, most if own is None or own.spent <= most.spent else own)
            recovered.append(listed.job_id)
    return recovered


def close_open_jobs(tables: Tables, db: sa.Connection) -> list[str]:
    """The site no longer knows which of their sums it has answered, so they count in full."""
    accounts = [account for account in tables.accounts(db) if not account.closed]
    for account in accounts:
        tables.save_account(db, account.spent_in_full())
    return [account.job_id for account in accounts]


def _merged(own: Dataset | None, listed: Dataset) -> Dataset:
    if own is None:
        return listed
    # A list from the coordinator has no registration, and the site's own then still serves.
    base = own if listed.registration is None and own.person == listed.person else listed
    return dataclasses.replace(
        base,
        epsilon=min(own.epsilon, listed.epsilon),
        delta=min(own.delta, listed.delta),
        linked=sorted({*own.linked, *listed.linked}),
    )
