"""Judging which columns hold dates and how they are spelt, when a table's form is being settled.

As with decimal marks, one more row can take a verdict to "unsettled" but never to another verdict.
A column that is unsettled is no error until a job uses it as a date.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.expressions.dates import WrittenDate, written_date
from blindsum_common.tabular.reading.expressions.values import plain
from blindsum_common.tabular.reading.form import DateSpelling
from blindsum_common.tabular.reading.header import quoted

_ORDERS: tuple[DateSpelling, ...] = ("day-first", "month-first", "year-first")
_CHOICES: dict[str, DateSpelling] = {it: it for it in _ORDERS} | {"none": "none"}
_MAJORITY = 10
_YEARS_AHEAD = 5
_DIGIT = re.compile(r"\d")
# Most cells are plain numbers, and this rules them out quickly. Eight digits can be a date.
_NO_DATE = re.compile(r"(?![0-9]{8})-?[0-9]+(?:[.,][0-9]+)?")


def last_year() -> int:
    """The latest year that two digits can stand for, in a table that is settled today."""
    return date.today().year + _YEARS_AHEAD


@dataclass
class DateEvidence:
    """What the cells of one column show of its dates."""

    name: str
    styles: Counter[str] = field(default_factory=Counter)
    proven: Counter[DateSpelling] = field(default_factory=Counter)
    others: int = 0  # Cells with digits that are not dates.
    words: int = 0

    def add(self, cells: Sequence[str]) -> None:
        """Count the evidence in one more batch of the column's cells."""
        for cell, count in Counter(cells).items():
            if _NO_DATE.fullmatch(cell):
                self.others += count
            elif not _DIGIT.search(cell):
                if not self.words and cell_key(cell) not in MISSING_MARKERS:
                    self.words += count
            elif (written := written_date(plain(cell))) and (orders := _orders(written)):
                self.styles[written.style] += count
                # With a year of two digits, 20/01/13 could also have the year first.
                if len(orders) == 1 and len(written.parts[2]) == 4:
                    self.proven[orders[0]] += count
            else:
                self.others += count

    def verdict(self, order: DateSpelling | None) -> DateSpelling:
        """The column's spelling. The owner's `order` settles it, unless cells contradict that."""
        dates = self.styles.total()
        if not dates:
            return "none" if self.others or self.words else "empty"
        if self.others > _MAJORITY * dates:
            return "none"
        if dates <= _MAJORITY * self.others:
            return "unsettled"
        if not self.styles["numbers"]:
            return "month names" if self.styles["month names"] else "iso"
        # Three real dates in five show their order, so a rare one that does is more likely a slip.
        shown = [it for it, n in self.proven.items() if n * _MAJORITY >= self.styles["numbers"]]
        if len(orders := {*shown, *filter(None, [order])}) != 1:
            return "unsettled"
        return orders.pop()


def _orders(written: WrittenDate) -> list[DateSpelling]:
    return [order for order in _ORDERS if written.day(order, 2068) is not None]


def settle_dates(
    header: Sequence[str], columns: Sequence[DateEvidence], given: str | None
) -> dict[str, DateSpelling]:
    """Return the spelling of each column, leaving out those that have no dates.

    `given` is the option --dates: an order for the whole file, and COLUMN=ORDER for exceptions.
    """
    for_all: DateSpelling | None = None
    named: dict[str, DateSpelling] = {}
    for entry in given.split(",") if given else ():
        name, _, word = entry.rpartition("=")
        choice = _CHOICES.get("-".join(word.casefold().split()))
        if choice is None or (choice == "none" and not name):
            raise InputError(
                f"--dates {quoted(entry)} is not an order. Give day-first, month-first or "
                "year-first, or entries such as born=day-first,code=none."
            )
        if not name:
            for_all = choice
        elif cell_key(name) in map(cell_key, header):
            named[cell_key(name)] = choice
        else:
            raise InputError(
                f"--dates names {quoted(name)}, and the table has no such column. Give --dates "
                "without it."
            )
    found = {it.name: named.get(cell_key(it.name)) or it.verdict(for_all) for it in columns}
    return {name: it for name, it in found.items() if it != "none" and cell_key(name)}
