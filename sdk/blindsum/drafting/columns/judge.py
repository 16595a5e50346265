"""Deciding from a sample what a column is: a number, some categories, or of no use."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from blindsum.drafting.columns.bounds import is_heavy_tailed, round_bounds
from blindsum.drafting.columns.classes import positive_last
from blindsum.drafting.columns.dates import are_day_numbers, is_dated
from blindsum.drafting.columns.prefixes import are_codes, common_prefixes
from blindsum.drafting.columns.sentinels import means_no_answer, missing_codes, non_answers
from blindsum.drafting.columns.value_counts import ColumnProfile, SeenValue, rows_of, share
from blindsum.drafting.entries import Code, ColumnDescription, ExcludedColumn, tidy
from blindsum_client.datasets.identifiers import (
    COUNT_NAME,
    ID_NAME,
    PERSONAL_NAME,
    is_running_number,
    looks_like_repeating_persons,
    name_words,
    reason_to_keep_back,
)
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tasks.table import MAX_CLASSES

MAX_CATEGORIES_A_COLUMN = 50
RARE_LEFT_OUT = "rare values left out"
_MAX_CODES = 12
_OLDEST = 125
# A job allows at least this share of unknown targets without being told.
_ALWAYS_ALLOWED = 0.005
_DATES = "dates or times; derive a number, such as an age"
_GUESSED = "check that these codes mean missing"
_BY_PREFIX = "rarer codes are grouped by how they begin"

_CODE_NAME = re.compile(r"(^| )(code|cd|type|category|zip|zipcode|postcode)$")
_LETTERED_CODE = re.compile(r"[A-Za-z]\d[\d.]*")


def rare_below(units: int) -> int:
    """Return how many rows, or people, a category needs to be published and worth a weight."""
    return max(3 if units < 100 else 5, units // 500)


def judge_feature(
    column: ColumnProfile, units: int, *, chosen: bool, keep_tails: bool = False
) -> ColumnDescription | ExcludedColumn:
    """Describe a column as a feature, or say why it is left out.

    `units` counts the sample's people, or else its rows. A `chosen` column was asked for by name,
    and is not dismissed for looking like IDs. With `keep_tails`, bounds hold all of its values.
    """
    name, words = column.name, name_words(column.name)
    if not column.values:
        return ExcludedColumn(name, "empty")
    if not chosen and _is_identifier(column):
        return ExcludedColumn(name, "ID-like")
    if is_dated(words, column.values):
        return ExcludedColumn(name, _DATES)
    answers, codes = _without_codes(column)
    if not chosen and _is_numeric(answers.values) and are_day_numbers(words, answers.values):
        return ExcludedColumn(name, f"Excel's numbers for {_DATES}")
    entry = _feature(answers, units, codes, keep_tails)
    if isinstance(entry, ColumnDescription) and not chosen:
        # A site would refuse a job that used such a column.
        why = reason_to_keep_back(name, column.texts, is_first=False)
        return ExcludedColumn(name, "ID-like" if why == "IDs" else why) if why else entry
    return entry


def _feature(
    column: ColumnProfile, units: int, codes: list[Code], keep_tails: bool
) -> ColumnDescription | ExcludedColumn:
    name, values, words = column.name, column.values, name_words(column.name)
    constant = ExcludedColumn(name, "constant")
    if _is_numeric(values) and not _is_coded(words, values):
        return _number(column, units, codes, keep_tails=keep_tails) or constant

    least = rare_below(units)
    common = [value for value in values if value.units >= least][:MAX_CATEGORIES_A_COLUMN]
    prefixes = []
    # Numbers are grouped by their first digits only under a name that says that they are codes.
    may_group = _is_label(words) or not _is_numeric(values)
    if may_group and len(values) > MAX_CATEGORIES_A_COLUMN and are_codes(values, units):
        listed = {*_codes(common)}
        rest = [value for value in values if value.code not in listed]
        prefixes = common_prefixes(rest, least, rows_of(values))
    if len(prefixes) > 1:
        note = f"{_BY_PREFIX}; {_GUESSED}" if codes else _BY_PREFIX
        categories = [*_codes(_in_order(common)), *prefixes]
        return ColumnDescription(name, None, categories, codes, note, wildcards=True)
    if share(common, values) < 0.5:
        if _is_numeric(values) and rows_of(values) >= least and not _is_label(words):
            return _number(column, units, codes, keep_tails=keep_tails) or constant
        if rows_of(values) < 2 * least:
            return ExcludedColumn(name, "nearly empty")
        if share([v for v in values if " " in str(v.code)], values) > 0.5:
            return ExcludedColumn(name, "free text")
        return ExcludedColumn(name, "ID-like or free text, with few repeated values")
    # A lone category still tells something if enough rows lack it.
    if len(common) == 1 and column.missing + rows_of(values) - rows_of(common) < least:
        return ExcludedColumn(name, "constant" if len(values) == 1 else "nearly constant")
    notes = []
    if len(common) > 2 and _is_numeric(common):
        notes.append("taken as codes")
    if len(common) < len(values):
        notes.append(RARE_LEFT_OUT)
    if codes:
        notes.append(_GUESSED)
    return ColumnDescription(name, None, _codes(_in_order(common)), codes, "; ".join(notes))


def judge_quantity(column: ColumnProfile, units: int) -> ColumnDescription | ExcludedColumn:
    """Describe a column that is said to be a time or an amount, however few its values are."""
    name, words = column.name, name_words(column.name)
    if column.values and is_dated(words, column.values):
        return ExcludedColumn(name, "dates")
    answers, codes = _without_codes(column)
    if not _is_numeric(answers.values):
        return ExcludedColumn(name, "no numbers" if column.values else "empty")
    if are_day_numbers(words, answers.values):
        return ExcludedColumn(name, "Excel's numbers for dates")
    return _number(answers, units, codes, is_target=True) or ExcludedColumn(name, "constant")


def judge_target(column: ColumnProfile, units: int, role: str = "target") -> ColumnDescription:
    """Describe a column as a numeric target or as classes, or raise InputError if it is neither."""
    rows = column.missing + rows_of(column.values)
    column, words = _without_non_answers(column)
    column, codes = _without_codes(column)
    name, values = column.name, column.values
    missing = [*codes, *words]
    numeric = _is_numeric(values) and not _is_coded(name_words(name), values)
    if numeric and (number := _number(column, units, missing, is_target=True)):
        listed = {"none", *map(match_key, number.missing)}
        unknown = [v for v in values if v.number is None and match_key(v.code) not in listed]
        return dataclasses.replace(number, max_unknown=_max_unknown(rows_of(unknown) / rows))
    # A rare outcome is often the point of a study, so the threshold stays low in a large sample.
    least = min(rare_below(units), 5) if len(values) > 2 else 1
    common = _in_order([value for value in values if value.units >= least])
    if len(values) < 2:
        raise InputError(
            f"The {role} {quoted(name)} has {'only one value' if values else 'no values'} in this "
            "sample. Use a sample with every outcome, or a data dictionary with --dictionary."
        )
    if not 2 <= len(common) <= MAX_CLASSES or share(common, values) < 0.5:
        raise InputError(
            f"The {role} {quoted(name)} is neither a number nor a few classes that each occur in "
            f"{least} rows or more. Check --{role}, or use a larger sample."
        )
    classes = _codes(common)
    sizes = [value.rows for value in common]
    notes = []
    if len(common) < len(values):
        notes.append("Rare values are left out, and rows that have them are not used.")
    if missing:
        notes.append("Check that the codes under missing mean no answer.")
    if len(classes) == 2:
        classes, which = positive_last(classes, rows=sizes)
        notes.append(which)
    return ColumnDescription(
        name,
        categories=classes,
        missing=missing,
        note=" ".join(notes),
        rarest_share=min(float(f"{min(sizes) / sum(sizes):.1g}"), 0.5),
        max_unknown=_max_unknown((rows_of(values) - sum(sizes)) / rows, sizes, rows),
    )


def _max_unknown(left_out: float, sizes: Sequence[int] = (), rows: int = 1) -> float | None:
    """Return the `max_unknown` to draft, or None if the job's default is enough.

    It is twice the share of rows whose target the draft leaves out.
    """
    usual = 0.05 * min(sizes) / rows if len(sizes) == 2 else 0.02
    if 2 * left_out <= max(usual, _ALWAYS_ALLOWED):
        return None
    return min(float(f"{2 * left_out:.2g}"), 1.0)


def _without(column: ColumnProfile, gone: Sequence[SeenValue]) -> ColumnProfile:
    """Return the column with the values in `gone` counted as missing."""
    codes = {value.code for value in gone}
    values = [value for value in column.values if value.code not in codes]
    return ColumnProfile(column.name, values, column.missing + rows_of(gone))


def _without_codes(column: ColumnProfile) -> tuple[ColumnProfile, list[Code]]:
    """The column without the numbers that stand for no answer, and those numbers."""
    if not _is_numeric([v for v in column.values if v.number or not means_no_answer(v.code)]):
        return column, []
    is_count = COUNT_NAME.search(name_words(column.name)) is not None
    limits = {value.number for value in column.values if value.censored}
    codes = [n for n in missing_codes(_counts(column), is_count=is_count) if n not in limits]
    gone = [value for value in column.values if value.number in codes]
    return _without(column, gone), [*map(tidy, codes)]


def _without_non_answers(column: ColumnProfile) -> tuple[ColumnProfile, list[Code]]:
    """A target without values such as `unknown`, if two others remain, and those values."""
    codes = {*non_answers(_codes(column.values))}
    gone = [value for value in column.values if value.code in codes]
    if len(column.values) - len(gone) < 2:
        return column, []
    return _without(column, gone), _codes(_in_order(gone))


def _counts(column: ColumnProfile) -> dict[float, int]:
    counts: Counter[float] = Counter()
    for value in column.values:
        if value.number is not None:
            counts[value.number] += value.rows
    return dict(counts)


def _number(
    column: ColumnProfile,
    units: int,
    codes: list[Code],
    *,
    is_target: bool = False,
    keep_tails: bool = False,
) -> ColumnDescription | None:
    """Describe a numeric column by its bounds, or return None if it is constant.

    A target keeps its tails, since a model of the clipped target would predict too little. So
    does a heavy-tailed feature, which gets a logarithmic scale.
    """
    counts = to_cover = _counts(column)
    if not is_target and re.fullmatch(r"(.* )?age( years)?", name_words(column.name)):
        # Some exports hide an age over 89 as 300, which belongs at the top of the range.
        possible = {age: rows for age, rows in counts.items() if age <= _OLDEST}
        hidden = counts.keys() - possible
        if len(possible) > _MAX_CODES and hidden and min(hidden) > 1.5 * max(possible) > 120:
            to_cover = possible
    if max(to_cover) - min(to_cover) < 1e-25:
        return None
    is_log = not is_target and is_heavy_tailed(to_cover)
    low, high = round_bounds(to_cover, keep_tails=keep_tails or is_target or is_log)
    words = [v for v in column.values if v.number is None and v.units >= rare_below(units)]
    missing = [*codes, *_codes(_in_order(words))]
    notes = [_GUESSED] if missing else []
    if clipped := sum(rows for number, rows in counts.items() if not low <= number <= high):
        percent = float(f"{100 * clipped / sum(counts.values()):.1g}")
        notes.insert(0, f"a long tail is clipped: {percent:g}% of the values")
    limits = [v for v in column.values if v.censored and v.units >= rare_below(units)]
    notes += [f"{quoted(str(v.code))} is read as {v.number:g}" for v in limits[:2]]
    if _zero_stands_apart(counts):
        notes.append("if 0 means missing, add missing = [0]")
    elif min(counts) == -1 and len(counts) > _MAX_CODES and max(counts) > 1:
        notes.append("if -1 means missing, add missing = [-1]")
    entry = ColumnDescription(column.name, (low, high), missing=missing, note="; ".join(notes))
    return dataclasses.replace(entry, scale="log") if is_log else entry


def _zero_stands_apart(counts: Mapping[float, int]) -> bool:
    """Return whether 0 lies so far below the other values that it may mean missing."""
    rest = counts.keys() - {0}
    return 0 in counts and len(rest) > _MAX_CODES and min(rest) > (max(rest) - min(rest)) / 10


def _is_numeric(values: Sequence[SeenValue]) -> bool:
    words = [v for v in values if v.number is None and match_key(v.code) != "none"]
    numbers = [v for v in values if v.number is not None]
    if not numbers or sum(bool(_LETTERED_CODE.fullmatch(str(v.code))) for v in words) >= 3:
        return False
    few_words = len(words) <= 3 and len(numbers) > _MAX_CODES
    return few_words or share(numbers, [*numbers, *words]) >= 0.9


def _is_coded(words: str, values: Sequence[SeenValue]) -> bool:
    """Whether a column's numbers are labels rather than quantities."""
    numbers = [v.number for v in values if v.number is not None]
    if len(numbers) <= 2:
        return True
    if not all(number.is_integer() for number in numbers) or COUNT_NAME.search(words):
        return False
    if _is_label(words):
        return True
    few = len(numbers) <= min(_MAX_CODES, rows_of(values) / 5)
    return few and (len(numbers) <= 5 or max(map(abs, numbers)) <= 20)


def _is_label(words: str) -> bool:
    """Return whether a column's name suggests codes or IDs."""
    return bool(ID_NAME.search(words) or _CODE_NAME.search(words))


def _is_identifier(column: ColumnProfile) -> bool:
    values, words = column.values, name_words(column.name)
    numbers = [v.number for v in values if v.number is not None]
    if not all(number.is_integer() for number in numbers) and _is_numeric(values):
        return False
    rows = rows_of(values)
    if looks_like_repeating_persons(column.name, column.texts):
        return True
    if PERSONAL_NAME.search(words) and len(values) > 2:
        return True
    if ID_NAME.search(words) and not COUNT_NAME.search(words):
        return len(values) > min(MAX_CATEGORIES_A_COLUMN, max(2, rows / 5))
    return is_running_number(numbers, rows)


def _in_order(values: Sequence[SeenValue]) -> list[SeenValue]:
    """Sort numbers before text, so that the order reveals nothing of how common each value is."""
    return sorted(values, key=lambda v: (v.number is None, v.number or 0, match_key(v.code)))


def _codes(values: Sequence[SeenValue]) -> list[Code]:
    return [value.code for value in values]
