"""Restoring spending that a ledger's database has lost, from a later list in its second record."""

import dataclasses

import sqlalchemy as sa

from blindsum_client.privacy.ledger.budget import SLACK, job_epsilon
from blindsum_client.privacy.ledger.entries import BY_HAND, Account, Dataset
from blindsum_client.privacy.ledger.second_record import Spending
from blindsum_client.privacy.ledger.tables import Tables


def recover(tables: Tables, db: sa.Connection, spending: Spending) -> list[str]:
    """Raise the ledger to the most that `spending` allows for, and return the jobs changed."""
    known = tables.datasets(db)
    for dataset in spending.datasets:
        tables.save_dataset(db, _merged(known.get(dataset.name), dataset))
    for name, fingerprint in spending.fingerprints.items():
        tables.add_fingerprint(db, name, fingerprint)
    lacking = []
    for listed in spending.accounts:
        own = tables.account(db, listed.job_id)
        most = listed.spent_in_full()
        if not (own and own.closed and own.released and own.spent >= most.spent):
            lacking.append(most if own is None or own.spent <= most.spent else own)
    lacking = _not_entered_by_hand(tables, db, lacking)
    for account in lacking:
        tables.save_account(db, account)
    return [account.job_id for account in lacking]


def close_open_jobs(tables: Tables, db: sa.Connection) -> list[str]:
    """Close every open job as spent in full, and return their ids.

    After a loss, the site no longer knows what it has released for them.
    """
    accounts = [account for account in tables.accounts(db) if not account.closed]
    for account in accounts:
        tables.save_account(db, account.spent_in_full())
    return [account.job_id for account in accounts]


def _not_entered_by_hand(tables: Tables, db: sa.Connection, jobs: list[Account]) -> list[Account]:
    """Return the jobs whose cost the administrator has not already entered by hand.

    A cost entered by hand covers the jobs that were named with it, up to its epsilon and delta.
    """
    gaps = [gap for gap in tables.gaps(db) if any(job.job_id in gap.covered for job in jobs)]
    named = {job_id for gap in gaps for job_id in gap.covered}
    entered = [
        account
        for account in tables.accounts(db)
        if account.job_id.startswith(BY_HAND) and any(account.opened >= it.found for it in gaps)
    ]
    covered: list[Account] = []
    for job in jobs:
        own = [it for it in entered if it.dataset == job.dataset]
        needed = [it for it in [*covered, job] if it.dataset == job.dataset]
        if (
            job.job_id in named
            and (job.protects or not all(it.protects for it in own))
            and sum(map(job_epsilon, needed)) <= sum(it.epsilon for it in own) * SLACK
            and sum(it.delta for it in needed) <= sum(it.delta for it in own) * SLACK
        ):
            covered.append(job)
    return [job for job in jobs if job not in covered]


def _merged(own: Dataset | None, listed: Dataset) -> Dataset:
    """Combine the ledger's dataset with the listed one, keeping the smaller budget."""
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
