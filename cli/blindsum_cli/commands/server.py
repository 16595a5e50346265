"""`blindsum server`: the operator's commands."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from blindsum.errors import InputError
from blindsum.identity import Role
from blindsum_cli.commands.options import Folder, JsonLog
from blindsum_cli.terminal import say

app = Typer(help="Run a federation's coordinator.", no_args_is_help=True)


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
) -> None:
    """Make a new federation's authority and settings. Never replaces an existing one."""
    from blindsum_server.folder import ServerFolder

    server = ServerFolder(folder)
    server.create(host, port, bind)
    say(f"Made a coordinator for {server.settings.address} in {folder}. Next:")
    say(f"  blindsum server invite {folder} NAME --out NAME.invite")
    say(f"  blindsum server run {folder}")


@app.command()
def run(folder: Folder, json: JsonLog = False) -> None:
    """Serve sites and jobs until stopped, logging a line for each round."""
    from blindsum.log import make_log
    from blindsum_server.folder import ServerFolder
    from blindsum_server.serve import serve

    asyncio.run(serve(ServerFolder(folder), make_log(sys.stdout, json=json)))


@app.command()
def invite(
    folder: Folder,
    name: Annotated[str, Argument(metavar="NAME", help="The member's name.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the invite.")],
    role: Annotated[Role, Option(case_sensitive=False)] = "site",
) -> None:
    """Write an invite, with which one member can join, once."""
    from blindsum.files import replacing
    from blindsum_client.joining import is_invite
    from blindsum_server.folder import ServerFolder
    from blindsum_server.registry import Registry
    from blindsum_server.store import open_store

    if out.exists() and out.stat().st_size and not is_invite(out):
        raise InputError(f"{out} exists and is not an invite. Name another file with --out.")
    server = ServerFolder(folder)
    registry = Registry(server, open_store(server))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary:
        made = registry.invite(name, role)
        temporary.write_text(made.model_dump_json(indent=2), encoding="utf-8")
    say(f"Wrote {out} for the {role} {name}. It is a secret, and expires {made.expires:%Y-%m-%d}.")
    say(f"The member runs: blindsum client join DIR {out.name}")
