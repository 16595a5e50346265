"""`blindsum client`: a site administrator's commands."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from blindsum.cli import datasets
from blindsum.cli.options import BackupFile, BackupOut, Folder, JobId, Json, JsonLog
from blindsum.terminal import say, warn
from blindsum_common.errors import InputError
from blindsum_common.runtime.allocator import importing

app = Typer(help="Join a federation, and run a site.", no_args_is_help=True)

app.add_typer(datasets.app)

Spent = Annotated[
    list[str] | None,
    Option(metavar="DATASET=E,D", help="The epsilon and delta of a forgotten job, or none."),
]
Leave = Annotated[
    list[str] | None, Option(metavar="ID", help="A forgotten job, never to join again.")
]


@app.command()
def join(
    folder: Folder,
    invite: Annotated[Path, Argument(metavar="INVITE")],
    proxy: Annotated[
        str | None, Option(metavar="URL", help="An HTTP proxy to keep, in place of HTTPS_PROXY.")
    ] = None,
) -> None:
    """Enrol with an invite, in any role. Keys are made here and stay here."""
    from blindsum_client.connection import joining
    from blindsum_client.folder import MemberFolder
    from blindsum_common.membership.identity import fingerprint

    own = MemberFolder(folder)
    member = joining.join(own, invite, proxy)
    say(f"Joined {member.address} as the {member.role} {member.name}.")
    if member.role == "site":
        say(f"Fingerprint: {fingerprint(own.identity().public)}")
        say(f"Read {folder / own.policy.name}, then:")
        say(f"  blindsum client add {folder} DATASET PATH --epsilon 10")
        say(f"  blindsum client run {folder}")
        say(f"Once all sites have joined, `blindsum client trust {folder}` lowers the noise.")
    else:
        say(f"Next: blindsum sites --as {folder}")


@app.command()
def run(folder: Folder, json: JsonLog = False) -> None:
    """Run the site's daemon until stopped. It only dials out."""
    with importing():
        from blindsum_client.daemon.run import run_daemon
        from blindsum_client.folder import MemberFolder
        from blindsum_common.runtime.log import make_log

    asyncio.run(run_daemon(MemberFolder(folder), make_log(sys.stdout, json=json)))


@app.command()
def check(
    folder: Folder,
    job: Annotated[Path | None, Option("--job", metavar="JOB", help="A job file.")] = None,
) -> None:
    """Check the connection, and how well the data fit a job. Nothing is sent or spent."""
    from blindsum.site.checking import check_member
    from blindsum_client.folder import MemberFolder

    if not check_member(MemberFolder(folder), job):
        raise Exit(1)


@app.command()
def approve(
    folder: Folder,
    which: Annotated[
        str | None, Argument(metavar="[HASH]", help="A hash, or a job's id.", show_default=False)
    ] = None,
    show: Annotated[
        bool, Option("--show", help="Print what it asks for and any code, and approve nothing.")
    ] = False,
    json: Annotated[
        bool, Option("--json", help="Print the list or the whole job as JSON, and approve nothing.")
    ] = False,
) -> None:
    """List the jobs that wait for approval, show one, or approve it."""
    from blindsum.site import approving
    from blindsum_client.folder import MemberFolder

    site = MemberFolder(folder).require_site()
    if which is None:
        approving.list_requests(site, json=json)
    elif show or json:
        approving.show(site, which, json=json)
    else:
        approving.approve(site, which)


@app.command()
def decline(
    folder: Folder,
    which: Annotated[
        str,
        Argument(metavar="ID", help="A job's id, or a hash for all its jobs.", show_default=False),
    ],
    reason: Annotated[str, Option(metavar="TEXT", help="Why, for the study lead to read.")] = "",
    undo: Annotated[bool, Option("--undo", help="Let a declined job wait again.")] = False,
) -> None:
    """Refuse a job that waits for approval. The study lead is told, and it costs nothing."""
    from blindsum.site import approving
    from blindsum_client.folder import MemberFolder

    site = MemberFolder(folder).require_site()
    if undo and reason:
        raise InputError("Give --reason or --undo, not both.")
    if undo:
        approving.undo_decline(site, which)
    else:
        approving.decline(site, which, reason)


@app.command()
def trust(
    folder: Folder,
    name: Annotated[str | None, Argument(metavar="[NAME]", show_default=False)] = None,
    given: Annotated[str | None, Argument(metavar="[FINGERPRINT]", show_default=False)] = None,
    federation: Annotated[
        str | None,
        Option(metavar="FINGERPRINT", help="Confirm all sites, once every one has shown you this."),
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Unpin NAME.")] = False,
    off: Annotated[
        bool, Option("--off", help="Forget all peers. The site then adds the whole noise.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the federation's fingerprint, or confirm peers, so that this site can share noise."""
    from blindsum.site import trusting
    from blindsum_client.folder import MemberFolder

    site = MemberFolder(folder).require_site()
    actions = [name is not None, federation is not None, off]
    # NAME takes exactly one of FINGERPRINT and --remove, and neither is valid without it.
    name_actions = [given is not None, remove]
    if name_actions.count(True) != (0 if name is None else 1) or actions.count(True) > 1:
        raise InputError(
            "Give --federation FINGERPRINT, or NAME FINGERPRINT, or NAME --remove, or --off, or "
            "nothing to list."
        )
    listed = None
    if off:
        site.pins.unlink(missing_ok=True)
    elif name is not None:
        trusting.pin(site, name, given)
    elif federation is not None:
        listed = trusting.confirm(site, federation)
    else:
        listed = trusting.listed_sites(site)
    trusting.show(site, listed, json=json)


@app.command()
def withdraw(folder: Folder, job_id: JobId) -> None:
    """Take this site out of a job, for good. What has already left cannot be called back."""
    from blindsum_client.admin import withdrawal
    from blindsum_client.folder import MemberFolder
    from blindsum_client.policy.approvals import Approvals
    from blindsum_client.privacy.ledger import Ledger

    site = MemberFolder(folder).require_site()
    ledger = Ledger(site.ledger)
    asked = Approvals(site.approvals).requests()
    known = [account.job_id for budget in ledger.budgets() for account in budget.accounts]
    if job_id not in (*known, *(request.job_id for request in asked)):
        raise InputError(f"This site has no job {job_id!r}. `blindsum client budget` lists them.")
    withdrawal.withdraw(site, ledger, job_id)
    account = ledger.account(job_id)
    cost = "What it released stays spent" if account and account.released else "It cost nothing"
    say(f"Withdrew from {job_id}. {cost}.")


@app.command()
def backup(folder: Folder, out: BackupOut) -> None:
    """Write the keys, policy, approvals and ledger to one file. The daemon may be running."""
    from blindsum_client.admin.backup import back_up
    from blindsum_client.folder import MemberFolder

    back_up(MemberFolder(folder), out)
    say(f"Wrote {out}. It holds this member's keys: keep it secret. It holds no datasets.")


@app.command()
def restore(folder: Folder, backup: BackupFile, spent: Spent = None, leave: Leave = None) -> None:
    """Make a member's folder from a backup. Never replaces an existing one."""
    from blindsum.site.reconciling import parse_spending
    from blindsum_client.admin import backup as backups
    from blindsum_client.folder import MemberFolder

    own = MemberFolder(folder)
    costs = parse_spending(spent or [], leave or [])
    for job_id in backups.restore(backup, own, costs, leave or []):
        say(f"{job_id} was open. It counts as spent in full, and this site has left it.")
    say(f"Restored {folder}.")
    if own.membership.role == "site":
        say("If a vertical job has randomised labels since the backup, another draws them again.")
    if own.membership.role == "site" and not spent:
        warn(
            "The ledger knows no job accepted since the backup, so nothing leaves this site until "
            f"you have run `blindsum client reconcile {folder}`."
        )


@app.command()
def reconcile(
    folder: Folder,
    spent: Spent = None,
    leave: Leave = None,
    confirm: Annotated[
        bool, Option("--confirm", help="The ledger now has every job that this site accepted.")
    ] = False,
) -> None:
    """Show a gap in the ledger, or account for it, so that the site can take jobs again."""
    from blindsum.site import reconciling
    from blindsum_client.folder import MemberFolder

    costs = reconciling.parse_spending(spent or [], leave or [])
    site = MemberFolder(folder).require_site()
    if not reconciling.reconcile(site, costs, leave or [], confirm=confirm):
        raise Exit(1)
