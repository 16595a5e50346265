"""Users' text: decoding it, naming things with it, and showing it safely."""

import difflib
import re
from collections.abc import Iterable

import charset_normalizer

from blindsum.errors import InputError

NAME_RULE = "up to 48 letters, digits, spaces and . _ ' -, starting with a letter or digit"
_NAME = re.compile(r"[^\W_](?:[\w .'-]{0,46}[\w'-])?")


def decode(data: bytes, source: object) -> str:
    """The text of a file that a person saved."""
    match = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "cp1252", "cp932"]
    ).best()
    if match is None:
        raise InputError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    return str(match)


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


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that a misspelt one most likely means."""
    folded = {k.casefold(): k for k in known}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
