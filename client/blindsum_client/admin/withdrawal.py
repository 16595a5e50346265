"""Taking a site out of a job for good, whether or not its daemon is running."""

from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.storage.files import private_folder, write_file


def withdraw(folder: MemberFolder, ledger: Ledger, job_id: str) -> None:
    """Close the job's account, so that the privacy gate releases nothing more for it.

    A marker file keeps the site from accepting the same job again.
    """
    write_file(private_folder(folder.withdrawn) / job_id, "")
    folder.delete_snapshot(job_id)
    ledger.end(job_id)
