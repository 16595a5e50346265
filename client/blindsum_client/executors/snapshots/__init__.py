"""What a job keeps of its dataset, so that every worker of the job sees the version it accepted.

The first worker writes the snapshot into `Setup.snapshot`. The daemon decides whether to accept
that version, notes its fingerprint in the ledger, and deletes the snapshot when the job is over. A
snapshot is never trusted blindly: a damaged one is passed over, and the daemon compares whatever a
later worker found with the fingerprint.

A job goes on without a snapshot if there is no room for one. Its size depends on the data, so a
refusal would tell the coordinator something about them.
"""


def not_kept(error: Exception) -> str:
    """Return the warning for a snapshot that could not be written."""
    return (
        f"Cannot keep a snapshot of the data: {error} The job goes on without one, and will pause "
        "if it restarts on other data."
    )
