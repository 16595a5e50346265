"""Taking a site out of a job for good, whether or not its daemon is running."""

from blindsum.files import private_folder, write_file
from blindsum_client.folder import MemberFolder
from blindsum_client.ledger import Ledger


def withdraw(folder: MemberFolder, ledger: Ledger, job_id: str) -> None:
    """After this the gate releases nothing more. The marker keeps the job from coming back."""
    write_file(private_folder(folder.withdrawn) / job_id, "")
    ledger.end(job_id)
