"""Numbers as people write them, each read from its own text and its column's decimal mark."""

import math
import re
import unicodedata
from typing import NamedTuple

from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.form import Mark

# One mark before exactly three digits, as in 1.234, may also separate thousands.
AMBIGUOUS = r"-?[1-9][0-9]{0,2}[.,][0-9]{3}"
_PLAIN = re.compile(rf"(?!{AMBIGUOUS}\Z)-?[0-9]+(?:\.[0-9]+)?")
_CURRENCY = r"(?:[$€£¥₹] ?)?"
_FORMATTED = re.compile(
    rf"(?P<censored>[<>]=?|[≤≥])? ?(?P<sign>[+-]?) ?{_CURRENCY}(?P<inner>-?)"
    r"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)"
    rf"(?P<exponent>[eE][+-]?[0-9]+)? ?{_CURRENCY}(?P<suffix>[%+-]?)"
)
_LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'")
_MAX_LENGTH = 400
_LIMIT = r"(-?[0-9][0-9.,]*)"
_AGE_UNIT = r"(?: ?(?:y|yrs?\.?|years?(?: old)?|months?|days?|jahren?|ans?|años?|anni|jaar))?"
# A top or bottom code in words, such as "over 89" or "90 years and older".
WORDED_LIMIT = re.compile(
    r"(?:[<>]=?|=[<>]|[≤≥]|over|above|under|below|(?:more|less|greater|older|younger|fewer) than"
    r"|at (?:least|most)|up to|über|unter|ab|(?:plus|moins) de|m[aá]s de|menos de|oltre)"
    rf" ?{_LIMIT}{_AGE_UNIT}|{_LIMIT}{_AGE_UNIT} ?(?:\+|plus|歳?以[上下]|歳?未満"
    r"|(?:or|and|&|und|oder|et|ou|y|o|en|of) (?:over|older|above|more|up|higher|greater|under"
    rf"|less|below|younger|fewer|lower|älter|mehr|plus|m[aá]s|più|ouder|meer)){_AGE_UNIT}",
    re.IGNORECASE,
)


class Number(NamedTuple):
    """A number that was read from a cell, and what its spelling showed."""

    value: float
    percent: bool = False
    censored: bool = False  # It is a limit that the true value lies beyond, as in <0.5 or 90+.
    mark: Mark | None = None  # The decimal mark that its spelling proves, if any.
    ambiguous: bool = False  # The other decimal mark would make it another number.


def _style(decimal: str, grouping: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian style: 12,34,567.
    groups = r"[1-9][0-9]{0,2}(?:G[0-9]{3})+|[1-9][0-9]?(?:G[0-9]{2})+G[0-9]{3}"
    whole = groups.replace("G", f"[{grouping}' ]")
    return re.compile(rf"({whole}|[0-9]*)(?:[{decimal}]([0-9]*))?")


_STYLES: dict[Mark, re.Pattern[str]] = {".": _style(".", ","), ",": _style(",", ".")}


def read_number(text: str, decimal: Mark = ".") -> Number | None:
    """Return the finite number that a cell holds, or None.

    `decimal` decides only where the text could be read with either mark.
    """
    if len(text) > _MAX_LENGTH:
        return None
    if _PLAIN.fullmatch(text):
        value = _without_sas_zero(float(text))
        return Number(value, mark="." if "." in text else None) if math.isfinite(value) else None
    text = unicodedata.normalize("NFKC", bare(text)).translate(_LOOKALIKES)
    bracketed = text.startswith("(") and text.endswith(")")
    parts = _FORMATTED.fullmatch(text[1:-1].strip() if bracketed else text)
    if parts is None:
        worded = WORDED_LIMIT.fullmatch(text)
        limit = read_number(worded[1] or worded[2], decimal) if worded else None
        return limit._replace(censored=True) if limit else None
    minuses = parts.group("sign", "inner", "suffix").count("-")
    if bracketed:  # Accountants write a negative number in brackets.
        minuses += 1
    values: dict[Mark, float] = {}
    for mark, style in _STYLES.items():
        if minuses < 2 and (match := style.fullmatch(parts["digits"])) and (match[1] or match[2]):
            whole = re.sub(r"\D", "", match[1])
            values[mark] = float(f"{'-' * minuses}{whole}.{match[2] or 0}{parts['exponent'] or ''}")
    if not values:
        return None
    proven = next(iter(values)) if len(values) == 1 else None
    # Nobody separates thousands in front of an exponent.
    if parts["exponent"] and len(set(values.values())) > 1:
        proven = "." if "." in parts["digits"] else ","
    value = _without_sas_zero(values[proven or decimal])
    number = Number(
        value,
        percent=parts["suffix"] == "%",
        censored=bool(parts["censored"]) or parts["suffix"] == "+",
        mark=proven,
        ambiguous=proven is None and len(set(values.values())) > 1,
    )
    return number if math.isfinite(value) else None


def is_word(cell: str) -> bool:
    """Whether a cell holds something that is neither a number nor a marker for missing."""
    return cell_key(cell) not in MISSING_MARKERS and read_number(cell) is None


def _without_sas_zero(value: float) -> float:
    """Return 0 for about 16**-65, which some readers make of a zero in a SAS transport file."""
    return 0.0 if 5e-79 <= abs(value) < 5.5e-79 else value
