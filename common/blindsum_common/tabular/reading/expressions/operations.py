"""What each step does, to all rows at once. No value can make one fail."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.tabular.reading.expressions.steps import ORDERINGS, Constant, Step
from blindsum_common.tabular.reading.expressions.values import (
    EXACT,
    TEXT,
    WIDTH,
    Lookup,
    Values,
)

_NUMERIC: dict[str, Callable[..., Floats]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": lambda a, b: a - np.trunc(a / b) * b,  # np.fmod is slower for a larger quotient.
    "power": lambda a, b: np.power(a, b) + 0 * (a + b),  # For NumPy, NaN to the power 0 is 1.
    "neg": np.negative,
    "abs": np.abs,
    "ln": np.log,
    "log10": np.log10,
    "log2": np.log2,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "least": np.fmin,
    "greatest": np.fmax,
    "date": np.positive,
}
_ORDER = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_DAYS = {"day": 1, "week": 7}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896  # Of the years 1 to 9999.
_MOST_DIGITS = 18


@np.errstate(all="ignore")
def evaluate(steps: Sequence[Step], column: Callable[[str], Values]) -> Values:
    """Run an expression's steps. `column` gives a column's values by its name."""
    stack: list[tuple[Values, bool]] = []
    for step in steps:
        taken = [stack.pop() for _ in range(step.takes)][::-1]
        operands = [values for values, _ in taken]
        if step.operation == "column":
            result = column(step.word)
        elif step.operation in ORDERINGS:
            result = _order(step.operation, *operands, by_text=any(word for _, word in taken))
        else:
            result = _apply(step, operands)
        is_word = step.operation == "constant" and bool(result.known & np.isnan(result.number))
        stack.append((result, is_word))
    return stack[0][0]


def _apply(step: Step, operands: list[Values]) -> Values:
    if function := _NUMERIC.get(step.operation):
        return Values.of_numbers(function(*(it.number for it in operands)))
    match step.operation, operands, step.constants:
        case "constant", [], [constant]:
            return Values.of_constant(constant)
        case "round", [x], [int(digits)]:
            scaled = x.number * 10.0**digits
            return Values.of_numbers(np.trunc(scaled + np.copysign(0.5, scaled)) / 10.0**digits)
        case "and", [a, b], _:
            true = a.is_true & b.is_true
            return Values.of_truths(true, true | a.is_false | b.is_false)
        case "or", [a, b], _:
            true = a.is_true | b.is_true
            return Values.of_truths(true, true | (a.is_false & b.is_false))
        case "not", [a], _:
            return Values.of_truths(a.is_false, ~np.isnan(a.number))
        case "is null", [a], _:
            return Values.of_numbers((~a.known).astype(float))
        case "is", [a], [truth]:
            return Values.of_numbers((a.is_true if truth else a.is_false).astype(float))
        case "=", [a, b], _:
            return _equal(a, b)
        case "in", [a], constants:
            return _among(a, constants)
        case "if", [otherwise, condition, then], _:
            return then.where(condition.is_true, otherwise)
        case "coalesce", [a, b], _:
            return a.where(a.known, b)
        case "like", [a], [str(pattern)]:
            return _like(a, pattern)
        case "substr", [a], [int(first), int(count)]:
            return _substring(a, first, count)
    return Values.of_numbers(_calendar(step, [it.number for it in operands]))


def _order(sign: str, a: Values, b: Values, *, by_text: bool) -> Values:
    """Compare as texts if one side is a fixed text such as 'I60', and else as numbers."""
    if by_text:
        known = a.known & b.known & ~a.is_computed & ~b.is_computed
        return Values.of_truths(_ORDER[sign](a.texts, b.texts), known)
    return Values.of_truths(_ORDER[sign](a.number, b.number), ~np.isnan(a.number + b.number))


def _equal(a: Values, b: Values) -> Values:
    as_numbers = Values.of_truths(a.number == b.number, ~np.isnan(a.number + b.number))
    as_texts = Values.of_truths((a.code == b.code) | (a.texts == b.texts), a.known & b.known)
    return as_numbers.where(a.is_computed | b.is_computed, as_texts)


_lookup = functools.lru_cache(maxsize=1024)(Lookup)


def _among(a: Values, constants: tuple[Constant, ...]) -> Values:
    lookup = _lookup(constants)
    found = lookup.find(a) >= 0
    comparable = ~np.isnan(a.number) if lookup.only_numbers else a.known
    return Values.of_truths(found, found | (comparable & (None not in constants)))


def _characters(a: Values) -> Array:
    """Each text's code points as a row, padded with zeros."""
    return np.ascontiguousarray(a.texts).view(np.uint32).reshape(-1, WIDTH)


def _like(a: Values, pattern: str) -> Values:
    characters, prefix = _characters(a), pattern.removesuffix("%")
    matches = np.ones(len(characters), bool)
    for place, wanted in enumerate(prefix if pattern.endswith("%") else prefix + "\0"):
        matches &= (
            characters[:, place] != 0 if wanted == "_" else characters[:, place] == ord(wanted)
        )
    return Values.of_truths(matches, a.known & ~a.is_computed)


def _substring(a: Values, first: int, count: int) -> Values:
    known = a.known & ~a.is_computed
    characters = np.zeros((len(known), WIDTH), np.uint32)
    characters[:, :count] = _characters(a)[:, first - 1 : first - 1 + count] * known[:, None]
    number = _plain_numbers(characters[:, :count])
    code = np.where(number < EXACT, number, np.nan)
    return Values(known, number, code, np.strings.strip(characters.view(TEXT)[:, 0]).astype(TEXT))


def _plain_numbers(characters: Array) -> Floats:
    """The numbers that are written with only digits and at most one point, and NaN for the rest."""
    whole, digits, decimals, points, others = np.zeros((5, len(characters)))
    for character in characters.T:
        is_digit, is_point = (
            (character >= ord("0")) & (character <= ord("9")),
            character == ord("."),
        )
        whole = np.where(is_digit, 10 * whole + character - ord("0"), whole)
        digits += is_digit
        decimals += is_digit & (points > 0)
        points += is_point
        others += ~is_digit & ~is_point & (character != 0)
    valid = (digits > 0) & (digits <= _MOST_DIGITS) & (points <= 1) & (others == 0)
    return np.where(valid, whole / 10**decimals, np.nan)


def _calendar(step: Step, dates: list[Floats]) -> Floats:
    """Run a step on dates. A row that has none is given 1970, and gets NaN at the end."""
    valid = [(date >= _FIRST_DAY) & (date <= _LAST_DAY) for date in dates]
    days = [
        np.floor(np.where(ok, it, 0)).astype(np.int64) for ok, it in zip(valid, dates, strict=True)
    ]
    match step.operation, step.constants:
        case "part", [str(part)]:
            result = _part(part, days[0])
        case "boundaries", [str(unit)]:
            result = _period(unit, days[1]) - _period(unit, days[0])
        case "elapsed", [str(unit)]:
            result = _elapsed(unit, days[0], days[1])
        case "shift", [str(unit), int(count)]:
            result = _shifted(unit, days[0], count)
        case _:
            raise TypeError(f"there is no operation {step.operation!r}")
    return np.where(valid[0] & valid[-1], result, np.nan)


def _month(days: Indices) -> Indices:
    """The months since January 1970."""
    return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def _first_day(months: Indices) -> Indices:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def _period(unit: str, days: Indices) -> Indices:
    """The number of the day, week, month, quarter or year. A week starts on Monday."""
    if unit in _MONTHS:
        return _month(days) // _MONTHS[unit]
    return (days + 3) // _DAYS[unit]


def _part(part: str, days: Indices) -> Indices:
    months, since_monday = _month(days), (days + 3) % 7
    match part:
        case "year":
            return months // 12 + 1970
        case "quarter" | "month":
            return months % 12 // _MONTHS[part] + 1
        case "week":  # By ISO 8601, a week belongs to the year of its Thursday.
            return (_part("doy", days - since_monday + 3) - 1) // 7 + 1
        case "dow":
            return (since_monday + 1) % 7
        case "isodow":
            return since_monday + 1
        case "doy":
            return days - _first_day(months - months % 12) + 1
    return days - _first_day(months) + 1


def _elapsed(unit: str, start: Indices, end: Indices) -> Indices:
    """The whole units from one day to another, as in a person's age."""
    early, late = np.minimum(start, end), np.maximum(start, end)
    if unit in _DAYS:
        whole = (late - early) // _DAYS[unit]
    else:
        unfinished = _part("day", late) < _part("day", early)
        whole = (_month(late) - _month(early) - unfinished) // _MONTHS[unit]
    signed: Indices = np.where(end < start, -whole, whole)
    return signed


def _shifted(unit: str, days: Indices, count: int) -> Indices:
    """The day so many units later. A month after 31 January is the last of February."""
    if unit in _DAYS:
        return days + count * _DAYS[unit]
    months = _month(days) + count * _MONTHS[unit]
    same_day = _first_day(months) + _part("day", days) - 1
    shifted: Indices = np.minimum(same_day, _first_day(months + 1) - 1)
    return shifted
