"""Printing. Whatever a user or another member wrote stays one line of plain text."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blindsum_common.text import aligned, printable


def say(line: str = "") -> None:
    """Print a line of a command's output, with any control characters made harmless."""
    print(printable(line))


def note(line: str = "") -> None:
    """Print a line to standard error, where it does not mix with output that may be piped."""
    print(printable(line), file=sys.stderr)


def warn(line: str) -> None:
    note(f"Warning: {line}")


class Notices(NamedTuple):
    """Where a call says what happens on its way, such as a retry. The default is the terminal."""

    note: Callable[[str], None] = note
    warn: Callable[[str], None] = warn


PRINTED = Notices()


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    """Print rows in aligned columns, or the line `if_empty` if there are none."""
    for line in aligned([headings, *rows]) if rows else [if_empty]:
        say(line)
