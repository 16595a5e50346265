"""Running a job's expressions on a table's cells, batch by batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.settings.columns import Column
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, cell_key
from blindsum_common.tabular.reading.column import ColumnReader, shorten
from blindsum_common.tabular.reading.expressions.dates import written_date
from blindsum_common.tabular.reading.expressions.operations import evaluate
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.expressions.values import (
    EXACT,
    NULL,
    TEXT,
    Lookup,
    Values,
    bounded,
    fitted,
    plain,
)
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import count_of

_ANY_NUMBER = Column(min=-1e30, max=1e30)
_MAX_CACHED_TEXTS = 5_000
# Texts have a fixed width, so few rows are worked on at once.
ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class DerivedColumn:
    """A derived column in the job's terms, for one batch."""

    values: Floats  # A number, or the index of a category. NaN if there is none.
    unknown: Array  # Which NaNs are for values that are not NULL.
    example: str  # One such value, if there is any.


class ExpressionReader:
    """Derives columns and applies the filter, for a table of a known form."""

    def __init__(self, program: Program, form: Form) -> None:
        """Raises DatesError if the form does not suit the expressions."""
        self._program = program
        self._numeric = program.check_form(form).numeric
        self._sources = {
            key: _Source(name, program.described.get(key), form)
            for key, name in program.sources.items()
        }
        self._described = {
            key: _Description(program.described[key])
            for key in program.derived.keys() & program.described.keys()
        }

    def read(
        self, cells: Mapping[str, Sequence[str]], rows: int
    ) -> tuple[Array, dict[str, DerivedColumn]]:
        """Return which rows pass the filter, and the derived columns that the job describes.

        Columns go by the `cell_key`s of their names.
        """
        columns = {key: source.read(cells[key]) for key, source in self._sources.items()}

        def column(name: str) -> Values:
            return columns[cell_key(name)]

        derived = {}
        for key, expression in self._program.derived.items():
            columns[key] = evaluate(expression.steps, column)
            if description := self._described.get(key):
                columns[key] = description.without_missing(columns[key])
                derived[key] = description.convert(columns[key], rows)
        where = self._program.where
        inside = evaluate(where.steps, column).is_true if where else True
        return np.broadcast_to(inside, rows), derived

    def notes(self) -> Iterator[str]:
        """Sentences for the table's owner, on cells that the expressions could not use."""
        for key, source in self._sources.items():
            if key in self._numeric and source.unreadable:
                yield (
                    f"{quoted(source.name)} is not {'a date' if source.holds_dates else 'a number'}"
                    f" in {count_of(source.unreadable, 'row')}, such as {quoted(source.example)}. "
                    "Where [data] needs one, these count as NULL."
                )


class _Source:
    """Converts the cells of a column that an expression names."""

    def __init__(self, name: str, column: Column | None, form: Form) -> None:
        self.name = name
        self.unreadable = 0
        self.example = ""
        self._spelling = form.spelling_of(name) or "none"
        self._last_year = form.last_year
        self.holds_dates = self._spelling not in ("none", "empty", "unsettled")
        self._reader = ColumnReader(column or _ANY_NUMBER, form.decimal_of(name))
        self._known: dict[str, tuple[bool, float, float, str]] = {}

    def read(self, cells: Sequence[str]) -> Values:
        if len(self._known) > _MAX_CACHED_TEXTS:
            self._known.clear()
        places = {text: place for place, text in enumerate(dict.fromkeys(cells))}
        for text in places.keys() - self._known.keys():
            self._known[text] = self._convert(text)
        known, numbers, codes, texts = zip(*map(self._known.__getitem__, places), strict=True)
        rows = np.fromiter(map(places.__getitem__, cells), np.int64, len(cells))
        values = Values(
            np.array(known)[rows],
            bounded(np.array(numbers, float)[rows]),
            bounded(np.array(codes, float)[rows]),
            np.array(texts, TEXT)[rows],
        )
        unreadable = values.known & np.isnan(values.number)
        if not self.unreadable:
            self.example = shorten(cells[int(unreadable.argmax())])
        self.unreadable += int(unreadable.sum())
        return values

    def _convert(self, cell: str) -> tuple[bool, float, float, str]:
        """Return one cell's entries in `Values`."""
        text = plain(cell)
        if self._reader.is_missing(cell):
            return False, math.nan, math.nan, text if text in MISSING_MARKERS else ""
        number, censored = self._reader.number_of(cell)
        if self.holds_dates or (self._spelling == "empty" and math.isnan(number)):
            written = written_date(text)
            day = written.day(self._spelling, self._last_year) if written else None
            number = math.nan if day is None else day
        code = number if abs(number) < EXACT and not censored else math.nan
        return True, number, code, fitted(text)


class _Description:
    """Puts a derived column's values in the terms of its entry in `[task]`."""

    def __init__(self, column: Column) -> None:
        groups = list(column.groups.values())
        self._missing = Lookup(column.missing)
        self._categories = Lookup([value for group in groups for value in group])
        # The last entry is for a value that is not found.
        self._indices = np.array([*(at for at, it in enumerate(groups) for _ in it), np.nan])
        self._is_numeric = not groups

    def without_missing(self, values: Values) -> Values:
        return NULL.where(self._missing.find(values) >= 0, values)

    def convert(self, values: Values, rows: int) -> DerivedColumn:
        found = values.number if self._is_numeric else self._indices[self._categories.find(values)]
        unknown = np.broadcast_to(values.known & np.isnan(found), rows)
        first = int(unknown.argmax())
        text, number = (np.broadcast_to(it, rows)[first] for it in (values.texts, values.number))
        return DerivedColumn(np.broadcast_to(found, rows), unknown, str(text) or f"{number:g}")
