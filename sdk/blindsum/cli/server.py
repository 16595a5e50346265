"""`blindsum server`: the operator's commands."""

import asyncio
import math
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from blindsum.cli.options import BackupFile, BackupOut, Folder, JsonLog
from blindsum.terminal import say, table, warn
from blindsum_common.errors import InputError
from blindsum_common.membership.identity import Role
from blindsum_common.runtime.allocator import importing

app = Typer(help="Run a federation's coordinator.", no_args_is_help=True)

Name = Annotated[str, Argument(metavar="NAME", help="The member's name.")]
Database = Annotated[
    str | None, Option(metavar="URL", help="An empty PostgreSQL database, in place of SQLite.")
]


@app.command()
def init(
    folder: Folder,
    host: Annotated[
        list[str], Option(metavar="NAME_OR_IP", help="How members reach it. May be repeated.")
    ],
    port: Annotated[int, Option(metavar="N", help="The port that members dial.")],
    bind: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Where to listen, if that differs.")
    ] = None,
    database: Database = None,
) -> None:
    """Make a new federation's authority and settings. Never replaces an existing one."""
    from blindsum_server.folder import ServerFolder

    server = ServerFolder(folder)
    server.create(host, port, bind, database)
    say(f"Made a coordinator for {server.settings.address} in {folder}. Next:")
    say(f"  blindsum server invite {folder} NAME --out NAME.invite")
    say(f"  blindsum server run {folder}")


@app.command()
def run(
    folder: Folder,
    json: JsonLog = False,
    memory_gb: Annotated[
        int | None, Option(min=1, help="Refuse or queue jobs to stay within this much memory.")
    ] = None,
) -> None:
    """Serve sites and jobs until stopped, logging a line for each round."""
    with importing():
        from blindsum_common.runtime.log import make_log
        from blindsum_server.api.serve import serve
        from blindsum_server.folder import ServerFolder

    asyncio.run(serve(ServerFolder(folder), make_log(sys.stdout, json=json), memory_gb or math.inf))


@app.command()
def invite(
    folder: Folder,
    name: Name,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the invite.")],
    role: Annotated[Role, Option(case_sensitive=False)] = "site",
) -> None:
    """Write an invite, with which one member can join, once."""
    (expiry,) = _write_invites(folder, {name: out}, role)
    say(f"Wrote {out} for the {role} {name}. It is a secret, and expires {expiry:%Y-%m-%d}.")
    say(f"The member runs: blindsum client join DIR {out.name}")


@app.command()
def invite_many(
    folder: Folder,
    names: Annotated[Path, Argument(metavar="NAMES", help="A text file with a name on each line.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write each NAME.invite.")],
) -> None:
    """Write an invite for each of many sites."""
    from blindsum_common.settings.aggregation import MAX_MEMBERS
    from blindsum_common.text import decode, require_name

    lines = filter(None, map(str.strip, decode(names.read_bytes(), names).splitlines()))
    listed = [require_name(line, "a site") for line in lines]
    if not 0 < len({*map(str.casefold, listed)}) == len(listed) <= MAX_MEMBERS:
        raise InputError(f"{names} should list from 1 to {MAX_MEMBERS:,} sites, each once.")
    made = _write_invites(folder, {name: out / f"{name}.invite" for name in listed}, "site")
    say(f"Wrote {len(made):,} invites to {out}. They are secrets, and expire {made[0]:%Y-%m-%d}.")


def _write_invites(folder: Path, files: dict[str, Path], role: Role) -> list[datetime]:
    """Write each member's invite to its file, and return when each invite expires."""
    from blindsum_client.connection.joining import is_invite
    from blindsum_common.storage.files import replacing
    from blindsum_server.folder import ServerFolder
    from blindsum_server.membership.registry import Registry
    from blindsum_server.storage.store import open_store

    for out in files.values():
        if out.exists() and out.stat().st_size and not is_invite(out):
            raise InputError(f"{out} exists and is not an invite. Name another file with --out.")
    server = ServerFolder(folder)
    registry = Registry(server, open_store(server))
    expiries = []
    for name, out in files.items():
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as temporary:
            made = registry.invite(name, role)
            temporary.write_text(made.model_dump_json(indent=2), encoding="utf-8")
        expiries.append(made.expires)
    return expiries


@app.command()
def revoke(folder: Folder, name: Name) -> None:
    """End a member's access, or an unused invite. Its live calls are cut within a second."""
    from blindsum_server.folder import ServerFolder
    from blindsum_server.membership.registry import Registry
    from blindsum_server.storage.store import open_store

    server = ServerFolder(folder)
    Registry(server, open_store(server)).revoke(name)
    say(f"Revoked {name}. Only a new invite lets it in again.")


@app.command()
def members(
    folder: Folder,
    confirm: Annotated[
        bool, Option("--confirm", help="After a restore: none of them has been revoked since.")
    ] = False,
) -> None:
    """List the members, or confirm them so that a restored coordinator serves them at once."""
    from blindsum_common.membership.identity import fingerprint
    from blindsum_server.folder import ServerFolder
    from blindsum_server.membership.registry import Registry
    from blindsum_server.storage.store import open_store

    server = ServerFolder(folder)
    registry = Registry(server, open_store(server))
    rows = [[it.name, it.role, fingerprint(it.identity)] for it in registry.members()]
    table(["member", "role", "fingerprint"], rows, "No members have enrolled yet.")
    if confirm:
        registry.confirmation.confirm("the operator")
        say("These members are confirmed, and are served.")
    elif poll := registry.confirmation.poll():
        say(poll.explain(folder))


@app.command()
def probe(folder: Folder) -> None:
    """Call the health service on this machine. Exits with 0 only if it is serving."""
    from blindsum_server.api import standard_services
    from blindsum_server.folder import ServerFolder

    standard_services.probe(ServerFolder(folder))
    say("serving")


@app.command()
def backup(folder: Folder, out: BackupOut) -> None:
    """Write the authority, members, jobs and models to one file. The coordinator may be running."""
    from blindsum_common.text import count_of
    from blindsum_server.folder import ServerFolder
    from blindsum_server.storage.backup import back_up

    jobs = back_up(ServerFolder(folder), out)
    for job_id, faults in jobs.items():
        for fault in faults:
            warn(f"In {folder / 'jobs' / job_id}, {fault}.")
    held = count_of(len(jobs), "job")
    if harmed := sum(map(bool, jobs.values())):
        held += f", {harmed} of them with a checkpoint that is missing or damaged"
    say(f"Wrote {out}, with {held}. It holds the authority's key: keep it secret.")


@app.command()
def restore(
    folder: Folder,
    backup: BackupFile,
    database: Database = None,
    original: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder that was backed up, if it has moved since."),
    ] = None,
) -> None:
    """Make a coordinator's folder from a backup. Never replaces an existing one."""
    from blindsum_server.folder import ServerFolder
    from blindsum_server.storage import backup as backups

    old = ServerFolder(original) if original else None
    restored = backups.restore(backup, ServerFolder(folder), database, old)
    say(f"Restored {folder}. Unused invites are cancelled.")
    if restored.revoked is not None:
        names = ", ".join(restored.revoked) or "nobody"
        say(f"Revoked since the backup, by the original database: {names}.")
    elif restored.poll:
        say("The original database cannot be read, or does not go on from this backup.")
    if restored.poll:
        say(restored.poll.explain(folder))
    say(f"Next: blindsum server run {folder}")
