"""The `blindsum` command. Each subcommand imports what it needs, so that all start quickly."""

import atexit
import gc
import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from blindsum.cli import audit, client, deletion, export, job, leakage, local, server, study
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.text import printable

app = typer.Typer(
    help="Federated training for hospitals and banks, private by default.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(local.app)
app.command()(export.export)
app.add_typer(leakage.app)
app.command()(job.sites)
job.app.command()(deletion.delete)
server.app.command()(deletion.delete_job)
job.app.add_typer(study.app)
app.add_typer(job.app, name="job")
app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")
app.add_typer(audit.app, name="audit")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"blindsum {metadata.version('blindsum')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # gRPC's own log lines would repeat, in its words, what our errors say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    atexit.register(gc.freeze)  # A last search for garbage would add a third of a second.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="blindsum")
    except BlindsumError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        _fail(
            f"This command needs {error.name}, which is not installed. A coordinator's "
            "installation has only what `blindsum server` and `blindsum audit` need. For the rest, "
            "run `pip install .` in Blindsum's source folder.",
            2,
        )
    except OSError as error:
        if error.filename is None:
            _fail(f"{error.strerror or error}.", 1)
        _fail(f"Cannot use {error.filename}: {error.strerror}. Check the path and its owner.", 2)


def _fail(message: str, status: int) -> None:
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
