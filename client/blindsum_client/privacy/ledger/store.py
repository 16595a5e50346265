"""The ledger. Each change is on disk, and in the second record, before its method returns."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from blindsum_client.datasets.fingerprints import DatasetFingerprint
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import recovery
from blindsum_client.privacy.ledger.budget import Budget
from blindsum_client.privacy.ledger.entries import BY_HAND, Account, Cost, Dataset, Gap, Spent, now
from blindsum_client.privacy.ledger.second_record import DamagedRecordError, SecondRecord, Spending
from blindsum_client.privacy.ledger.tables import Tables
from blindsum_common.errors import InputError
from blindsum_common.privacy.calibration import Calibration
from blindsum_common.privacy.query import Part
from blindsum_common.storage.audit import AuditHead, AuditLog
from blindsum_common.storage.database import open_database

_MIGRATIONS = Path(__file__).with_name("migrations")
_IF_DAMAGED = (
    "Stop the daemon, move this file and its -wal and -shm files out of the folder, and run "
    "`blindsum client reconcile DIR`, which counts what was spent from the second record."
)


class OnHoldError(RefusalError):
    """The ledger has an open gap, so the site accepts no job until it is reconciled."""

    def __init__(self) -> None:
        super().__init__(
            "ledger",
            "this site's ledger may have forgotten a release, and waits for its administrator",
            "Run `blindsum client reconcile DIR`.",
        )


class Ledger:
    """A site's durable record of its datasets' privacy budgets, and of every release."""

    def __init__(self, path: Path) -> None:
        """Open or create the database at `path`, and check it against the second record.

        The identity key in the same folder signs the audit log.
        """
        folder = MemberFolder(path.parent)
        self._lock = FileLock(folder.path / "spending.lock", mode=0o600)
        self._engine = open_database(path, _MIGRATIONS, _IF_DAMAGED)
        key = functools.cache(folder.signing_key)
        self.audit = AuditLog(self._engine, lambda statement: key().sign(statement))
        self._tables = Tables(self._engine)
        self.second_record = SecondRecord(folder)
        # What this object last wrote to the second record, in case that is rolled back too.
        self._head: AuditHead | None = None
        self._last_spending: Spending | None = None
        with self._changing():
            pass

    def close(self) -> None:
        self._engine.dispose()

    def add(self, dataset: Dataset, fingerprint: DatasetFingerprint | None = None) -> None:
        """Register a dataset. Its budget is fixed at once, and its unit at the first release."""
        with self._changing() as db:
            known = self._tables.budgets(db).get(dataset.name)
            if known is not None:
                self._allow_change(db, known, dataset)
            self._tables.save_dataset(db, dataset)
            if fingerprint is not None:
                self._tables.add_fingerprint(db, dataset.name, fingerprint)

    def budget(self, dataset: str) -> Budget | None:
        with self._engine.begin() as db:
            return self._tables.budgets(db).get(dataset)

    def budgets(self) -> list[Budget]:
        with self._engine.begin() as db:
            return [*self._tables.budgets(db).values()]

    def fingerprints(self) -> dict[str, DatasetFingerprint]:
        with self._engine.begin() as db:
            return self._tables.fingerprints(db)

    def account(self, job_id: str) -> Account | None:
        with self._engine.begin() as db:
            return self._tables.account(db, job_id)

    def record(self, event: str, **facts: object) -> None:
        """Add an entry to the audit log, for an event that changes no account."""
        with self._changing() as db:
            self.audit.append(db, event, **facts)

    def reserve(
        self, account: Account, calibration: Calibration | None, unit: str, /, **acceptance: object
    ) -> Account:
        """Set a job's whole cost aside. Raises RefusalError, recording nothing, if it cannot.

        `acceptance` has any facts for the audit log.
        """
        with self._changing() as db:
            budget = self._tables.budgets(db)[account.dataset]
            if budget.on_hold:
                raise OnHoldError
            if budget.dataset.unit != unit:
                raise RefusalError("unit", "the dataset's unit of privacy has just been changed")
            if calibration:
                order = budget.order_for(calibration, account.delta)
                reserved = calibration.ledger_divergence(order)
                account = dataclasses.replace(account, ledger_order=order, reserved=reserved)
            self._tables.save_account(db, account)
            if acceptance:
                self.audit.append(db, "acceptance", job=account.job_id, **acceptance)
        return account

    def affords(self, account: Account, part: Part, cost: Cost) -> bool:
        """Whether the job's budget and the dataset's both have room for one more release."""
        if not account.within_rdp_budget(part, cost):
            return False
        if account.charged(part, cost).spent <= account.reserved:
            return True
        with self._engine.begin() as db:
            return self._has_room(db, account, account.charged(part, cost))

    def charge(self, job_id: str, part: Part, cost: Cost, /, **release: object) -> Account:
        """Record a release durably before it leaves the site, and return the updated account.

        `release` has the facts for the audit log. Raises RefusalError, recording nothing, if the
        job is closed, or if the cost would exceed the job's budget or the dataset's.
        """
        with self._lock:
            with self._engine.begin() as db:
                # Usually nothing else has touched the ledger, and one transaction does it all.
                last = self.audit.head_in(db)
                in_step = last == self._head and self.second_record.has_head(last)
                charged = self._charge(db, last, job_id, part, cost, release) if in_step else None
            if charged is None:
                self._check_second_record()
                with self._engine.begin() as db:
                    charged = self._charge(db, self.audit.head_in(db), job_id, part, cost, release)
            before, account, head = charged
            if account.reserved > before.reserved:
                self._save_second_record()
            self.second_record.save_head(head)
            self._head = head
        return account

    def note(self, job_id: str, **facts: int | str) -> None:
        """Set fields of a job's account, such as `fingerprint`, `declared` or `last_number`."""
        with self._engine.begin() as db:
            self._tables.update_account(db, job_id, **facts)

    def end(self, job_id: str) -> None:
        """Close a job's account. What it reserved and did not release comes back."""
        with self._changing() as db:
            account = self._tables.account(db, job_id)
            if account and not account.released and not account.last_number:
                self._tables.delete_account(db, job_id)
            else:
                self._tables.update_account(db, job_id, closed=True)

    def gaps(self) -> list[Gap]:
        """Return the gaps that the administrator has not yet accounted for."""
        with self._engine.begin() as db:
            return [gap for gap in self._tables.gaps(db) if not gap.closed]

    def hold(self, cause: str) -> Gap:
        """Put a ledger that is known to be out of date on hold, by opening a gap."""
        with self._changing() as db:
            return self._open_gap(db, cause, "", [])

    def compare(self, head: AuditHead, spending: Spending | None) -> Gap | None:
        """Check the ledger against the head and list that the coordinator kept for this site.

        If they show that entries were lost, count those again and return the gap that is opened.
        """
        with self._changing() as db:
            if self.audit.has(db, head):
                return None
            # A gap may name this head already, and yet have been found without any list.
            recovered = recovery.recover(self._tables, db, spending) if spending else []
            if not recovered and self._knows(db, head):
                return None
            if spending and not recovered and self._tables.gaps(db):
                # An earlier gap explains the head, and all that the list has is counted already.
                self._tables.add_gap(db, Gap(now(), "already counted", head.hash, [], closed=True))
                return None
            cause = "The coordinator holds a later head of this site's audit log"
            return self._open_gap(db, cause, head.hash, recovered)

    def reconcile(self, spent: Spent, covered: Sequence[str]) -> None:
        """Count the epsilons and deltas that the administrator gives, and close every gap.

        `covered` names the jobs that those costs are of.
        """
        with self._changing() as db:
            datasets = self._tables.datasets(db)
            if all(gap.closed for gap in self._tables.gaps(db)):
                self._open_gap(db, "Its administrator reported spending that it lacked", "", [])
            for dataset, cost in spent:
                if dataset not in datasets:
                    raise InputError(
                        f"The ledger has no dataset {dataset!r}. Check --spent, or add it first."
                    )
                epsilon, delta = cost or (0.0, 0.0)
                account = Account(
                    job_id=f"{BY_HAND}{secrets.token_hex(4)}",
                    job_name="entered by hand",
                    dataset=dataset,
                    opened=now(),
                    protects=cost is not None,
                    epsilon=epsilon,
                    delta=delta,
                )
                self._tables.save_account(db, account.spent_in_full())
            self._tables.close_gaps(db, [*covered] if spent else [])
            self.audit.append(db, "reconcile", spent=spent, jobs=[*covered])

    def _charge(
        self,
        db: sa.Connection,
        last: AuditHead,
        job_id: str,
        part: Part,
        cost: Cost,
        release: Mapping[str, object],
    ) -> tuple[Account, Account, AuditHead]:
        """Return the account before and after a charge, and the audit log's new head."""
        before = self._tables.account(db, job_id)
        if before is None or before.closed:
            raise RefusalError("withdrawn", "this site has left the job")
        account = before.charged(part, cost)
        if not (before.within_rdp_budget(part, cost) and self._has_room(db, before, account)):
            raise RefusalError("budget", "the job's epsilon is spent at this site")
        if account.committed != account.reserved:
            account = dataclasses.replace(account, reserved=account.committed)
        if changes := {k: v for k, v in vars(account).items() if v != vars(before)[k]}:
            self._tables.update_account(db, job_id, **changes)
        facts = {"job": job_id, "dataset": account.dataset, **release}
        return before, account, self.audit.append_after(db, last, "release", facts)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[sa.Connection]:
        """A transaction on a ledger that has been checked against its second record."""
        with self._lock:
            self._check_second_record()
            with self._engine.begin() as db:
                yield db
            self._save_second_record()

    def _check_second_record(self) -> None:
        """Open a gap, and recover what can be, if the database is behind the second record."""
        record = self.second_record
        heads = []
        spending = None
        try:
            heads.append(record.head())
            if heads[0] == self._head:  # The usual case, in which the list need not be read.
                with self._engine.begin() as db:
                    if self.audit.has(db, self._head):
                        return
            if spending := record.spending():
                heads.append(spending.head)
            if self._head:
                heads.append(self._head)
            cause = "The database lacks entries that its second record has"
        except DamagedRecordError as damaged:
            cause = f"{damaged} is damaged, so nothing vouches for the database"
            heads = []
            with contextlib.suppress(DamagedRecordError):
                spending = record.spending()
        with self._engine.begin() as db:
            unknown = [head for head in heads if not self._knows(db, head)]
            # Adding a dataset leaves the head as it was, and none is ever deleted.
            listed = {dataset.name for dataset in spending.datasets} if spending else set()
            if heads and not unknown and listed <= self._tables.datasets(db).keys():
                return
            own_lost = self._head is not None and self._head in unknown
            lists = filter(None, [spending, self._last_spending if own_lost else None])
            recovered = [job for it in lists for job in recovery.recover(self._tables, db, it)]
            self._open_gap(db, cause, unknown[0].hash if unknown else "", recovered)
        self._save_second_record()

    def _save_second_record(self) -> None:
        """Bring the second record up to date with the database.

        Only what has changed is written, so that a ledger can be read on a full disk.
        """
        with self._engine.begin() as db:
            head = self.audit.head_in(db)
            accounts = [_for_listing(account) for account in self._tables.accounts(db)]
            datasets = self._tables.datasets(db)
            fingerprints = self._tables.fingerprints(db)
        spending = Spending(
            head=head, datasets=[*datasets.values()], accounts=accounts, fingerprints=fingerprints
        )
        record = self.second_record
        saved, saved_head = None, None
        with contextlib.suppress(DamagedRecordError):
            saved, saved_head = record.spending(), record.head()
        unchanged = saved.model_copy(update={"head": head}) == spending if saved else not datasets
        if not (unchanged and saved_head):
            record.save_spending(spending)
        if saved_head != head:
            record.save_head(head)
        self._head, self._last_spending = head, spending

    def _knows(self, db: sa.Connection, head: AuditHead) -> bool:
        """Whether the audit log has this head, or a gap already accounts for it."""
        return self.audit.has(db, head) or any(it.head == head.hash for it in self._tables.gaps(db))

    def _open_gap(self, db: sa.Connection, cause: str, head: str, recovered: list[str]) -> Gap:
        jobs = sorted({*recovered, *recovery.close_open_jobs(self._tables, db)})
        self._tables.add_gap(db, gap := Gap(now(), cause, head, jobs))
        self.audit.append(db, "gap", cause=cause, jobs=jobs)
        return gap

    def _has_room(self, db: sa.Connection, before: Account, after: Account) -> bool:
        """Whether the dataset's budget allows a job's account to go from `before` to `after`.

        A job that costs more than it reserved, as by repeating an aggregation, may use what is
        free.
        """
        if after.spent <= before.reserved or before.ledger_order is None:
            return True
        budget = self._tables.budgets(db)[before.dataset]
        if budget.order != before.ledger_order:  # Outside the filter, its whole epsilon counts.
            return True
        return budget.has_room(before.ledger_order, after.spent - before.committed)

    def _allow_change(self, db: sa.Connection, known: Budget, new: Dataset) -> None:
        """Raise InputError if a new registration changes the budget, or a unit that is fixed.

        If the unit may still change, the jobs that were accepted for the old one are closed.
        """
        old = known.dataset
        if (old.epsilon, old.delta) != (new.epsilon, new.delta):
            raise InputError(
                f'Dataset "{old.name}" has a ledger, whose budget is fixed: --epsilon '
                f"{old.epsilon:g} --delta {old.delta:g}. To point it at another file, use "
                "`blindsum client update`."
            )
        if old.person != new.person:
            if any(account.released for account in known.accounts):
                unit = "--one-row-each" if old.person is None else f"--person {old.person!r}"
                raise InputError(
                    f'Dataset "{old.name}" has released results, so its unit is fixed: {unit}.'
                )
            for job_id in known.open_jobs:
                self._tables.update_account(db, job_id, closed=True)


def _for_listing(account: Account) -> Account:
    """Return an account as the second record lists it, without its secrets.

    An open job is listed as having spent all that it reserved, so that the list need not be
    rewritten for each release.
    """
    bare = dataclasses.replace(
        account, digest=b"", split_key=b"", fingerprint=None, declared=None, last_number=0
    )
    return bare if account.closed else dataclasses.replace(bare.spent_in_full(), closed=False)
