"""The site's record of its datasets' budgets. Each change is on disk before its method returns."""

import dataclasses
import datetime
import functools
import math
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import sqlalchemy as sa

from blindsum.audit import AuditLog
from blindsum.database import open_database
from blindsum.errors import InputError
from blindsum_client.folder import MemberFolder
from blindsum_client.policy import RefusalError

Part: TypeAlias = Literal["training", "validation"]

# So that ten jobs at delta 1e-5 fit 1e-4, whatever binary fractions make of them.
_SLACK = 1 + 1e-12


@dataclass(frozen=True)
class Dataset:
    name: str
    path: str | None  # None once it is no longer offered.
    person: str | None
    header: list[str] | None  # For a table that has none.
    epsilon: float
    delta: float

    @property
    def unit(self) -> str:
        return "record" if self.person is None else "person"


@dataclass(frozen=True)
class Account:
    """One accepted job. `cap`, `training` and `validation` are divergences at `renyi_order`."""

    job_id: str
    job_name: str
    digest: bytes
    dataset: str
    opened: str
    protects: bool  # Whether its guarantee covers the dataset's unit.
    epsilon: float
    delta: float
    renyi_order: float
    cap: float
    split_key: bytes
    training: float = 0.0
    validation: float = 0.0
    released: bool = False
    closed: bool = False
    fingerprint: str | None = None
    declared: int | None = None
    last_number: int = 0

    def affords(self, part: Part, divergence: float) -> bool:
        spent = self.training if part == "training" else self.validation
        return not self.closed and divergence >= 0 and spent + divergence <= self.cap


@dataclass(frozen=True)
class Budget:
    """A dataset, and the jobs that count against it: all but those that ended unreleased."""

    dataset: Dataset
    accounts: list[Account]

    @property
    def epsilon_left(self) -> float:
        return max(0.0, self.dataset.epsilon - math.fsum(a.epsilon for a in self.accounts))

    @property
    def delta_left(self) -> float:
        return max(0.0, self.dataset.delta - math.fsum(a.delta for a in self.accounts))

    @property
    def guaranteed(self) -> bool:
        return all(account.protects for account in self.accounts)

    @property
    def open_jobs(self) -> list[str]:
        return [account.job_id for account in self.accounts if not account.closed]

    def require(self, epsilon: float, delta: float) -> None:
        for name, cost, left, lifetime in (
            ("epsilon", epsilon, self.epsilon_left, self.dataset.epsilon),
            ("delta", delta, self.delta_left, self.dataset.delta),
        ):
            if lifetime - left + cost > lifetime * _SLACK:
                raise BudgetError(name, cost, left, self.dataset.name)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


class BudgetError(RefusalError):
    def __init__(self, name: str, cost: float, left: float, dataset: str) -> None:
        self.discreet = f'the job needs {name} {cost:.4g}, more than dataset "{dataset}" has left'
        super().__init__("budget", f"{self.discreet} ({left:.4g})")


class Ledger:
    def __init__(self, path: Path) -> None:
        """The audit log is signed by the identity key beside it."""
        self._engine = open_database(path, Path(__file__).with_name("migrations"))
        key = functools.cache(MemberFolder(path.parent).signing_key)
        self.audit = AuditLog(self._engine, lambda statement: key().sign(statement))
        self._datasets, self._accounts = (
            sa.Table(name, sa.MetaData(), autoload_with=self._engine)
            for name in ("datasets", "accounts")
        )
        # Built once, since every release runs both.
        chosen = self._accounts.c.job_id == sa.bindparam("job")
        self._read, self._write = (
            self._accounts.select().where(chosen),
            self._accounts.update().where(chosen),
        )

    def close(self) -> None:
        self._engine.dispose()

    def add(self, dataset: Dataset) -> None:
        """Register a dataset. Its unit and lifetime budget are fixed the first time."""
        with self._engine.begin() as db:
            known = self._budget(db, dataset.name)
            if known is None:
                db.execute(self._datasets.insert().values(dataclasses.asdict(dataset)))
                return
            old = known.dataset
            if (old.person, old.epsilon, old.delta) != (
                dataset.person,
                dataset.epsilon,
                dataset.delta,
            ):
                person = "" if old.person is None else f" --person {old.person!r}"
                raise InputError(
                    f'Dataset "{old.name}" has a ledger, whose unit and budget are fixed: '
                    f"--epsilon {old.epsilon:g} --delta {old.delta:g}{person}. To point it at "
                    "another file, use `blindsum client update`."
                )
            row = self._datasets.update().where(self._datasets.c.name == old.name)
            db.execute(row.values(path=dataset.path, header=dataset.header))

    def budget(self, dataset: str) -> Budget | None:
        with self._engine.begin() as db:
            return self._budget(db, dataset)

    def budgets(self) -> list[Budget]:
        with self._engine.begin() as db:
            names = sorted(db.scalars(sa.select(self._datasets.c.name)))
            return [budget for name in names if (budget := self._budget(db, name))]

    def account(self, job_id: str) -> Account | None:
        with self._engine.begin() as db:
            return self._account(db, job_id)

    def reserve(self, account: Account) -> None:
        """Set a job's whole cost aside. Raises BudgetError, recording nothing, if it cannot."""
        with self._engine.begin() as db:
            budget = self._budget(db, account.dataset)
            if budget is None:
                raise KeyError(account.dataset)
            budget.require(account.epsilon, account.delta)
            db.execute(self._accounts.insert().values(dataclasses.asdict(account)))

    def charge(self, job_id: str, part: Part, divergence: float, **release: object) -> Account:
        """Record a release before it leaves. Refuses, recording nothing, past the job's cap."""
        with self._engine.begin() as db:
            account = self._account(db, job_id)
            if account is None or account.closed:
                raise RefusalError("withdrawn", "this site has left the job")
            if not account.affords(part, divergence):
                raise RefusalError("budget", "the job's epsilon is spent at this site")
            spent = getattr(account, part) + divergence
            self._update(db, job_id, released=True, **{part: spent})
            cost = {"part": part, "divergence": divergence, "order": account.renyi_order}
            facts = {"job": job_id, "dataset": account.dataset, **release}
            self.audit.append(db, "release", **facts, cost=cost if account.cap else None)
            return dataclasses.replace(account, released=True, **{part: spent})

    def note(self, job_id: str, **facts: int | str) -> None:
        """Set fields of a job's account, such as `fingerprint`, `declared` or `last_number`."""
        with self._engine.begin() as db:
            self._update(db, job_id, **facts)

    def end(self, job_id: str) -> None:
        """Close a job's account. Its cost comes back only if it released nothing."""
        with self._engine.begin() as db:
            account = self._account(db, job_id)
            if account and not account.released and not account.last_number:
                db.execute(self._accounts.delete().where(self._accounts.c.job_id == job_id))
            else:
                self._update(db, job_id, closed=True)

    def write_off(self, dataset: str, cost: tuple[float, float] | None) -> None:
        """Count an epsilon and delta that a restored ledger missed. None is a job without DP."""
        epsilon, delta = cost or (0.0, 0.0)
        with self._engine.begin() as db:
            if self._budget(db, dataset) is None:
                raise InputError(f"The backup has no dataset {dataset!r}. Check --spent.")
            account = Account(
                job_id=f"before-restore-{secrets.token_hex(4)}",
                job_name="spent since the backup",
                digest=b"",
                dataset=dataset,
                opened=now(),
                protects=cost is not None,
                epsilon=epsilon,
                delta=delta,
                renyi_order=0.0,
                cap=0.0,
                split_key=b"",
                released=True,
                closed=True,
            )
            db.execute(self._accounts.insert().values(dataclasses.asdict(account)))

    def _update(self, db: sa.Connection, job_id: str, **values: object) -> None:
        db.execute(self._write, {"job": job_id, **values})

    def _account(self, db: sa.Connection, job_id: str) -> Account | None:
        row = db.execute(self._read, {"job": job_id}).first()
        return Account(**row._asdict()) if row else None

    def _budget(self, db: sa.Connection, name: str) -> Budget | None:
        row = db.execute(self._datasets.select().where(self._datasets.c.name == name)).first()
        if row is None:
            return None
        columns = self._accounts.c
        counted = self._accounts.select().where(
            columns.dataset == name, columns.released | ~columns.closed
        )
        accounts = [Account(**r._asdict()) for r in db.execute(counted.order_by(columns.opened))]
        return Budget(Dataset(**row._asdict()), accounts)
