"""The calendar as arithmetic, since ONNX has no dates. A date is its days since 1970."""

import math

import numpy as np

from blindsum.models.onnx_export.graph import Tensor
from blindsum_common.tabular.reading.expressions.steps import Step

ISO_LENGTH = len("2020-01-31")
_DAYS = {"day": 1, "week": 7}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896  # Of the years 1 to 9999.
# Years are counted from 1 March, so that a leap day is the last of its year.
_DAYS_TO_1970, _MONTHS_TO_1970 = 719_468, 1970 * 12 - 2


def iso_days(characters: Tensor) -> Tensor:
    """The days of texts that start like 2020-01-31. A date that does not exist is NaN."""

    def digits(start: int, count: int) -> Tensor:
        chosen = characters.apply("Gather", np.arange(start, start + count), axis=1)
        return ((chosen - ord("0")) * 10.0 ** np.arange(count)[::-1]).row_sums()

    year, month, day = digits(0, 4), digits(5, 2), digits(8, 2)
    months = (year - 1970) * 12 + month - 1
    days = _first_day(months) + day - 1
    exists = (year > 0) & (month > 0) & (month <= 12) & (day > 0) & (days < _first_day(months + 1))
    return exists.choose(days, math.nan)


def calendar(step: Step, dates: list[Tensor]) -> Tensor:
    """Compute a step on dates."""
    days = [((it >= _FIRST_DAY) & (it <= _LAST_DAY)).choose(it // 1, math.nan) for it in dates]
    match step.operation, step.constants:
        case "part", [str(part)]:
            return _part(part, days[0])
        case "boundaries", [str(unit)]:
            return _period(unit, days[1]) - _period(unit, days[0])
        case "elapsed", [str(unit)]:
            return _elapsed(unit, days[0], days[1])
        case "shift", [str(unit), int(count)]:
            return _shifted(unit, days[0], count)
    raise TypeError(f"there is no operation {step.operation!r}")


def _year_start(year: Tensor) -> Tensor:
    return year * 365 + year // 4 - year // 100 + year // 400 - _DAYS_TO_1970


def _first_day(months: Tensor) -> Tensor:
    months += _MONTHS_TO_1970
    return _year_start(months // 12) + (months % 12 * 153 + 2) // 5


def _month(days: Tensor) -> Tensor:
    """The months since January 1970. A guess from a month's mean length is off by at most one."""
    guess = days // (146_097 / 4800)
    return (
        guess + (days >= _first_day(guess + 1)).as_number() - (days < _first_day(guess)).as_number()
    )


def _period(unit: str, days: Tensor) -> Tensor:
    return _month(days) // _MONTHS[unit] if unit in _MONTHS else (days + 3) // _DAYS[unit]


def _part(part: str, days: Tensor) -> Tensor:
    months, since_monday = _month(days), (days + 3) % 7
    match part:
        case "year":
            return months // 12 + 1970
        case "quarter" | "month":
            return months % 12 // _MONTHS[part] + 1
        case "week":
            return (_part("doy", days - since_monday + 3) - 1) // 7 + 1
        case "dow":
            return (since_monday + 1) % 7
        case "isodow":
            return since_monday + 1
        case "doy":
            return days - _first_day(months - months % 12) + 1
    return days - _first_day(months) + 1


def _elapsed(unit: str, start: Tensor, end: Tensor) -> Tensor:
    backwards = end < start
    early, late = backwards.choose(end, start), backwards.choose(start, end)
    if unit in _DAYS:
        whole = (late - early) // _DAYS[unit]
    else:
        unfinished = (_part("day", late) < _part("day", early)).as_number()
        whole = (_month(late) - _month(early) - unfinished) // _MONTHS[unit]
    return backwards.choose(-whole, whole)


def _shifted(unit: str, days: Tensor, count: int) -> Tensor:
    if unit in _DAYS:
        return days + count * _DAYS[unit]
    months = _month(days) + count * _MONTHS[unit]
    same_day, last_day = _first_day(months) + _part("day", days) - 1, _first_day(months + 1) - 1
    return (same_day < last_day).choose(same_day, last_day)
