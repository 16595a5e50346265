"""Judging each column's decimal mark, when a table's form is being settled.

A mark is taken only on evidence that one more row could not overturn. So between two verdicts
there is always a file that is reported as ambiguous.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, shorten
from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.table import Table

_MARKS: dict[str, Mark] = {".": ".", "point": ".", "dot": ".", ",": ",", "comma": ","}
_HAS_MARK = re.compile(r"[0-9][.,]|[.,][0-9]")
_CELLS_TO_OVERRULE, _MAJORITY = 3, 10
# Later cells are looked at only if they could be ambiguous.
_ENOUGH_CELLS = 20_000


@dataclass
class DecimalEvidence:
    """What the numbers of one column show of its decimal mark."""

    name: str
    position: int
    proven: Counter[Mark] = field(default_factory=Counter)
    ambiguous: dict[str, str] = field(default_factory=dict)  # An example, by the mark in it.
    numbers: int = 0
    others: int = 0

    def add(self, cells: Sequence[str]) -> None:
        """Count the evidence in one more batch of the column's cells."""
        if self.numbers + self.others > _ENOUGH_CELLS:
            if self.ambiguous or not self.is_numeric:
                return
            cells = [*filter(_HAS_MARK.search, set(cells))]
        for text, count in Counter(cells).items():
            if number := read_number(text):
                self.numbers += count
                if number.mark:
                    self.proven[number.mark] += count
                elif number.ambiguous:
                    self.ambiguous.setdefault("," if "," in text else ".", text)
            elif text.strip().casefold() not in MISSING_MARKERS:
                self.others += count

    def prove_point(self) -> None:
        """Note that the cells are stored numbers, which are always written with a point."""
        self.proven["."] += _CELLS_TO_OVERRULE

    @property
    def is_numeric(self) -> bool:
        return self.numbers >= self.others

    @property
    def likely_mark(self) -> Mark:
        """The mark to use in looking for rows of totals, before the file's mark is settled."""
        return "," if self.proven[","] > self.proven["."] else "."


def parse_mark(given: str) -> Mark:
    if given.casefold() not in _MARKS:
        raise InputError(f"--decimal {given!r} is not a decimal mark. Give point or comma.")
    return _MARKS[given.casefold()]


def settle_decimals(
    path: Path,
    table: Table,
    columns: Sequence[DecimalEvidence],
    used: Sequence[DecimalEvidence],
    given: str | None,
) -> tuple[Mark, list[str]]:
    """Return the file's decimal mark, and the names of the columns that use the other one.

    A mark that is `given` holds for each column, except those whose own numbers prove the other.
    Without it, raises InputError if the mark of a column in `used` is in doubt.
    """
    columns = [column for column in columns if column.is_numeric]
    if given is not None:
        said = parse_mark(given)
        return said, [it.name for it in columns if _verdict(it.proven, said) not in (None, said)]
    form = table.form
    usual: Mark | None = "." if form.separator in ", " else None
    strongest: Counter[Mark] = Counter()
    for column in columns:
        strongest |= column.proven
    of_file = _verdict(strongest, usual)
    decimal = of_file or ("," if form.separator == ";" else ".")
    exceptions = []
    for column in columns:
        # A quoted "1,234" is no more usual as thousands than as a decimal.
        unproven = not strongest and "," in column.ambiguous
        mark = None if unproven else _verdict(column.proven, of_file)
        if mark is None and column.ambiguous and column in used:
            example = next(iter(column.ambiguous.values()))
            line = table.line_of(column.position, example)
            raise InputError(
                f"{quoted(shorten(example))} in the column {quoted(column.name)}"
                f"{f', on line {line:,}' if line else ''} of {path}, can be read with a decimal "
                "mark or with thousands, and the file does not show which. Give --decimal point "
                "or --decimal comma."
            )
        if mark not in (None, decimal):
            exceptions.append(column.name)
    return decimal, exceptions


def _verdict(proven: Counter[Mark], otherwise: Mark | None) -> Mark | None:
    """Return the mark that a clear majority of cells prove, or None if they conflict.

    With no evidence, return `otherwise`. Overruling that takes more cells than confirming it.
    """
    if not proven:
        return otherwise
    (mark, count), *rest = proven.most_common()
    against = rest[0][1] if rest else 0
    least = 1 if otherwise in (None, mark) else _CELLS_TO_OVERRULE
    return mark if count >= _MAJORITY * against + least else None
