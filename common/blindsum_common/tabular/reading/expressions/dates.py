"""Dates as people write them, each read from its own text and its column's settled spelling.

A date is held as its number of days since 1970. A time of day is left out.
"""

import re
from datetime import date
from typing import Literal, NamedTuple

from blindsum_common.tabular.reading.form import DateSpelling

_EPOCH = date(1970, 1, 1).toordinal()
_MAX_LENGTH = 60
_MONTH_NAMES = (
    "jan january januar jän jänner janv janvier ene enero gen gennaio januari",
    "feb february februar févr février febrero febbraio februari",
    "mar march mär märz mrz mars marzo mrt maart",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio mei",
    "jun june juni juin junio giu giugno",
    "jul july juli juil juillet julio lug luglio",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre",
    "oct october okt oktober octobre octubre ott ottobre",
    "nov november novembre noviembre",
    "dec december dez dezember déc décembre dic diciembre dicembre",
)
_MONTHS = {name: at for at, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_TIME = r"(?:(?:[t:]|,? )[0-9]{1,2}:[0-9]{2}.{0,30})?"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>[^\W\d_]{3,10})"
_YEAR = r"(?P<year>[0-9]{4}|[0-9]{2})"
_GAP = r"[-/., ]{0,2}"
_NUMERIC = re.compile(
    rf"([0-9]{{4}}|[0-9]{{1,2}})([-/.]) ?([0-9]{{1,2}})\2 ?([0-9]{{4}}|[0-9]{{1,2}}){_TIME}"
)
_COMPACT = re.compile(r"((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])(?:\.0)?")
_NAMED = (
    re.compile(f"{_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}{_TIME}"),
    re.compile(f"{_MONTH}{_GAP}{_DAY}[-/., ]{{1,2}}{_YEAR}{_TIME}"),
    re.compile(f"(?P<year>[0-9]{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}{_TIME}"),
)


class WrittenDate(NamedTuple):
    """The three parts of a text that is shaped like a date."""

    # Year, month and day. For the style "numbers" they are in the order of the text.
    parts: tuple[str, str, str]
    style: Literal["iso", "month names", "numbers"]

    def day(self, spelling: DateSpelling, last_year: int) -> int | None:
        """The days since 1970, or None. A year of two digits is the latest up to `last_year`."""
        year, month, day = self.parts
        if self.style == "numbers":
            first, second, third = self.parts
            if spelling == "day-first":
                year, month, day = third, second, first
            elif spelling == "month-first":
                year, month, day = third, first, second
            elif spelling != "year-first":
                return None
        if len(year) not in (2, 4):
            return None
        whole = int(year) if len(year) == 4 else last_year - (last_year - int(year)) % 100
        try:
            return date(whole, int(month), int(day)).toordinal() - _EPOCH
        except ValueError:
            return None


def written_date(text: str) -> WrittenDate | None:
    """Split a text in lower case into a date's parts, or return None if it has another shape."""
    if len(text) > _MAX_LENGTH:
        return None
    if found := _NUMERIC.fullmatch(text):
        parts = found[1], found[3], found[4]
        return WrittenDate(parts, "iso" if len(found[1]) == 4 else "numbers")
    if found := _COMPACT.fullmatch(text):
        return WrittenDate((found[1], found[2], found[3]), "iso")
    for pattern in _NAMED:
        if (found := pattern.fullmatch(text)) and (month := _MONTHS.get(found["month"])):
            return WrittenDate((found["year"], str(month), found["day"]), "month names")
    return None


def iso_day(text: str) -> int | None:
    """The days since 1970 of a date that is written like 2020-01-31, or None."""
    found = written_date(text) if re.fullmatch(r"\d{4}-\d\d-\d\d", text) else None
    return found.day("iso", 0) if found else None
