"""Dates in SAS, Stata and SPSS files, which are numbers that only a display format sets apart."""

import re
from collections.abc import Sequence

import numpy as np

from blindsum_common.arrays import Floats

_DAY = 86_400
_SAS_DATETIME = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(E|B|IS)8601(D[NTXZ]|LX)"
    r"|NLDATM[A-Z]*|EURDFDT"
)
_SAS_DATE = (
    r"DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(E|B|IS)8601DA|WEEKDAT[EX]|WORDDAT[EX]"
    r"|MONYY|YYMON|JULIAN|NLDATE[A-Z]*|EURDF(DD|DE|MY|WDX|WKX)|MINGUO|NENGO"
    # These show only a part of the date, and the whole of it is stored.
    r"|YEAR|QTRR?|MONTH|MONNAME|WEEK[UVW]|DAY|JULDAY|DOWNAME|WEEKDAY"
)
# For each display format: the first day, the seconds in a unit, and the unit to write.
_SAS = [
    (rf"(?i)({_SAS_DATETIME})[0-9.]*", "1960-01-01", 1, "s"),
    (rf"(?i)({_SAS_DATE})[0-9.]*", "1960-01-01", _DAY, "D"),
]
_SPSS = [
    (r"(DATETIME|YMDHMS)[0-9.]*", "1582-10-14", 1, "s"),
    (r"([AEJS]?DATE|MOYR|QYR|WKYR)[0-9.]*", "1582-10-14", 1, "D"),
]
_STATA = [(r"%-?t[cC].*", "1960-01-01", 0.001, "s"), (r"%-?t?d.*", "1960-01-01", _DAY, "D")]
_CLOCKS: dict[str, Sequence[tuple[str, str, float, str]]] = {
    "sas7bdat": _SAS,
    "xpt": _SAS,
    "sav": _SPSS,
    "por": _SPSS,
    "dta": _STATA,
}
_STATA_PERIOD = re.compile(r"%-?t([wmqh]).*")
_PERIODS_A_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}
_FIRST, _END = np.datetime64("0001-01-01", "s"), np.datetime64("10000-01-01", "s")


def date_texts(numbers: Floats, kind: str, shown_as: str) -> list[str] | None:
    """Return a column's numbers as ISO dates, or None if its display format is not for dates.

    A week, month or quarter is its first day. A number that no date has is missing.
    """
    is_known = np.abs(numbers) < 1e15
    numbers = np.where(is_known, numbers, 0)
    if kind == "dta" and (period := _STATA_PERIOD.fullmatch(shown_as)):
        numbers, shown_as = _first_days(numbers, _PERIODS_A_YEAR[period[1]]), "%td"
    for pattern, first_day, seconds, unit in _CLOCKS[kind]:
        if re.fullmatch(pattern, shown_as):
            elapsed = np.clip(np.floor(numbers * seconds + 1e-4), -1e13, 1e13).astype(np.int64)
            moments = np.datetime64(first_day, "s") + elapsed.astype("timedelta64[s]")
            is_known &= (moments >= _FIRST) & (moments < _END)
            texts = np.where(is_known, moments.astype(f"datetime64[{unit}]").astype(str), "")
            return [text.replace("T", " ") for text in texts.tolist()]
    return None


def _first_days(periods: Floats, in_a_year: int) -> Floats:
    """Return the day on which each period starts. Both are counted from the start of 1960."""
    years, within = np.divmod(np.clip(np.floor(periods), -1e7, 1e7).astype(np.int64), in_a_year)
    months, days = (0, 7 * within) if in_a_year == 52 else (within * (12 // in_a_year), 0)
    starts = np.datetime64("1960-01") + (12 * years + months).astype("timedelta64[M]")
    first: Floats = (starts - np.datetime64("1960-01-01")).astype(np.float64) + days
    return first
