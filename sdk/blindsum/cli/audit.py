"""`blindsum audit`: the hash-chained log of a coordinator or a site."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from blindsum.cli.options import Folder
from blindsum.terminal import say
from blindsum_common.errors import InputError

if TYPE_CHECKING:
    from blindsum_common.storage.audit import AuditLog

app = Typer(help="Read and check a coordinator's or a site's audit log.", no_args_is_help=True)


@app.command()
def show(
    folder: Folder, job: Annotated[str | None, Option(metavar="ID", help="Only this job's.")] = None
) -> None:
    """Print the entries, one JSON object a line."""
    for entry in _open(folder)[0].entries(**({"job": job} if job else {})):
        print(json.dumps(entry))


@app.command()
def head(folder: Folder) -> None:
    """Print the signed head of a log that verifies. Keep it somewhere else."""
    log, check = _open(folder)
    print(log.verify(check, None).model_dump_json())


@app.command()
def verify(
    folder: Folder,
    head: Annotated[
        Path | None, Option(metavar="FILE", help="From `audit head`, or a job's evidence.json.")
    ] = None,
) -> None:
    """Find edited or removed entries, and with --head, any that were cut off the end."""
    from blindsum_common.storage.audit import AuditHead
    from blindsum_common.text import decode

    log, check = _open(folder)
    kept = None
    if head:
        try:
            given = json.loads(decode(head.read_bytes(), head))
            given = given.get("audit_head", given)
            kept = AuditHead.model_validate({key: given[key] for key in AuditHead.model_fields})
        except (ValueError, KeyError, AttributeError, TypeError):
            raise InputError(f"{head} is not a head. `blindsum audit head` prints one.") from None
    count = log.verify(check, kept).number
    if kept:
        say(f"All {count:,} entries are intact, and agree with the head kept at {kept.number:,}.")
    else:
        say(f"All {count:,} entries are intact. Only --head shows that none were cut off the end.")


def _open(path: Path) -> "tuple[AuditLog, Callable[[bytes, bytes], None]]":
    """Return a coordinator's or a site's audit log, and a function that checks its signatures."""
    from blindsum_client.folder import MemberFolder
    from blindsum_client.privacy.ledger import Ledger
    from blindsum_common.membership.identity import Federation, check_signature
    from blindsum_server.authority import pem
    from blindsum_server.folder import ServerFolder
    from blindsum_server.membership.registry import Registry
    from blindsum_server.storage.store import open_store

    server, site = ServerFolder(path), MemberFolder(path)
    if server.authority_file.exists():
        federation = Federation(pem(server.authority.certificate))
        return Registry(server, open_store(server)).audit, federation.check_signature
    if not site.membership_file.exists():
        raise InputError(f"{path} is not the folder of a coordinator or of a site. Name one.")
    check = functools.partial(check_signature, site.require_site().identity().public, what="it")
    return Ledger(site.ledger).audit, check
