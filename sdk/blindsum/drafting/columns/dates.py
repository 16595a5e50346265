"""Recognising a column of dates, even where a spreadsheet has turned them into numbers."""

import math
import re
from collections.abc import Sequence

from blindsum.drafting.columns.value_counts import SeenValue, share
from blindsum_client.datasets.identifiers import DATE

# Dates only if the column's name says so: Jan-95, 20240131, or Excel's day 45322.
_NAMED_DATE = re.compile(r"\S{1,9}[-/. ]\d{2,4}|(19|20)\d{6}|[1-5]\d{4}(\.\d+)?")
_DATE_NAME = re.compile(r"date$|(^| )(date|dt|dob|dod|fecha)( |$)|datum|(dtc?|dtm|time|stamp)$")
_EVENT_NAME = re.compile(
    r"(^| )(admi[ts]\w*|disch\w*|visit\w*|seen|born|birth\w*|death|died|onset|start\w*|end(ed)?"
    r"|enrol\w*|randomi\w*|diagnos\w*|surgery|follow ?up|opened|closed|created|updated|day|when"
    r"|aufnahme|entlassung|geboren|beginn|ende)( |$)| (at|on)$"
)
_QUANTITY_NAME = re.compile(
    r"(^| )(income|salary|wages?|pay|earnings|amount|amt|balance|price|costs?|charges?|fees?|bill"
    r"|revenue|sales|value|limit|loan|total|sum|count|n|number|score|weight|volume|dose|steps"
    r"|population|area|distance|mileage|km|miles|altitude|rpm|hz|usd|eur|gbp|chf|platelets?|cells"
    r"|seconds|secs?|ms|minutes|duration|age|zip|zipcode|postcode|plz|code|id|gehalt|einkommen"
    r"|betrag|preis|kosten|salaire|revenu|prix|montant)\d*( |$)"
)
# Excel's numbers for the days from 1910 to 2040, and from 2005 to 2032.
_ANY_DAY = (3_654, 51_136)
_RECENT_DAY = (38_353, 48_580)
# How many distinct days it takes to judge by the numbers alone, when the name says nothing.
_LEAST_DAYS = 20


def is_dated(words: str, values: Sequence[SeenValue]) -> bool:
    """Return whether most rows hold dates. `words` is the column's name, split into words."""
    named = _DATE_NAME.search(words) is not None and not words.endswith("time")
    dates = [
        value
        for value in values
        if DATE.fullmatch(text := str(value.code)) or (named and _NAMED_DATE.fullmatch(text))
    ]
    return share(dates, values) > 0.5


def are_day_numbers(words: str, values: Sequence[SeenValue]) -> bool:
    """Guess whether a column's numbers are Excel's serial numbers for dates.

    The evidence is the column's name, and that a quantity seldom stays within so narrow a range.
    """
    days = [math.floor(value.number) for value in values if value.number is not None]
    if len({*days}) < 5 or _QUANTITY_NAME.search(words) or math.gcd(*days) % 5 == 0:
        return False
    low, high = min(days), max(days)
    if low < _ANY_DAY[0] or high > _ANY_DAY[1]:
        return False
    if re.search(r"(^| )(dob|born|birth ?(day)?|geboren)$", words):
        return high > 10_000
    if _DATE_NAME.search(words) or _EVENT_NAME.search(words):
        return low > 25_000
    whole = all(value.number is None or value.number.is_integer() for value in values)
    on_weekdays = len({*days}) >= 2 * _LEAST_DAYS and all(day % 7 > 1 for day in days)
    recent = len({*days}) >= _LEAST_DAYS and _RECENT_DAY[0] <= low and high <= _RECENT_DAY[1]
    return on_weekdays or (recent and whole)
