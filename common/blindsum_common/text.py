"""Users' text: decoding it, naming things with it, and showing it safely."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence

from blindsum_common.errors import InputError

NAME_RULE = "up to 48 letters, digits, spaces and . _ ' -, starting with a letter or digit"
_NAME = re.compile(r"[^\W_](?:[\w .'-]{0,46}[\w'-])?")


def decode(data: bytes, source: object) -> str:
    """Decode a file that a person saved, in whichever usual encoding it has."""
    return data.decode(encoding_of(data, source)).removeprefix("\ufeff")


def encoding_of(data: bytes, source: object) -> str:
    """Detect UTF-8, UTF-16, cp1252 or cp932. Raises InputError, naming `source`, for others."""
    import charset_normalizer  # A site's worker starts sooner without it.

    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252", "cp932"],
        threshold=math.inf,
        preemptive_behaviour=False,  # Or the words coding=cp932, in any cell, would decide.
    )
    # The library's own ranking can take "Zürich" for Japanese, even in valid UTF-8.
    match = min(
        matches,
        key=lambda m: ("utf_8" not in m.could_be_from_charset, m.chaos, m.encoding != "cp1252"),
        default=None,
    )
    if match is None:
        raise InputError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    return "utf_8" if "utf_8" in match.could_be_from_charset else match.encoding


def is_name(text: str) -> bool:
    """Whether this can name a member or a dataset. Such names are safe in logs and paths."""
    return _NAME.fullmatch(text) is not None


def require_name(text: str, what: str) -> str:
    if not is_name(text):
        raise InputError(f"{text!r} cannot be the name of {what}. Use {NAME_RULE}.")
    return text


def printable(text: str) -> str:
    """Return the text as one line, with newlines and terminal escapes spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Format rows of cells as lines whose columns are aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that a misspelt one most likely means."""
    folded = {k.casefold(): k for k in known}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def count_of(number: int, noun: str) -> str:
    """Format a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(items: Sequence[str], most: int) -> str:
    """Join up to `most` items with commas, and say how many more there are."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown
