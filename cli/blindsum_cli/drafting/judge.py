"""Deciding from a sample what a column is: a number, some categories, or of no use."""

import re
from collections.abc import Mapping, Sequence

from blindsum.errors import InputError
from blindsum.job.table import MAX_CLASSES, match_key
from blindsum_cli.drafting.bounds import missing_codes, round_bounds
from blindsum_cli.drafting.entries import Code, Described, LeftOut, tidy
from blindsum_cli.drafting.tally import Seen, Summary
from blindsum_client.datasets.identifiers import (
    COUNT_NAME,
    DATE,
    ID_NAME,
    PERSONAL_NAME,
    is_running_number,
    name_words,
)
from blindsum_client.tables.header import quoted

MAX_CATEGORIES_A_COLUMN = 50
_MAX_CODES = 12

_CODE_NAME = re.compile(r"(^| )(code|cd|type|category|zip|zipcode|postcode)$")
# Dates only if the column's name says so: Jan-95, 20240131, or Excel's day 45322.
_NAMED_DATE = re.compile(r"\S{1,9}[-/. ]\d{2,4}|(19|20)\d{6}|[2-5]\d{4}")
_LETTERED_CODE = re.compile(r"[A-Za-z]\d[\d.]*")


def rare_below(units: int) -> int:
    """A category needs this many rows, or people, to be published and worth a weight."""
    return max(3 if units < 100 else 5, units // 500)


def judge_feature(column: Summary, units: int, *, chosen: bool) -> Described | LeftOut:
    """`chosen` columns were asked for by name, and are not dismissed for looking like IDs."""
    name, values = column.name, column.values
    if not values:
        return LeftOut(name, "empty")
    if not chosen and _is_identifier(column):
        return LeftOut(name, "ID-like")
    words = name_words(name)
    if _is_dated(words, values):
        return LeftOut(name, "dates or times; derive a number, such as an age")
    if _is_numeric(values) and not _is_coded(words, values):
        return _number(column, units) or LeftOut(name, "constant")

    least = rare_below(units)
    common = [value for value in values if value.units >= least][:MAX_CATEGORIES_A_COLUMN]
    if _share(common, values) < 0.5:
        if _is_numeric(values) and _rows(values) >= least and not _is_label(words):
            return _number(column, units) or LeftOut(name, "constant")
        if _rows(values) < 2 * least:
            return LeftOut(name, "nearly empty")
        if _share([v for v in values if " " in str(v.code)], values) > 0.5:
            return LeftOut(name, "free text")
        return LeftOut(name, "ID-like or free text, with few repeated values")
    # A lone category still tells something if enough rows lack it.
    if len(common) == 1 and column.missing + _rows(values) - _rows(common) < least:
        return LeftOut(name, "constant" if len(values) == 1 else "nearly constant")
    notes = ["taken as codes"] * (len(common) > 2 and _is_numeric(common))
    notes += ["rare values left out"] * (len(common) < len(values))
    return Described(name, categories=_in_order(common), note="; ".join(notes))


def judge_target(column: Summary, units: int) -> Described:
    name, values = column.name, column.values
    numeric = _is_numeric(values) and not _is_coded(name_words(name), values)
    if numeric and (number := _number(column, units)):
        return number
    # A rare outcome is often the point of a study, so the bar does not rise with the sample.
    least = min(rare_below(units), 5) if len(values) > 2 else 1
    common = [value for value in values if value.units >= least]
    if len(values) < 2:
        raise InputError(
            f"The target {quoted(name)} has {'only one value' if values else 'no values'} in this "
            "sample. Use a sample with every outcome, or a data dictionary with --dictionary."
        )
    if not 2 <= len(common) <= MAX_CLASSES or _share(common, values) < 0.5:
        raise InputError(
            f"The target {quoted(name)} is neither a number nor a few classes that each occur in "
            f"{least} rows or more. Check --target, or use a larger sample."
        )
    note = "rare values are left out, and rows that have them are not trained on"
    return Described(name, categories=_in_order(common), note=note * (len(common) < len(values)))


def _number(column: Summary, units: int) -> Described | None:
    counts = {v.number: v.rows for v in column.values if v.number is not None}
    codes = missing_codes(counts)
    counts = {number: rows for number, rows in counts.items() if number not in codes}
    if max(counts) - min(counts) < 1e-25:
        return None
    bounds, cut = round_bounds(counts)
    words = [v for v in column.values if v.number is None and v.units >= rare_below(units)]
    notes = ["a long tail is clipped"] * cut + ["check that these codes mean missing"] * bool(codes)
    if _zero_stands_apart(counts):
        notes.append("if 0 means missing, add missing = [0]")
    missing = [*map(tidy, codes), *_in_order(words)]
    return Described(column.name, bounds, missing=missing, note="; ".join(notes))


def _zero_stands_apart(counts: Mapping[float, int]) -> bool:
    rest = counts.keys() - {0}
    return 0 in counts and len(rest) > _MAX_CODES and min(rest) > (max(rest) - min(rest)) / 10


def _is_dated(words: str, values: Sequence[Seen]) -> bool:
    named = re.search(r"date$|^date ", words) is not None
    dates = [
        value
        for value in values
        if DATE.fullmatch(text := str(value.code)) or (named and _NAMED_DATE.fullmatch(text))
    ]
    return _share(dates, values) > 0.5


def _is_numeric(values: Sequence[Seen]) -> bool:
    words = [v for v in values if v.number is None and match_key(v.code) != "none"]
    numbers = [v for v in values if v.number is not None]
    if not numbers or sum(bool(_LETTERED_CODE.fullmatch(str(v.code))) for v in words) >= 3:
        return False
    few_words = len(words) <= 3 and len(numbers) > _MAX_CODES
    return few_words or _share(numbers, [*numbers, *words]) >= 0.9


def _is_coded(words: str, values: Sequence[Seen]) -> bool:
    """Whether a column's numbers are labels rather than quantities."""
    numbers = [v.number for v in values if v.number is not None]
    if len(numbers) <= 2:
        return True
    if not all(number.is_integer() for number in numbers) or COUNT_NAME.search(words):
        return False
    if _is_label(words):
        return True
    few = len(numbers) <= min(_MAX_CODES, _rows(values) / 5)
    ordinary = set(numbers) - set(missing_codes(dict.fromkeys(numbers, 1)))
    return few and (len(numbers) <= 5 or max(map(abs, ordinary)) <= 20)


def _is_label(words: str) -> bool:
    return bool(ID_NAME.search(words) or _CODE_NAME.search(words))


def _is_identifier(column: Summary) -> bool:
    values, words = column.values, name_words(column.name)
    numbers = [v.number for v in values if v.number is not None]
    if not all(number.is_integer() for number in numbers) and _is_numeric(values):
        return False
    rows = _rows(values)
    if PERSONAL_NAME.search(words) and len(values) > 2:
        return True
    if ID_NAME.search(words) and not COUNT_NAME.search(words):
        return len(values) > min(MAX_CATEGORIES_A_COLUMN, max(2, rows / 5))
    return is_running_number(numbers, rows)


def _rows(values: Sequence[Seen]) -> int:
    return sum(value.rows for value in values)


def _share(part: Sequence[Seen], whole: Sequence[Seen]) -> float:
    return _rows(part) / _rows(whole)


def _in_order(values: Sequence[Seen]) -> list[Code]:
    """Numbers, then text. The order says nothing of how common each is."""
    ordered = sorted(values, key=lambda v: (v.number is None, v.number or 0, match_key(v.code)))
    return [value.code for value in ordered]
