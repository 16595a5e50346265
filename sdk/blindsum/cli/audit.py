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
    from blindsum.site.audit_lines import Accounts
    from blindsum_common.storage.audit import AuditLog

app = Typer(help="Read and check a coordinator's or a site's audit log.", no_args_is_help=True)


@app.command()
def show(
    folder: Folder,
    job: Annotated[str | None, Option(metavar="ID", help="Only this job's.")] = None,
    each: Annotated[
        bool, Option("--all", help="Give every round and release a line of its own.")
    ] = False,
    raw: Annotated[
        bool, Option("--json", help="Print the entries as stored, one JSON object a line.")
    ] = False,
) -> None:
    """Print the log as sentences, with each job's epsilon so far."""
    from blindsum.site.audit_lines import audit_lines

    log, _, accounts = _open(folder)
    if raw:
        for entry in log.entries(**({"job": job} if job else {})):
            print(json.dumps(entry))
        return
    entries = (it for it in log.entries() if not job or job in (it.get("job"), *it.get("jobs", ())))
    nothing = f"The log has no entry for the job {job!r}." if job else "The log is empty."
    for line in audit_lines(entries, accounts, each=each) or [nothing]:
        say(line)


@app.command()
def head(folder: Folder) -> None:
    """Print the signed head of a log that verifies. Keep it somewhere else."""
    log, check, _ = _open(folder)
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

    log, check, _ = _open(folder)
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


def _open(path: Path) -> "tuple[AuditLog, Callable[[bytes, bytes], None], Accounts]":
    """Return an audit log, a function that checks its signatures, and one that finds accounts.

    Only a site has accounts.
    """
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
        return (
            Registry(server, open_store(server)).audit,
            federation.check_signature,
            lambda _: None,
        )
    if not site.membership_file.exists():
        raise InputError(f"{path} is not the folder of a coordinator or of a site. Name one.")
    check = functools.partial(check_signature, site.require_site().identity().public, what="it")
    ledger = Ledger(site.ledger)
    return ledger.audit, check, ledger.account
