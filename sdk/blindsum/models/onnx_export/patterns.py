"""Regular expressions, in RE2's syntax, for the ways in which a cell may be written."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby

from blindsum_common.tabular.reading.numerals import WORDED_LIMIT

# A number in the form that `match_key` gives it.
NUMERIC_KEY = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")


def literal(text: str) -> str:
    return "".join(it if it.isascii() and it.isalnum() else rf"\x{{{ord(it):x}}}" for it in text)


def listed(characters: Iterable[str]) -> str:
    """What stands between the brackets of a class of these characters."""
    codes = sorted({*map(ord, characters)})
    runs = ([code for _, code in it] for _, it in groupby(enumerate(codes), lambda p: p[1] - p[0]))
    return "".join("-".join(literal(chr(it)) for it in sorted({run[0], run[-1]})) for run in runs)


_WHITE_SPACE = {*filter(str.isspace, map(chr, range(0x3001)))}
SPACES = listed(_WHITE_SPACE)
SPACE, NOT_SPACE = f"[{SPACES}]", f"[^{SPACES}]"


def padded(pattern: str) -> str:
    """Allow white space around a pattern."""
    return f"{SPACE}*(?:{pattern}){SPACE}*"


def words(text: str) -> str:
    """Match a text with any white space between its words."""
    return f"{SPACE}+".join(map(literal, text.split()))


def numeral(key: str) -> str:
    """Match the plain spellings of a number, such as 1, +1, 01 and 1.0, given its `match_key`."""
    whole, _, fraction = key.removeprefix("-").partition(".")
    if key == "0":
        return r"[-+]?(?:0+(?:\.0*)?|\.0+)"
    start = ("-" if key.startswith("-") else r"\+?") + "0*" + whole.lstrip("0")
    return start + (rf"\.{fraction}0*" if fraction else r"(?:\.0*)?")


# A number that `numeral` matches if it is listed. More digits could round to a listed one.
SHORT_NUMERAL = padded(r"[-+]?(?:[0-9]{1,30}(?:\.0*)?|[0-9]{0,6}\.[0-9]{1,9}0*)")
# A number that ONNX's Cast reads as Python does. One that is out of range would be an error.
CASTABLE = (
    r" *[-+]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
    r"(?:e[-+]?(?:[01]?[0-9]{1,2}|2[0-5][0-9]))? *"
)
_MARKS = SPACES + listed(".,'_$€£¥₹%()\u2019")
_SIGNS = listed("+-\u2212\u2013")
# Any text that could be read as a number, such as $1,200, (5) or 12%, and some that could not.
FORMATTED = f"[{_MARKS}{_SIGNS}]*[0-9][{_MARKS}0-9]*(?:e[{_SIGNS}]?[0-9_]+)?[{_MARKS}{_SIGNS}]*"
CENSORED = f"[{_MARKS}]*[<>≤≥]=?{FORMATTED}|{padded(WORDED_LIMIT.pattern)}"
ISO_DATE = padded("[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[t ][0-9]{1,2}:[0-9]{2}[-+:.0-9z ]{0,24})?")
# Any text that `written_date` could read, and some that it could not.
ANY_DATE = padded(
    r"[0-9]{1,4}[-/.] ?[0-9]{1,2}[-/.] ?[0-9].*"
    r"|(?:19|20)[0-9]{2}[01][0-9][0-3][0-9](?:\.0)?"
    r"|[0-9]{1,4}[-/., ]*\pL{3,}[-/., ]*[0-9].*"
    r"|[0-9]{1,2}\pL{2}[-/., ]+\pL{3,}[-/., ]*[0-9].*"
    r"|\pL{3,}[-/., ]*[0-9]{1,2}\pL*[-/., ]+[0-9]{2}.*"
)
# White space within a text, other than single spaces.
UNEVEN_SPACES = f".*{NOT_SPACE}(?:{SPACE}{{2,}}|[{listed(_WHITE_SPACE - {' '})}]){NOT_SPACE}.*"


@functools.cache
def unusual() -> str:
    """Match a text that reading would change in more than its letter case and white space.

    Those have a spreadsheet's guard, or a character that Unicode normalisation may replace.
    """
    usual = listed(filter(_is_usual, map(chr, range(0x10000))))
    return rf"""(?-i:.*[^{usual}].*)|{SPACE}*(?:'{SPACE}*[-=+@0-9.]|'[\t\r]|=").*"""


def _is_usual(character: str) -> bool:
    if character.isascii() or character.isspace():
        return character.isprintable() or character.isspace()
    kind = unicodedata.category(character)
    joins_others = kind[0] == "M" or "\u1100" <= character <= "\u11ff"
    return (
        not (joins_others or kind[0] == "C" or kind == "Nd")
        and unicodedata.is_normalized("NFKC", character)
        and len(character.casefold()) == 1
    )
