"""Telling the codes that stand for no answer, such as 9, 77, 999 and -1, from real values.

A number is such a code only if it looks like one and stands apart from the column's other values.
Every verdict is a guess, and the draft marks it as one.
"""

import re
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise

from blindsum.drafting.entries import Code, wording

# Such as 97, 99, 998, 99.9 and 9999.99.
_NINES = {float("9" * n + end) for n in range(1, 12) for end in ("7", "8", "9", "9.9", "9.99")}
# Such as 77, 888 and 996, which are real values more often than the nines are.
_OTHERS = {float(digit * n) for digit in "5678" for n in range(2, 12)}
_OTHERS |= {float("9" * n + end) for n in range(1, 12) for end in "56"} | {77.7, 88.8, 777.7, 888.8}
_NO_ANSWER = re.compile(
    r"unk(nown)?|refused|declined|(do ?n.?t|do not|not) (know|known|sure)|dk|unsure|no answer"
    r"|not (applicable|available|recorded|stated|reported|assessed|asked|done|specified|answered)"
    r"|prefer not to (say|answer)|missing( data| value)?|no data|n[./]?[dk]\.?|pending|unspecified"
    r"|lost to follow.?up|unbekannt|keine angabe|k\. ?a\.|weiss nicht|inconnue?|ne sait pas"
    r"|desconocid[oa]|no sabe|sconosciuto|onbekend|ignorado|不明"
)
_YES_AND_NO = ({"y", "n"}, {"yes", "no"}, {"0", "1"}, {"true", "false"}, {"j", "n"})
_FEW = 12


def means_no_answer(value: Code) -> bool:
    """Return whether a value's words mean no answer, as `Don't know / refused` does."""
    key = wording(value)
    parts = re.split(r" ?/ ?| or ", key)
    return bool(_NO_ANSWER.fullmatch(key)) or all(map(_NO_ANSWER.fullmatch, parts))


def non_answers(values: Sequence[Code]) -> list[Code]:
    """Return the values that mean no answer, by their words or by contrast with the others.

    Examples of the second kind are `U` beside yes and no, and 99 in a column of words.
    """
    rest = [value for value in values if not means_no_answer(value)]
    answers = [value for value in rest if wording(value) not in ("u", "none")]
    if {*map(wording, answers)} in _YES_AND_NO:
        rest = answers
    numbers = [value for value in rest if not isinstance(value, str)]
    if all(n in (-1, 77, 88) or abs(n) in _NINES or abs(n) == 9 for n in numbers):
        rest = [value for value in rest if isinstance(value, str)]
    answered = {*rest}
    return [value for value in values if value not in answered]


def missing_codes(counts: Mapping[float, int], *, is_count: bool = False) -> list[float]:
    """Return the numbers that seem to mean no answer, given how many rows have each number.

    A column that `is_count` can have a sparse tail of real values, so 7, 8 and 9 need more rows to
    be taken as codes there.
    """
    codes = _long_codes(counts)
    rest = {number: rows for number, rows in counts.items() if number not in codes}
    codes += _negative_codes(rest, has_others=any(code < 0 for code in codes))
    rest = {number: rows for number, rows in rest.items() if number not in codes}
    return sorted(codes + _digit_codes(rest, is_count))


def _long_codes(counts: Mapping[float, int]) -> list[float]:
    """Return the codes of two digits or more that lie beyond either end of the other values."""
    suspects = {n for n in counts if abs(n) in _NINES or abs(n) in _OTHERS}
    rest = sorted(counts.keys() - suspects)
    if len(rest) < 2:
        return []
    below = {-number: rows for number, rows in counts.items()}
    codes = _beyond(counts, rest, sorted(n for n in suspects if n > max(rest[-1], 0)))
    negative = sorted(-n for n in suspects if n < min(rest[0], 0))
    if rest[0] >= 0 and all(abs(n) in _NINES or below[n] > 1 for n in negative):
        return [*codes, *(-n for n in negative)]
    return [*codes, *(-n for n in _beyond(below, [-n for n in reversed(rest)], negative))]


def _beyond(counts: Mapping[float, int], rest: list[float], suspects: list[float]) -> list[float]:
    """Return the ascending `suspects` from the first that stands apart from `rest` onwards.

    Earlier suspects are taken as real values, and extend the range.
    """
    step = statistics.median(high - low for low, high in pairwise(rest))
    usual = statistics.mean(counts[number] for number in rest[-5:])
    low, high = rest[0], rest[-1]
    for at, number in enumerate(suspects):
        gap, width, rows = number - high, high - low, counts[number]
        if number in _NINES:
            apart = gap > width / 2 or (rows >= 3 * usual and gap > width / 20)
        else:
            nines = (n for n in suspects[at:] if n < 2 * number and abs(n) in _NINES)
            apart = gap > width / 2 if any(nines) else gap > width and (rows > 1 or usual >= 5)
        if apart and gap > 2 * step and number > 1.05 * high:
            return suspects[at:]
        high = number
    return []


def _negative_codes(counts: Mapping[float, int], *, has_others: bool) -> list[float]:
    """Return the codes from -1 to -9, unless they seem to be the lower end of a scale.

    `has_others` says that the column also has longer negative codes.
    """
    small = sorted((n for n in counts if -9 <= n < 0 and n.is_integer()), reverse=True)
    rest = sorted(counts.keys() - small)
    if len(rest) < 2 or not small:
        return []
    low, high, total = rest[0], rest[-1], sum(counts.values())
    if low < 0:
        return [n for n in small if n == -9 and low - n > (high - low) / 2 and counts[n] > 1]
    few = len(rest) <= _FEW
    if few and -small[-1] == high and counts[small[-1]] >= total / 10:
        return []  # A scale that is the same on both sides of zero.
    usual = all(number in (-1, -9) or counts[number] > 1 for number in small)
    least_gap = max((high - low) / (10 if usual else 2), 1)
    if low - small[0] > least_gap and not (few and -small[-1] == high):
        return small
    if high > 100 or not all(number.is_integer() for number in rest):
        if len(small) >= 7:
            return []
        return [n for n in small if n == -9 or counts[n] > 1 or small == [-1]]
    # The run is the negative values that continue the scale down from zero.
    reach = 0.0
    run = []
    for number in small:
        if reach - number <= (1 if few else 2):
            reach = number
            run.append(number)
    apart = [number for number in small if number not in run]
    end = counts[run[-1] if run else low]
    if run in ([], [-1]):
        codes = [n for n in apart if counts[n] > 1 or n <= (-7 if few else -9)]
    else:
        codes = [n for n in apart if counts[n] > max(end, 2) or (few and n == -9)]
    if codes != apart:
        return []  # Some are the thin end of a scale, so all may be.
    if run != [-1]:
        return codes
    # A scale's values thin out towards its end.
    neighbours = max(counts.get(0, 0), counts.get(1, 0))
    is_tail = not few and counts[-1] <= neighbours < total / 30
    is_level = few and low == 0 and counts[-1] >= total / (len(rest) + 1) / 2
    if codes or has_others or not (is_tail or is_level):
        return codes + run
    return []


def _digit_codes(counts: Mapping[float, int], is_count: bool) -> list[float]:
    """Return those of 7, 8 and 9 that seem to be codes above a short scale of answers."""
    rest = sorted(number for number in counts if number not in (7, 8, 9))
    if len(rest) < 2 or rest[-1] >= 7:
        return []
    if not all(number.is_integer() for number in rest):
        nine_stands_apart = counts.get(9, 0) >= 3 and rest[-1] < 6 and not counts.keys() & {7, 8}
        return [9.0] if nine_stands_apart else []
    high, total = rest[-1], sum(counts.values())
    while high + 1 in counts:
        high += 1
    if not (codes := sorted(number for number in counts if number > high)):
        return []
    rows = max(counts[code] for code in codes)
    if rest[-1] - rest[0] >= len(rest) and rows >= total / 20:
        return []  # Such as 1, 3, 5, 7 or doses that double.
    thins_out = counts[high] < max(total / 20, 8) and rows <= counts[high]
    if is_count:
        return codes if rows > max(counts[high], 2) else []
    far_above = codes[-1] - high >= 4 and rows > 1
    return codes if far_above or not thins_out else []
