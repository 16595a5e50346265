"""Printing. Whatever a user or another member wrote stays one line of plain text."""

import sys
from collections.abc import Sequence

from blindsum_common.text import aligned, printable


def say(line: str = "") -> None:
    print(printable(line))


def note(line: str = "") -> None:
    """For people, beside output that may be piped."""
    print(printable(line), file=sys.stderr)


def warn(line: str) -> None:
    note(f"Warning: {line}")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    for line in aligned([headings, *rows]) if rows else [if_empty]:
        say(line)
