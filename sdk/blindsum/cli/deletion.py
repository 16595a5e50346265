"""`blindsum job delete` and `blindsum server delete-job`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from blindsum.cli.options import As, Folder, JobId
from blindsum.terminal import say

if TYPE_CHECKING:
    from blindsum_common.results.summary import Summary

Confirm = Annotated[bool, Option("--confirm", help="Delete it. Without this, only say what goes.")]


def delete(job_id: JobId, member: As, confirm: Confirm = False) -> None:
    """Delete an ended job of your own, with its model and rounds. What sites spent stays spent."""
    from blindsum.jobs.remote import CoordinatorClient

    summary = CoordinatorClient(member).delete(job_id, dry_run=not confirm)
    _conclude(summary, confirm)


def delete_job(folder: Folder, job_id: JobId, confirm: Confirm = False) -> None:
    """Delete any ended job, with its model and rounds. The coordinator may be running."""
    from blindsum_server.folder import ServerFolder
    from blindsum_server.membership.registry import Registry
    from blindsum_server.storage import deletion
    from blindsum_server.storage.store import JobStore, open_store

    server = ServerFolder(folder)
    engine = open_store(server)
    store = JobStore(engine, Registry(server, engine).audit)
    deletion.finish_deletions(server, store)
    summary = deletion.require_deletable(store, job_id)
    if confirm:
        deletion.delete_job(server, store, job_id, by=None)
    _conclude(summary, confirm)


def _conclude(summary: "Summary", is_deleted: bool) -> None:
    from blindsum_common.results.summary import VERTICAL
    from blindsum_common.text import count_of

    if is_deleted:
        say(f"Deleted {summary.id}. The audit log keeps its entries, and spending stays spent.")
        return
    rounds = count_of(summary.rounds, "round")
    say(f'{summary.id} is "{summary.name}" by {summary.submitter}, {summary.state} after {rounds}.')
    say("Deleting it removes its results and rounds for good, and gives no budget back.")
    if summary.algorithm == VERTICAL:
        say("The parties keep their parts of its model, but no new job can score with them.")
    say("Nothing was deleted. To delete it, run this again with --confirm.")
    raise Exit(1)
