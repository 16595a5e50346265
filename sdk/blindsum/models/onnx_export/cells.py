"""Reading a graph's inputs as `ColumnReader` reads a table's cells."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blindsum.models.onnx_export import patterns
from blindsum.models.onnx_export.graph import Tensor
from blindsum_common.settings.columns import Column, match_key, prefix_key
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.column import ColumnReader
from blindsum_common.tabular.reading.numerals import read_number

# RE2 limits the size of a pattern.
_ALTERNATIVES_AT_ONCE = 255
# Stands for any character that is not printable ASCII, and that no constant has.
OTHER_CHARACTER = 0x110000


@dataclass(frozen=True, eq=False)
class Categories:
    """What was found in a column of texts."""

    index: Tensor  # Of the category, or NaN.
    is_missing: Tensor  # A marker or a `missing` code, as opposed to an unknown text.
    is_unreadable: Tensor


def usable_numbers(numbers: Tensor, column: Column) -> Tensor:
    """Make NaN of infinities and of the column's `missing` codes."""
    size = abs(numbers)
    numbers = ((size >= 5e-79) & (size < 5.5e-79)).choose(0, numbers)  # SAS's zero.
    codes = filter(None, (read_number(cell_key(code)) for code in column.missing))
    is_code = numbers.graph.any_of(numbers.equals(it.value) for it in codes if not it.censored)
    return (is_code | size.equals(math.inf)).choose(math.nan, numbers)


def written_numbers(texts: Tensor) -> Tensor:
    """The numbers that are plainly written, with 1 and 0 for true and false. Others are NaN."""
    is_plain = texts.matches(patterns.CASTABLE)
    numbers = is_plain.choose(is_plain.choose(texts, "0").as_number(), math.nan)
    for word, number in ("true", 1), ("false", 0):
        numbers = texts.matches(patterns.padded(word)).choose(number, numbers)
    return numbers


def categories(texts: Tensor, column: Column) -> Categories:
    """Find each text among a column's categories, `missing` codes and prefixes.

    The patterns only say which listed value a text spells. `ColumnReader` says what that means.
    """
    reader, graph = ColumnReader(column, "."), texts.graph
    values = [*column.missing, *(it for group in column.groups.values() for it in group)]
    values += [*map(cell_key, values)]
    keys = [*map(match_key, values)]
    has_numbers = any(patterns.NUMERIC_KEY.fullmatch(it) or it in ("true", "false") for it in keys)
    # A value that is written in two ways, as Straße and strasse, is matched in both.
    spellings: dict[str, set[str]] = defaultdict(set)
    for value in map(str, [*values, *sorted(MISSING_MARKERS), *_truths(keys)]):
        key = match_key(value)
        is_number = patterns.NUMERIC_KEY.fullmatch(key)
        spellings[key] |= {patterns.numeral(key) if is_number else patterns.words(key)}
        if not (is_number and patterns.NUMERIC_KEY.fullmatch(value)):
            spellings[key] |= {patterns.words(value)}
    found = _which(texts, ["|".join(sorted(it)) for it in spellings.values()])
    index = found.entry_of(np.append(reader.read([*spellings])[0], np.nan))
    is_missing = found.entry_of(np.array([*map(reader.is_missing, spellings), False]))
    is_listed = found >= 0
    if column.prefixes:
        index = is_listed.choose(index, _by_prefix(texts, column))
    doubts = [texts.matches(patterns.unusual())]
    if has_numbers:
        plainly = patterns.SHORT_NUMERAL if column.groups else patterns.CASTABLE
        doubts.append(texts.matches(patterns.FORMATTED) & ~texts.matches(plainly))
    if not column.groups:
        numbers = written_numbers(texts)
        is_missing |= ~numbers.is_nan() & usable_numbers(numbers, column).is_nan()
    return Categories(index, is_missing, graph.any_of(doubts) & ~is_listed)


def characters(texts: Tensor, width: int, alphabet: set[str]) -> Tensor:
    """The first code points of each text, trimmed and in lower case, [rows, width].

    Zeros follow a text's end. Beyond printable ASCII, only the characters of `alphabet` are told
    apart. Each bit of each character's place in the alphabet takes one pattern.
    """
    letters = sorted({chr(code).lower() for code in range(33, 127)} | alphabet - {" "})
    bits = (len(letters) + 2).bit_length()
    # Place 0 is the end, 1 is a space, and the last, with all its bits set, is any other character.
    table = np.full(2**bits, float(OTHER_CHARACTER))
    table[: len(letters) + 2] = [0, ord(" "), *map(ord, letters)]
    classes = []
    for bit in range(bits):
        unset = (it for place, it in enumerate(letters, 2) if not place >> bit & 1)
        classes.append(f"[^{patterns.SPACES}{patterns.listed(unset)}]")
    columns = []
    for at in range(width):
        before = f"{patterns.SPACE}*" + (f"{patterns.NOT_SPACE}.{{{at - 1}}}" if at else "")
        place = texts.graph.tensor(0)
        if at:
            place = texts.matches(f"{before} {patterns.NOT_SPACE}.*").as_number()
        for bit, is_set in enumerate(classes):
            place += texts.matches(f"{before}{is_set}.*").as_number() * 2**bit
        columns.append(place.as_column())
    return texts.graph.side_by_side(columns).entry_of(table)


def _truths(keys: Sequence[str]) -> list[str]:
    """The texts that can stand for a listed value, since true is 1 and false is 0."""
    pairs = ("true", "1"), ("false", "0")
    return [text for pair in pairs if not {*pair}.isdisjoint(keys) for text in pair]


def _by_prefix(texts: Tensor, column: Column) -> Tensor:
    """The category of the longest prefix that fits, or NaN."""
    prefixes, index = column.prefixes, texts.graph.tensor(math.nan)
    for length in sorted({*map(len, prefixes)}):
        equally_long = [it for it in prefixes if len(it) == length]
        found = _which(texts, [*map(_starting_with, equally_long)])
        indices = np.array([prefixes[it] for it in equally_long], np.float64)
        index = (found >= 0).choose(found.entry_of(indices), index)
    return index


def _starting_with(prefix: str) -> str:
    another_word = f"{patterns.SPACE}+{patterns.NOT_SPACE}" if prefix != prefix_key(prefix) else ""
    return f"{patterns.words(prefix)}{another_word}.*"


def _which(texts: Tensor, alternatives: Sequence[str]) -> Tensor:
    """The place of the one pattern that each text matches, or -1. It is found bit by bit."""
    found = texts.graph.tensor(-1)
    for start in range(0, len(alternatives), _ALTERNATIVES_AT_ONCE):
        some, number = alternatives[start : start + _ALTERNATIVES_AT_ONCE], texts.graph.tensor(0)
        for bit in range(len(some).bit_length()):
            with_bit = (it for place, it in enumerate(some, 1) if place >> bit & 1)
            number += texts.matches(patterns.padded("|".join(with_bit))).as_number() * 2**bit
        found = (number > 0).choose(number + (start - 1), found)
    return found
