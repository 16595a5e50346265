"""Arguments that several commands share."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blindsum_common.errors import InputError

Folder = Annotated[Path, Argument(metavar="DIR", show_default=False)]
JobFile = Annotated[Path, Argument(metavar="JOB", help="A job file.", show_default=False)]
JobId = Annotated[str, Argument(metavar="ID", help="As `job submit` printed.", show_default=False)]
As = Annotated[Path, Option("--as", metavar="DIR", help="The folder made by `client join`.")]
BackupFile = Annotated[Path, Argument(metavar="BACKUP", show_default=False)]
BackupOut = Annotated[Path, Option("--out", metavar="FILE", help="Where to write the backup.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
JsonLog = Annotated[bool, Option("--json", help="Log one JSON object a line.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in training.rounds=50."),
]
JobEpsilon = Annotated[
    float,
    Option(metavar="E", min=0.05, max=10_000, help="Count how many jobs of this epsilon fit."),
]
Person = Annotated[
    str | None, Option(metavar="COL", help="The column that says whose each row is.")
]


def names(text: str | None) -> list[str] | None:
    """Parse a list given as A,B,... A name with a comma goes in double quotes."""
    if text is None:
        return None
    return [
        name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row
    ]


def by_site(option: str, entries: list[str], form: str) -> dict[str, str]:
    """Parse the NAME=VALUE entries of a repeated option. Errors show `form` as the right form."""
    found: dict[str, str] = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if not value:
            raise InputError(f"{option} {entry!r} should read {form}.")
        if name in found:
            raise InputError(f"{option} names {name!r} twice. Give each site its own name.")
        found[name] = value
    return found
