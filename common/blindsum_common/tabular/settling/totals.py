"""Finding rows of totals and subtotals anywhere in a table, as its form is settled.

A label alone is not enough, since a hip replacement can be total too. The row must also add up, or
be unlike the table's records. A row that plainly adds up needs no label, in any language.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import add, gt, sub

from blindsum_common.tabular.reading.form import Mark
from blindsum_common.tabular.reading.numerals import is_word, read_number
from blindsum_common.tabular.reading.table import TOTAL, TOTAL_WORDS, Batch, trimmed

_STATISTICS = (
    "mean|average|avg|median|overall|all|count|mittelwert|durchschnitt|ergebnis|moyenne|ensemble"
    "|m[eé]dia|promedio|gemiddelde?|średnia|среднее|平均|평균"
)
_WORDS = f"{TOTAL_WORDS}|{_STATISTICS}"
_HINT = re.compile(_WORDS)
_STATISTIC = re.compile(rf"\W*({_STATISTICS})( ?\(.*\))?\W*")
# As in "Ward 3 Total" and "Summe Bern".
_PHRASE = re.compile(
    rf"\W*({_WORDS})\b.{{1,60}}|.{{1,60}}\b({_WORDS})\W*|.{{1,30}}[合小総总][計计]"
)
FIRST_COLUMNS = 3
_FEW_VALUES = 500
_SUMMED_COLUMNS = 12
_MOST_LABELLED = 50_000
_MOST_GROUPS = 50
_ENOUGH_DISTINCT = 1_000
_JUDGED_ROWS = 200

Label = tuple[int, str]  # A column's position, and a cell in it.


def labels_in(positions: Sequence[int], batch: Batch) -> Counter[Label]:
    """Count the cells of a batch that could label a row of totals.

    Beyond the first few columns, those with many distinct values are skipped.
    """
    found: Counter[Label] = Counter()
    for position, cells in zip(positions, batch, strict=True):
        texts = set(cells)
        if position >= FIRST_COLUMNS and len(texts) > _FEW_VALUES:
            continue
        if _HINT.search("\n".join(texts).casefold()):
            labels = {
                text for text in texts if _is_bare_label(text) or _PHRASE.fullmatch(_key(text))
            }
            found.update((position, text.strip()) for text in cells if text in labels)
    return found


def _key(text: str) -> str:
    return " ".join(text[:200].casefold().split())


def _is_bare_label(text: str) -> bool:
    return bool(TOTAL.fullmatch(_key(text)) or _STATISTIC.fullmatch(_key(text)))


@dataclass(frozen=True)
class _Marked:
    """A row that has a label or adds up, and the sums of the ordinary rows above it."""

    cells: Sequence[str]
    numbers: list[float]
    above: list[float]
    rows_above: int
    label: Label | None


class TotalRows:
    """Finds the rows of totals in a table. Give `add` every row in order, then call `finish`."""

    def __init__(self, width: int, numeric: Mapping[int, Mark], labels: Iterable[Label]) -> None:
        self._numeric = numeric
        self._labels = set(labels)
        self._places = sorted({position for position, _ in self._labels})
        self._summed = [*numeric.items()][:_SUMMED_COLUMNS]
        self._sums = [0.0] * len(self._summed)
        self._largest = [0.0] * len(self._summed)
        self._signed = [False] * len(self._summed)
        self._rows = 0
        self._filled = [0] * width  # For each column, how many ordinary rows have a value in it.
        self._distinct: dict[int, set[str]] = {position: set() for position in self._places}
        self._marked = [_Marked((), [], self._sums, 0, None)]
        self._last: _Marked | None = None

    def add(self, cells: Sequence[str]) -> None:
        read = [read_number(cells[position], mark) for position, mark in self._summed]
        numbers = [number.value if number else 0.0 for number in read]
        held = ((position, cells[position].strip()) for position in self._places)
        label = next(filter(self._labels.__contains__, held), None)
        self._last = row = _Marked(cells, numbers, self._sums, self._rows, label)
        is_odd = None in read or "" in cells
        if (label and len(self._marked) < _MOST_LABELLED) or (is_odd and self._is_a_sum(row)):
            self._marked.append(row)
            self._last = None
            return
        self._rows += 1
        self._sums = [*map(add, self._sums, numbers)]
        self._largest = [*map(max, self._largest, numbers)]
        self._signed = [was or now < 0 for was, now in zip(self._signed, numbers, strict=True)]
        self._filled = [n + bool(it.strip()) for n, it in zip(self._filled, cells, strict=True)]
        if self._rows <= _ENOUGH_DISTINCT:
            for position, texts in self._distinct.items():
                texts.add(cells[position])

    def finish(self) -> tuple[list[Label], list[list[str]]]:
        """Return the labels that only rows of totals have, and the cells of other such rows."""
        rows = [trimmed(row.cells) for row in self._marked[1:] if row.label is None]
        if (
            (last := self._last)
            and last.rows_above >= 5
            and self._agreeing_digits(last, last.above) >= 2
            and any(map(gt, last.numbers, self._largest))
        ):
            rows.append(trimmed(last.cells))
        groups: dict[Label, list[int]] = {}
        for at, row in enumerate(self._marked):
            if row.label:
                groups.setdefault(row.label, []).append(at)
        labels = [label for label, members in groups.items() if self._are_totals(label, members)]
        # Where the label is also a category, the rows that have it count towards the total.
        final, everything = self._marked[-1], self._sums
        if final.label and final.label not in labels and self._last is None:
            for row in self._marked[1:-1]:
                if row.label and row.label not in labels:
                    everything = [*map(add, everything, row.numbers)]
            if self._agreeing_digits(final, everything) >= 2:
                rows.append(trimmed(final.cells))
        return sorted(labels), rows

    def _is_a_sum(self, row: _Marked) -> bool:
        """Whether a row with no known label adds up beyond chance, and is unlike the records."""
        after_a_total = self._marked[-1].rows_above == self._rows
        starts = [self._marked[0], *self._marked[-_MOST_GROUPS if after_a_total else -1 :]]
        return any(
            self._rows - start.rows_above >= 3
            and self._agreeing_digits(row, [*map(sub, row.above, start.above)]) >= 3
            for start in starts
        ) and (self._lacks_usual_cell(row) or any(is_word(row.cells[at]) for at in self._numeric))

    def _agreeing_digits(self, row: _Marked, sums: Sequence[float]) -> int:
        """How many significant digits agree, if most of a row's numbers are these sums.

        A sum of signed numbers stays small, and so can be met by chance.
        """
        agreeing = _agreeing(row.numbers, sums)
        if len(agreeing) <= sum(map(bool, row.numbers)) / 2:
            return 0
        return sum(_significant(row.numbers[at]) for at in agreeing if not self._signed[at])

    def _are_totals(self, label: Label, members: Sequence[int]) -> bool:
        """Whether the marked rows at `members`, which share a label, are totals and not records."""
        if len(members) > self._rows:
            return False
        members = members[:_JUDGED_ROWS]
        if sum(map(self._adds_up, members)) > len(members) / 2:
            return True
        position, text = label
        rows = [self._marked[at] for at in members]
        holes = all(map(self._lacks_usual_cell, rows))
        wordless = all(sum(map(is_word, row.cells)) == 1 for row in rows)
        seen = min(self._rows, _ENOUGH_DISTINCT)
        names_rows = seen >= 5 and len(self._distinct[position]) > 0.9 * seen
        if not _is_bare_label(text):
            return holes and wordless and (position in self._numeric or self._are_large(rows))
        is_total = TOTAL.fullmatch(_key(text)) is not None
        if position in self._numeric:
            return (is_total and position == 0) or (wordless and (holes or position == 0))
        if names_rows and is_total:  # Soma and Sum are also people's names.
            return "total" in _key(text) or self._are_large(rows) or (holes and wordless)
        if names_rows:
            return wordless and (holes or position == 0)
        return holes and wordless and self._are_large(rows)

    def _adds_up(self, at: int) -> bool:
        """Whether a labelled row sums some groups above it, or those below."""
        row = self._marked[at]
        starts = [self._marked[0], *self._marked[max(at - _MOST_GROUPS, 1) : at]]
        spans = [(it.above, row.above, row.rows_above - it.rows_above) for it in starts]
        spans += [(row.above, self._sums, self._rows - row.rows_above)]
        for below in self._marked[at + 1 : at + 2]:
            spans.append((row.above, below.above, below.rows_above - row.rows_above))
        hole, numbers = self._lacks_usual_cell(row), sum(map(bool, row.numbers))
        for start, end, count in spans:
            agreeing = _agreeing(row.numbers, [*map(sub, end, start)])
            digits = sum(_significant(row.numbers[column]) for column in agreeing)
            # A few small counts often add up to the next by chance.
            unlikely = digits >= 2 or (count >= 3 and any(row.numbers[it] > 1 for it in agreeing))
            if len(agreeing) == numbers and count and unlikely and (hole or count >= 10):
                return True
            if count > 1 and digits >= (3 if hole or len(agreeing) >= numbers / 2 else 5):
                return True
        return False

    def _lacks_usual_cell(self, row: _Marked) -> bool:
        """Whether a row has an empty cell where nearly all records have a value."""
        pairs = zip(row.cells, self._filled, strict=True)
        return any(not cell.strip() and filled > 0.9 * self._rows for cell, filled in pairs)

    def _are_large(self, rows: Sequence[_Marked]) -> bool:
        """Whether most of these rows have a number well above those of all the records."""
        pairs = (zip(row.numbers, self._largest, strict=True) for row in rows)
        return sum(any(own > 1.5 * most for own, most in it) for it in pairs) > len(rows) / 2


def _agreeing(numbers: Sequence[float], sums: Sequence[float]) -> list[int]:
    pairs = enumerate(zip(numbers, sums, strict=True))
    return [at for at, (own, total) in pairs if own and math.isclose(own, total, rel_tol=1e-7)]


def _significant(number: float) -> int:
    """Count a number's significant digits. One below 10 with a single digit counts as none."""
    digits = len(f"{abs(number):.9e}"[:11].replace(".", "").rstrip("0"))
    return digits if digits > 1 or abs(number) >= 10 else 0
