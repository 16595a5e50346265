"""Backing a member's folder up while its daemon runs, and restoring it."""

import contextlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from blindsum.backup import restoring, writing_backup
from blindsum_client.folder import MemberFolder
from blindsum_client.ledger import Ledger
from blindsum_client.withdrawal import withdraw

_KIND = "member"


def back_up(folder: MemberFolder, out: Path) -> None:
    folder.credentials()
    with writing_backup(out, _KIND) as (archive, scratch), folder.changing_certificate():
        files = [folder.membership_file, folder.identity_key, folder.tls_key, folder.next_tls_key]
        files += [folder.policy, folder.pins, *folder.path.glob("*.crt")]
        for tree in (
            folder.approvals,
            folder.withdrawn,
            folder.labels,
            *folder.jobs.glob("*/state"),
        ):
            files += tree.rglob("*")
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                archive.write(path, path.relative_to(folder.path))
        if folder.ledger.exists():
            with contextlib.closing(sqlite3.connect(folder.ledger)) as ledger:
                ledger.execute("VACUUM INTO ?", [str(scratch / "ledger")])
            archive.write(scratch / "ledger", folder.ledger.name)


def restore(
    backup: Path,
    folder: MemberFolder,
    spent: Iterable[tuple[str, tuple[float, float] | None]],
    left: Iterable[str],
) -> list[str]:
    """Returns the jobs that were open. They count as spent in full, and cannot go on.

    The site no longer knows which of their sums it has answered, or what it has released.
    """
    with (
        restoring(backup, folder.path, _KIND) as unpacked,
        contextlib.closing(Ledger(MemberFolder(unpacked).ledger)) as ledger,
    ):
        open_jobs = [job_id for budget in ledger.budgets() for job_id in budget.open_jobs]
        for job_id in open_jobs:
            ledger.note(job_id, released=True, closed=True)
        for dataset, cost in spent:
            ledger.write_off(dataset, cost)
        for job_id in left:
            withdraw(MemberFolder(unpacked), ledger, job_id)
    return open_jobs
