"""Reading and writing the rows of a ledger's database, inside the caller's transaction."""

import dataclasses
import threading
from typing import Any

import sqlalchemy as sa

from blindsum_client.datasets.fingerprints import DatasetFingerprint
from blindsum_client.datasets.registration import Registration
from blindsum_client.privacy.ledger.budget import Budget
from blindsum_client.privacy.ledger.entries import Account, Dataset, Gap

# All upgraded ledgers have the same tables, so a process reads them from the first that it opens.
_SCHEMA, _READING_SCHEMA = sa.MetaData(), threading.Lock()


class Tables:
    """Converts between the ledger's database rows and its dataclasses."""

    def __init__(self, engine: sa.Engine) -> None:
        with _READING_SCHEMA:
            self._datasets, self._accounts, self._fingerprints, self._gaps = (
                sa.Table(name, _SCHEMA, autoload_with=engine)
                for name in ("datasets", "accounts", "fingerprints", "gaps")
            )
        # Built once, since every release runs both.
        chosen = self._accounts.c.job_id == sa.bindparam("job")
        self._read = self._accounts.select().where(chosen)
        self._write = self._accounts.update().where(chosen)

    def datasets(self, db: sa.Connection) -> dict[str, Dataset]:
        rows = db.execute(self._datasets.select().order_by(self._datasets.c.name))
        return {row.name: _dataset(row._asdict()) for row in rows}

    def save_dataset(self, db: sa.Connection, dataset: Dataset) -> None:
        registration = None
        if dataset.registration is not None:
            registration = dataset.registration.model_dump(mode="json")
        _upsert(db, self._datasets, vars(dataset) | {"registration": registration})

    def fingerprints(self, db: sa.Connection) -> dict[str, DatasetFingerprint]:
        rows = db.execute(self._fingerprints.select())
        return {
            row.dataset: DatasetFingerprint.model_validate_json(row.fingerprint) for row in rows
        }

    def add_fingerprint(self, db: sa.Connection, dataset: str, new: DatasetFingerprint) -> None:
        """Merge a fingerprint into the one that is stored for a dataset."""
        whole = new.joined(self.fingerprints(db).get(dataset, new))
        _upsert(
            db, self._fingerprints, {"dataset": dataset, "fingerprint": whole.model_dump_json()}
        )

    def account(self, db: sa.Connection, job_id: str) -> Account | None:
        row = db.execute(self._read, {"job": job_id}).first()
        return _account(row._asdict()) if row else None

    def accounts(self, db: sa.Connection) -> list[Account]:
        """Return the accounts that count against a budget, the oldest first."""
        query = self._accounts.select().order_by(self._accounts.c.opened, self._accounts.c.job_id)
        return [it for row in db.execute(query) if (it := _account(row._asdict())).counts]

    def save_account(self, db: sa.Connection, account: Account) -> None:
        row = dict(vars(account))
        row["cap"] = row.pop("rdp_budget")
        _upsert(db, self._accounts, row)

    def update_account(self, db: sa.Connection, job_id: str, **values: object) -> None:
        db.execute(self._write, {"job": job_id, **values})

    def delete_account(self, db: sa.Connection, job_id: str) -> None:
        db.execute(self._accounts.delete().where(self._accounts.c.job_id == job_id))

    def gaps(self, db: sa.Connection) -> list[Gap]:
        columns = [self._gaps.c[field.name] for field in dataclasses.fields(Gap)]
        rows = db.execute(sa.select(*columns).order_by(self._gaps.c.number))
        return [Gap(**row._asdict()) for row in rows]

    def add_gap(self, db: sa.Connection, gap: Gap) -> None:
        db.execute(self._gaps.insert(), vars(gap))

    def close_gaps(self, db: sa.Connection, covered: list[str]) -> None:
        db.execute(
            self._gaps.update().where(~self._gaps.c.closed), {"closed": True, "covered": covered}
        )

    def budgets(self, db: sa.Connection) -> dict[str, Budget]:
        datasets, accounts = self.datasets(db), self.accounts(db)
        on_hold = any(not gap.closed for gap in self.gaps(db))
        budgets = {}
        for name, dataset in datasets.items():
            names = _connected(name, datasets)
            twins = [datasets[other] for other in sorted(names - {name})]
            counted = [account for account in accounts if account.dataset in names]
            budgets[name] = Budget(dataset, counted, twins, on_hold)
        return budgets


def _connected(name: str, datasets: dict[str, Dataset]) -> set[str]:
    """Return the names of a dataset and of all that are linked to it, even through others."""
    names: set[str] = set()
    reached = {name}
    while reached != names:
        names = set(reached)
        for dataset in datasets.values():
            if not names.isdisjoint(group := [dataset.name, *dataset.linked]):
                reached.update(datasets.keys() & group)
    return names


def _account(row: dict[str, Any]) -> Account:
    row["rdp_budget"] = row.pop("cap")
    return Account(**row)


def _dataset(row: dict[str, Any]) -> Dataset:
    if row["registration"]:
        row["registration"] = Registration.model_validate(row["registration"])
    return Dataset(**row)


def _upsert(db: sa.Connection, table: sa.Table, row: dict[str, Any]) -> None:
    (key,) = table.primary_key
    if not db.execute(table.update().where(key == row[key.name]), row).rowcount:
        db.execute(table.insert(), row)
