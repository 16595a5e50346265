"""Numbers as people write them, each read from its own text and public facts alone."""

import math
import re
import unicodedata

from blindsum_client.tables.cells import bare

# Needs no further thought, unless the point may be a thousands separator, as in 1.234.
_PLAIN = re.compile(r"-?(?![1-9][0-9]{0,2}\.[0-9]{3}\Z)[0-9]+(?:\.[0-9]+)?")
_CURRENCY = r"(?:[$€£¥₹] ?)?"
_DRESSED = re.compile(
    rf"(?P<sign>[+-]?) ?{_CURRENCY}(?P<inner>-?)(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)"
    rf"(?P<exponent>[eE][+-]?[0-9]+)? ?{_CURRENCY}(?P<suffix>[%-]?)"
)
_LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'")
_MAX_LENGTH = 400


def _style(decimal: str, grouping: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian style: 12,34,567.
    groups = r"[1-9][0-9]{0,2}(?:G[0-9]{3})+|[1-9][0-9]?(?:G[0-9]{2})+G[0-9]{3}"
    whole = groups.replace("G", f"[{grouping}' ]")
    return re.compile(rf"({whole}|[0-9]*)(?:[{decimal}]([0-9]*))?")


_POINT, _COMMA = _style(".", ","), _style(",", ".")


def readings(text: str, separator: str) -> list[float]:
    """The finite numbers that a cell can mean, the one usual in such a file first.

    A file separated by semicolons usually has decimal commas, and any other decimal points.
    """
    if len(text) > _MAX_LENGTH:
        return []
    if _PLAIN.fullmatch(text):
        number = float(text)
        return [number] if math.isfinite(number) else []
    text = unicodedata.normalize("NFKC", bare(text)).translate(_LOOKALIKES)
    bracketed = text.startswith("(") and text.endswith(")")
    parts = _DRESSED.fullmatch(text[1:-1].strip() if bracketed else text)
    if parts is None:
        return []
    minuses = bracketed + parts.group("sign", "inner", "suffix").count("-")
    if minuses > 1:
        return []
    digits = parts["digits"]
    styles = (_COMMA, _POINT) if separator == ";" else (_POINT, _COMMA)
    if separator == "," and digits.count(".") == 1 and "," not in digits:
        styles = (_POINT, _POINT)
    found: list[float] = []
    for style in styles:
        if (match := style.fullmatch(digits)) and (match[1] or match[2]):
            whole = re.sub(r"\D", "", match[1])
            found.append(float(f"{'-' * minuses}{whole}.{match[2] or 0}{parts['exponent'] or ''}"))
    if parts["suffix"] == "%":
        found = [number for percent in found for number in (percent, percent / 100)]
    return [number for number in dict.fromkeys(found) if math.isfinite(number)]


def settle(options: list[float], low: float, high: float) -> tuple[float, bool]:
    """The reading that the bounds favour, and whether they left more than one open.

    Bounds only clip, so a value up to a factor of two outside them is still believable.
    """
    floor, ceiling = low - abs(low) / 2, high + abs(high)
    believable = [number for number in options if floor <= number <= ceiling]
    if not believable:
        return min(options, key=lambda number: max(low - number, number - high)), False
    return believable[0], len(believable) > 1
