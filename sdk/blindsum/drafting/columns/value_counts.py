"""Counting the values in a column of a sample.

Unlike a site's data, a sample is public, so here a column may be judged as a whole.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from blindsum.drafting.columns.bounds import LARGEST
from blindsum.drafting.entries import Code, as_code, tidy
from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.numerals import read_number

_MAX_DISTINCT = 200_000
_MAX_DISTINCT_BY_PERSON = 20_000
_KEPT_AS_WRITTEN = re.compile(r"0[0-9]+|[0-9]{16,}")


@dataclass(slots=True)
class SeenValue:
    """One value, however it was spelled."""

    code: Code
    number: float | None
    censored: bool = False  # The number is a limit, as in 90+.
    text: str = ""  # Its commonest spelling.
    rows: int = 0
    people: frozenset[str] = frozenset()

    @property
    def units(self) -> int:
        """How many people have it, where that is known, and otherwise how many rows."""
        return len(self.people) or self.rows


@dataclass(frozen=True)
class ColumnProfile:
    """The distinct values of a sample's column, and how many of its cells are missing."""

    name: str
    values: list[SeenValue]  # the most frequent first
    missing: int

    @functools.cached_property
    def texts(self) -> Counter[str]:
        """The number of rows with each value, in the form that a site's checks for IDs take."""
        return Counter({str(value.code): value.rows for value in self.values})


def rows_of(values: Sequence[SeenValue]) -> int:
    return sum(value.rows for value in values)


def share(part: Sequence[SeenValue], whole: Sequence[SeenValue]) -> float:
    """Return the fraction of the rows of `whole` that have the values in `part`."""
    return rows_of(part) / rows_of(whole)


class ValueCounts:
    """Counts the texts in one column, batch by batch, and which people have each."""

    def __init__(self, name: str, decimal: Mark) -> None:
        self._name = name
        self._decimal = decimal
        self._texts: Counter[str] = Counter()
        self._pairs: set[tuple[str, str]] = set()

    def add(self, cells: Sequence[str], people: Sequence[str] | None) -> None:
        if len(self._texts) < _MAX_DISTINCT:
            self._texts.update(cells)
        if people is not None and len(self._texts) < _MAX_DISTINCT_BY_PERSON:
            self._pairs.update(zip(cells, people, strict=True))

    def summary(self) -> ColumnProfile:
        """Merge the spellings of each value, and return the column's profile."""
        read = {text: read_number(text, self._decimal) for text in self._texts}
        # Under bounds of at most 1, a site reads 0.5% as 0.005. So must the draft that sets them.
        percents = [abs(number.value) for number in read.values() if number and number.percent]
        percent = 0.01 if max(percents, default=0) <= 1 else 1
        values: dict[str, SeenValue] = {}
        keys: dict[str, str] = {}
        missing = 0
        for text, rows in self._texts.most_common():
            numbers = []
            if (number := read[text]) and abs(number.value) < LARGEST:
                numbers.append(number.value * (percent if number.percent else 1))
            as_written = _KEPT_AS_WRITTEN.fullmatch(text.strip())
            if numbers and not (as_written or (number and number.censored)):
                code: Code = tidy(numbers[0])
            # "None" is as often an answer as the lack of one, so it may become a category.
            elif not numbers and (key := cell_key(text)) in MISSING_MARKERS and key != "none":
                missing += rows
                continue
            else:
                code = as_code(text)
            # Most values of a large column are whole numbers, and those are their own keys.
            keys[text] = key = str(code) if isinstance(code, int) else match_key(code)
            if key not in values:
                censored = bool(number and number.censored)
                values[key] = SeenValue(code, numbers[0] if numbers else None, censored, text)
            values[key].rows += rows
        people: dict[str, set[str]] = defaultdict(set)
        for text, person in self._pairs:
            if text in keys:
                people[keys[text]].add(person)
        for key, owners in people.items():
            values[key].people = frozenset(owners)
        return ColumnProfile(
            self._name, sorted(values.values(), key=lambda seen: -seen.rows), missing
        )
