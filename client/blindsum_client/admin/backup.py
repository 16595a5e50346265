"""Backing a member's folder up while its daemon runs, and restoring it."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from blindsum_client.admin.withdrawal import withdraw
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Ledger, Spent
from blindsum_common.storage.backup import restoring, writing_backup

_KIND = "member"


def back_up(folder: MemberFolder, out: Path) -> None:
    """Write a member's keys, policy, ledger and job states to the zip file `out`."""
    folder.credentials()
    with writing_backup(out, _KIND) as (archive, scratch), folder.changing_certificate():
        files = [folder.membership_file, folder.identity_key, folder.tls_key, folder.next_tls_key]
        # `spending.json` is copied before the database. So the database's copy is the older of
        # the two only if the database really has lost entries.
        files += [folder.spending, folder.policy, folder.pins, *folder.path.glob("*.crt")]
        files.append(folder.revocations)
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


def restore(backup: Path, folder: MemberFolder, spent: Spent, left: Sequence[str]) -> list[str]:
    """Restore a backup into an empty folder, and return the jobs that were open in it.

    Those jobs count as spent in full, and cannot go on. The site withdraws from the jobs in `left`.
    Its ledger is on hold afterwards, unless `spent` accounts for the time since the backup.
    """
    with restoring(backup, folder.path, _KIND) as unpacked:
        staged = MemberFolder(unpacked)
        if staged.membership.role != "site":
            return []
        with contextlib.closing(Ledger(staged.ledger)) as ledger:
            gap = ledger.hold("The folder was restored from a backup")
            for job_id in left:
                withdraw(staged, ledger, job_id)
            if spent:
                ledger.reconcile(spent, left)
    return gap.recovered
