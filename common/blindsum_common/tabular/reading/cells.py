"""The text of one cell: what means "missing", and what spreadsheets add to it."""

import re

from blindsum_common.settings.columns import match_key

MISSING_MARKERS = frozenset(
    {"", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "\\n"}
    | {"na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "(null)", "none", "missing"}
    | {"#n/a", "#null!", "#div/0!", "#value!", "#num!", "#ref!", "#name?"}
)

_EXAMPLE_LENGTH = 30
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad\x00\x1a"))
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
# A zero in a SAS transport file comes out of some readers as 16**-65, about 5.4e-79.
_SAS_ZERO = re.compile(r"-?0\.0{78}5(?:[34][0-9]*)?")


class Rounded(str):
    """The digits of a stored number that is too long for its type to hold exactly."""


def spreadsheet_safe(text: str) -> str:
    """The text for a CSV cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def bare(text: str) -> str:
    """The text without invisible characters and the guards that keep it text in a spreadsheet."""
    text = text.translate(_INVISIBLE).strip()
    if text.startswith("'") and (_FORMULA.match(text, 1) or _NUMBER.fullmatch(text, 1)):
        return text[1:].strip()
    if text.startswith('="') and text.endswith('"') and _NUMBER.fullmatch(text[2:-1]):
        return text[2:-1]
    return text


def cell_key(text: object) -> str:
    """Normalise a cell for comparison with the job's column names and categories."""
    key = match_key(bare(str(text)))
    return "0" if len(key) > 80 and _SAS_ZERO.fullmatch(key) else key


def shorten(text: str) -> str:
    """Cut a cell's text to a length that suits a message."""
    text = text.strip()
    return text if len(text) <= _EXAMPLE_LENGTH else text[: _EXAMPLE_LENGTH - 3] + "..."
