"""Users' text: decoding it, naming things with it, and showing it safely."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence

import charset_normalizer

from blindsum_common.errors import InputError

NAME_RULE = "up to 48 letters, digits, spaces and . _ ' -, starting with a letter or digit"
_NAME = re.compile(r"[^\W_](?:[\w .'-]{0,46}[\w'-])?")


def decode(data: bytes, source: object) -> str:
    """The text of a file that a person saved."""
    return data.decode(encoding_of(data, source)).removeprefix("\ufeff")


def encoding_of(data: bytes, source: object) -> str:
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
    """One line, in which newlines and terminal escapes are spelled out rather than obeyed."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns start under each other."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that a misspelt one most likely means."""
    folded = {k.casefold(): k for k in known}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)
